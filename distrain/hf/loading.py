"""Models, adapters and tokenizers, from a folder or by their name on the Hub."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from transformers import AutoTokenizer  # here, or each process that maps rows would take seconds to import it
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file, logging

from distrain.errors import InputError, suggest

_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_TOKENIZER_FILES = ("tokenizer", "vocab", "spiece", "sentencepiece")  # how their names begin
_tokenizers: dict[str, Any] = {}


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    """Each worker would draw its own over the console."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def load_model(
    auto_class: Any, name: str, options: Mapping[str, Any], lora: Mapping[str, Any] | None, kind: str
) -> Any:
    """With `lora`, or if `name` is an adapter, it is a `PeftModel` whose task type is `kind`."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise InputError(f"task.model: there is no folder {name}")
    where = hub_options(options)
    if not is_adapter(name, where):
        model, new_weights = _from_pretrained(auto_class, name, options)
        return model if lora is None else _with_lora(model, lora, kind, new_weights, where.get("revision"))

    import peft

    if lora is not None:
        raise InputError(f"task.lora: {name} is an adapter already; leave `lora` out, and it is trained further")
    adapter = peft.PeftConfig.from_pretrained(name, **where)
    base_options = {**options, "revision": adapter.revision, "subfolder": ""}
    model, _ = _from_pretrained(auto_class, str(adapter.base_model_name_or_path), base_options)
    return peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu", **where)


def is_adapter(name: str, where: Mapping[str, Any]) -> bool:
    try:
        return find_adapter_config_file(name, **where) is not None
    except (OSError, ValueError):  # loading it as a model says what is wrong
        return False


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say where the files are."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def _from_pretrained(auto_class: Any, name: str, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files did not give."""
    try:
        with no_progress_bars():
            model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"task.model: {auto_class.__name__} cannot load {name}: {_first_lines(error)}") from None
    return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


def _with_lora(model: Any, lora: Mapping[str, Any], kind: str, new_weights: Iterable[str], revision: str | None) -> Any:
    import peft

    if not isinstance(lora, Mapping):
        raise InputError(f"task.lora: it is {lora!r}; give the arguments of peft's LoraConfig, such as {{r: 8}}")
    known = [field.name for field in fields(peft.LoraConfig)]
    for name in lora.keys() - set(known):
        raise InputError(f"task.lora.{name}: peft's LoraConfig has no such argument; {suggest(name, known)}")

    # Weights that were drawn at random, such as a new head's, must be trained and go into the adapter's export.
    inside = f"{model.base_model_prefix}."
    new_modules = {key.rpartition(".")[0] if key.startswith(inside) else key.partition(".")[0] for key in new_weights}
    saved = sorted({*(lora.get("modules_to_save") or ()), *new_modules})
    stores_transposed = any(isinstance(each, Conv1D) for each in model.modules())
    defaults = {"task_type": kind, "target_modules": "all-linear", "fan_in_fan_out": stores_transposed}
    try:
        config = peft.LoraConfig(**{**defaults, **lora, "modules_to_save": saved or None})
        return peft.get_peft_model(model, config, revision=revision)
    except (ValueError, TypeError) as error:
        raise InputError(f"task.lora: {_first_lines(error)}") from None


def find_tokenizer(name: str, options: Mapping[str, Any]) -> Any:
    """None if the model has none. `options` are for its `from_pretrained`. Each process loads it once."""
    folder = os.path.join(name, options.get("subfolder", ""))
    if os.path.isdir(folder) and not any(file.startswith(_TOKENIZER_FILES) for file in os.listdir(folder)):
        return None
    if (key := repr((name, options))) not in _tokenizers:
        try:
            _tokenizers[key] = AutoTokenizer.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer of {name}: {_first_lines(error)}") from None
    # Without its files, transformers 5.27 makes a tokenizer that knows only the special tokens, and says nothing.
    tokenizer = _tokenizers[key]
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None


def require_tokenizer(name: str, options: Mapping[str, Any] | None) -> Any:
    if (tokenizer := find_tokenizer(name, options or {})) is None:
        raise InputError(f"data.map.model: {name} has no tokenizer; name a model or a folder that has one")
    return tokenizer


def _first_lines(error: Exception) -> str:
    """Some go on to list every kind of model."""
    return " ".join(str(error).splitlines()[:2])[:500]
