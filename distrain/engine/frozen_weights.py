"""The weights that stay as they are, which a run stores once and no snapshot needs."""

import functools
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from distrain.checkpoint import file_names
from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.manifest import FileRecord
from distrain.checkpoint.parts import PiecedTensor
from distrain.checkpoint.reader import PartReader
from distrain.checkpoint.safetensors_file import DTYPE_NAMES
from distrain.checkpoint.shards import local_part
from distrain.engine.parallel.world import World
from distrain.storage import Location

MIN_BYTES = 1 << 20  # with less in all, each checkpoint has them, and needs no other folder
_KEYS = 1 << 16
_ROWS_AT_ONCE = 64


class FrozenWeights:
    """Watches the parameters that no optimizer trains. One that changes all the same is frozen no longer.

    Their bits are compared, since a write through `.data`, as to a teacher's average, leaves no other trace.
    `stored` are the values on storage by name, if they have been written, and `files` has the records of those.
    """

    def __init__(self) -> None:
        self._fingerprints: dict[str, Any] | None = None
        self._changed: set[str] = set()
        self.stored: dict[str, PiecedTensor] = {}
        self.files: dict[str, FileRecord] = {}

    @property
    def names(self) -> list[str]:
        return list(self._fingerprints or ())

    def watch(self, untrained: Mapping[str, Any]) -> None:
        """From now on, unless it is watching already."""
        if self._fingerprints is None:
            fit = {name: each for name, each in untrained.items() if name not in self._changed and _can_watch(each)}
            is_worth_it = sum(each.numel() * each.element_size() for each in fit.values()) >= MIN_BYTES
            self._fingerprints = _fingerprints(fit) if is_worth_it else {}

    def resume(self, untrained: Mapping[str, Any], loaded: Mapping[str, Any], files: Mapping[str, FileRecord]) -> None:
        """The task has just been `loaded` from a checkpoint of this run, which has these `files`."""
        self.stored = {
            name: each
            for name, each in loaded.items()
            if isinstance(each, PiecedTensor) and "folder" in each.description
            if _can_watch(untrained.get(name)) and untrained[name].dtype == each.dtype
        }
        if self.stored:
            self.files = {name: record for name, record in files.items() if file_names.frozen_folder_of(name)}
            self._fingerprints = _fingerprints({name: untrained[name] for name in self.stored})

    def refresh(self, weights: Mapping[str, Any], world: World) -> Collection[str]:
        """A collective. Returns the names of those that are still as they were, on every worker."""
        if self._fingerprints:
            now = _fingerprints({name: weights[name] for name in self._fingerprints if _can_watch(weights.get(name))})
            own = [name for name, before in self._fingerprints.items() if now.get(name) != before]
            self._changed.update(*world.gather(own))
            self._fingerprints = {name: each for name, each in self._fingerprints.items() if name not in self._changed}
        return (self._fingerprints or {}).keys()

    def handover(self) -> dict[str, Any]:
        """For workers that take this one's weights."""
        stored = {name: each.description for name, each in self.stored.items()}
        return self.state_dict() | {"fingerprints": self._fingerprints, "stored": stored, "files": self.files}

    def take_over(self, handover: dict[str, Any], checkpoints: Location) -> None:
        self.load_state_dict(handover)
        self._fingerprints, self.files = handover["fingerprints"], handover["files"]
        reader = PartReader(checkpoints / "any", file_names.WEIGHTS, self.files)  # they lie beside any checkpoint
        self.stored = {name: reader.tensor(description) for name, description in handover["stored"].items()}

    def state_dict(self) -> dict[str, Any]:
        return {"changed": sorted(self._changed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changed = set(state["changed"])


def _can_watch(value: Any) -> bool:
    """A single number is more likely a counter or the weight of a loss's term."""
    return isinstance(value, torch.Tensor) and is_dense(value) and value.dtype in DTYPE_NAMES and value.numel() > 1


def _fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """With one wait for a GPU. On a CPU, a CRC takes a quarter of the time of the sum that a GPU can work out."""
    sums = {name: _weighted_sum(_bits(each)) for name, each in tensors.items() if not each.is_cpu}
    numbers = dict(zip(sums, torch.stack(list(sums.values())).tolist() if sums else [], strict=True))
    numbers |= {name: zlib.crc32(_bits(each).numpy().data) for name, each in tensors.items() if each.is_cpu}
    return {name: (each.dtype, each.shape, numbers[name]) for name, each in tensors.items()}


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Those of this worker's rows, as flat integers."""
    part = local_part(tensor)
    flat = part.contiguous().as_strided((part.numel(),), (1,))
    is_aligned = flat.nbytes % 4 == 0 and int(flat.storage_offset()) * flat.element_size() % 4 == 0
    return flat.view(torch.int32 if is_aligned else torch.uint8)


def _weighted_sum(words: torch.Tensor) -> torch.Tensor:
    """It wraps around. Each place has a random weight, so that no reordering and no change of signs hides."""
    keys, whole = _keys(words.device), len(words) // _KEYS * _KEYS
    rest, rows = words[whole:], words[:whole].view(-1, _KEYS)
    sums = [(block * keys).sum(1) for block in rows.split(_ROWS_AT_ONCE)]
    by_row = torch.cat([*sums, (rest * keys[: len(rest)]).sum().view(1)])
    return (by_row * (2 * torch.arange(len(by_row), device=words.device) + 1)).sum()


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    """Odd, so that a change of one word always shows."""
    keys = torch.randint(-(1 << 62), 1 << 62, (_KEYS,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * keys + 1).to(device)
