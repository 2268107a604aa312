"""A checkpoint's weights as a safetensors file, and back.

safetensors holds only dense tensors of the usual types. Any other entry of a `state_dict` is described in the file's
metadata, as JSON in which each tensor is the name of an ordinary one in the file.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from distrain import layout
from distrain.checkpoint.encoding import Description, Encoder, decode
from distrain.checkpoint.lazy import LazyTensor, ResidentTensor
from distrain.checkpoint.safetensors_file import SafetensorsFile, write_tensors
from distrain.errors import InputError, suggest
from distrain.storage import Location

_STATE = "distrain.state"
_MAX_MADE_DENSE = 1 << 26  # values of a sparse tensor, zeros included


def part_of(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    """A submodule's weights, under the names that it gives them itself."""
    prefix = f"{module}."
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    if not part:
        modules = dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)
        raise InputError(f"the task has no weights in a module called {module}; {suggest(module, modules)}")
    return part


def write_safetensors(weights: Mapping[str, Any], out: Location, step: int) -> None:
    """`weights` are packed, as a checkpoint has them. Lazy ones are copied a block at a time."""
    tensors: dict[str, LazyTensor] = {}

    def describe(name: str, tensor: Any) -> Description:
        tensors[name] = tensor if isinstance(tensor, LazyTensor) else ResidentTensor(tensor)
        return {"tensor": name}

    encoder = Encoder(describe, _MAX_MADE_DENSE)
    state = {name: encoder.encode(value, name) for name, value in weights.items()}
    state = {name: description for name, description in state.items() if description != {"tensor": name}}
    metadata = {"format": "pt", "step": str(step)} | ({_STATE: json.dumps(state)} if state else {})
    try:
        if _is_of_a_run(out):
            raise InputError(f"{out} is a name that the run in that folder needs; give another")
        if not _may_replace(out):
            raise InputError(f"{out} exists, and is not an export of distrain's; give another name, or delete it first")
        out.remove_drafts()
        _write_whole(tensors, metadata, out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None


def _write_whole(tensors: dict[str, LazyTensor], metadata: dict[str, str], out: Location) -> None:
    """An object store would keep what had been written before an error."""
    try:
        with out.create() as file:
            write_tensors(tensors, metadata, file.write)
    except BaseException:
        if not out.local:
            out.remove()
        raise


def open_safetensors(source: Location) -> dict[str, Any]:
    """Any safetensors file, with lazy tensors. An export gives the packed weights that it was made from."""
    file = SafetensorsFile(source)
    tensors = file.tensors
    try:
        state = json.loads(file.metadata.get(_STATE, "{}"))
        described = {name: decode(each, lambda found: tensors.pop(found["tensor"])) for name, each in state.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source} is damaged: its {_STATE} cannot be read: {error}") from None
    return tensors | described


def _is_of_a_run(out: Location) -> bool:
    """Such a file may be empty, or not there yet."""
    return out.name in layout.WRITTEN and Location(str(out).removesuffix(out.name) + layout.METADATA).exists()


def _may_replace(out: Location) -> bool:
    if not (os.path.lexists(out.path) if out.local else out.exists()):
        return True
    if not out.info().is_file:
        return False
    try:
        return out.info().size == 0 or SafetensorsFile(out).metadata.keys() - {_STATE} == {"format", "step"}
    except InputError:
        return False
