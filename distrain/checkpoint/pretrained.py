"""The weights in a Hugging Face folder, as `save_pretrained` writes them."""

import copy
from typing import Any

from torch import nn

from distrain import layout
from distrain.checkpoint.weights import load_into, weights_of
from distrain.errors import InputError
from distrain.storage import Location

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_model_folder(folder: Location) -> bool:
    """Not a run's, into which someone may have exported such a file."""
    if folder.info().is_file:
        return False
    names = set(folder.names())
    return bool(names & {_WEIGHTS, _INDEX}) and not names & {layout.METADATA, "manifest.json"}


def weight_files(folder: Location) -> list[Location]:
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    try:
        files = [folder / name for name in sorted(set((folder / _INDEX).read_json()["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / _INDEX} is damaged") from None
    for file in files:
        if not file.exists():
            raise InputError(f"{folder} lacks {file.name}, which its {_INDEX} names")
    return files


def is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def fill(model: Any, folder: Location) -> None:
    """Through `from_pretrained`, as a model's files may name and arrange its weights otherwise than it does.

    A head or a pooler that the folder lacks keeps its first weights, and one that only the folder has is left out.
    """
    options = {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        loaded, report = type(model).from_pretrained(
            folder.path, config=copy.deepcopy(model.config), dtype=model.dtype, **options
        )
    except Exception as error:
        raise InputError(f"init_from: {type(model).__name__} cannot load {folder}: {error}") from None
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    if lacking := sorted(name for name in absent if name.startswith(body) and "pooler." not in name):
        more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        raise InputError(
            f"init_from: the weights in {folder} do not fit the {type(model).__name__}: "
            f"it has none of the right shape for {lacking[0]}{more}"
        )
    found = {name: value for name, value in weights_of(loaded).items() if name not in absent}
    load_into(model, weights_of(model) | found, str(folder))
