"""The weights that `init_from` names: a run's, a checkpoint's, a safetensors file's or a Hugging Face folder's."""

from collections.abc import Mapping
from typing import Any

from pyarrow import fs
from torch import nn

from distrain.checkpoint import pretrained, store
from distrain.checkpoint.export import open_safetensors, part_of
from distrain.checkpoint.weights import load_into, modules_of, plain_name
from distrain.errors import InputError, suggest
from distrain.results.run import open_run
from distrain.storage import Location

InitFrom = str | Mapping[str, str]  # for the whole task, or by module


def check_init_from(init_from: InitFrom) -> None:
    """All that can be told without the task."""
    for source in _by_module(init_from).values():
        _find_checkpoint(source)


def load_init_from(task: nn.Module, init_from: InitFrom) -> None:
    modules = modules_of(task)
    for path, source in sorted(_by_module(init_from).items()):  # a module comes before those within it
        if path not in modules:
            choices = filter(None, modules)
            raise InputError(f"init_from.{path}: the task has no module called {path}; {suggest(path, choices)}")
        if pretrained.is_model_folder(source) and pretrained.is_of_transformers(modules[path]) and source.local:
            pretrained.fill(modules[path], source)
            continue
        weights = _read_weights(source)
        if not path:
            _refuse_a_modules_weights(weights, modules, source)
        elif _are_of_a_task(weights, path, modules[path]):
            weights = part_of(weights, path)
        load_into(modules[path], weights, f"{source}, which is for {path}," if path else str(source))


def _by_module(init_from: InitFrom) -> dict[str, Location]:
    """The task's own path is empty."""
    sources = {"": init_from} if isinstance(init_from, str) else init_from
    return {path: Location(source) for path, source in sources.items()}


def _find_checkpoint(source: Location) -> store.Checkpoint | None:
    """None if it is a safetensors file, or a Hugging Face folder."""
    if not source.exists():
        raise InputError(f"init_from: there is no {source}")
    if source.info().type == fs.FileType.File:
        with source.open() as file:
            if file.read(9)[8:] != b"{":
                raise InputError(f"init_from: {source} is not a safetensors file, and pickled weights are not read")
        return None
    if pretrained.is_model_folder(source):
        return None
    if any(name.startswith("pytorch_model") for name in source.names()):
        raise InputError(f"init_from: {source} has no model.safetensors, and pickled weights are not read")
    try:
        return store.read(source) or open_run(source).checkpoint()
    except (ValueError, InputError) as error:
        raise InputError(f"init_from: {error}") from None


def _read_weights(source: Location) -> Mapping[str, Any]:
    """Packed, with a `LazyTensor` for each dense tensor."""
    if checkpoint := _find_checkpoint(source):
        return dict(checkpoint.open(store.WEIGHTS))
    try:
        files = [source] if source.info().is_file else pretrained.weight_files(source)
        return {name: value for file in files for name, value in open_safetensors(file).items()}
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def _names_in(module: nn.Module) -> set[str]:
    return set(map(plain_name, module.state_dict()))


def _are_of_a_task(weights: Mapping[str, Any], path: str, module: nn.Module) -> bool:
    """Whether they are those of a task that has such a module too, and not the module's own."""
    names = _names_in(module)
    return sum(f"{path}.{name}" in weights for name in names) > len(names & weights.keys())


def _refuse_a_modules_weights(weights: Mapping[str, Any], modules: Mapping[str, nn.Module], source: Location) -> None:
    if _names_in(modules[""]) & weights.keys():
        return
    fitting = [path for path in modules if path and "." not in path and _names_in(modules[path]) & weights.keys()]
    if fitting or pretrained.is_model_folder(source):
        raise InputError(
            f"the weights in {source} do not fit the task, as they are a bare model's; name the module that they "
            f"are for, as in init_from: {{{fitting[0] if fitting else 'MODULE'}: {source}}}"
        )
