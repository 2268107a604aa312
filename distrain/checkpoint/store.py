"""The checkpoints in a run's folder: naming, committing, checking and keeping them."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrain import layout
from distrain.checkpoint.manifest import Manifest
from distrain.errors import InputError
from distrain.metrics.ranking import ranked, usable
from distrain.storage import Location, drafted_name

MANIFEST = "manifest.json"
PASSED_OVER = "manifest.passed-over.json"
WEIGHTS = "weights.pt"
TRAINING = "training.pt"

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. Only `step`, `value` and `path` are public; `value` is its validation score, if any."""

    step: int
    value: float | None
    folder: Location = field(repr=False)
    manifest: Manifest = field(repr=False, compare=False)

    @property
    def path(self) -> str:
        return str(self.folder)

    def damage(self, names: Iterable[str] | None = None) -> str | None:
        """What is wrong with its files, if anything. A storage error that may pass is raised instead."""
        for name in self.manifest.files if names is None else names:
            digest = hashlib.sha256()
            try:
                with (self.folder / name).open() as file:
                    while block := file.read(8 << 20):
                        digest.update(block)
            except FileNotFoundError:
                return f"{name} is missing"
            if digest.hexdigest() != self.manifest.files[name].sha256:
                return f"{name} does not match its checksum"
        return None

    def open(self, part: str, check: bool = True) -> Any:
        """One of its parts, packed, with a `LazyTensor` for each dense tensor."""
        from distrain.checkpoint import format_1

        if check and (damage := self.damage([part])):
            raise InputError(f"the checkpoint {self.path} is damaged: {damage}")
        return format_1.open_file(self.folder / part)

    def load(self, part: str, check: bool = True) -> Any:
        """One of its parts, packed, with all its tensors on the CPU."""
        from distrain.checkpoint.lazy import read_all

        return read_all(self.open(part, check))


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def commit(folder: Location, manifest: Manifest) -> Checkpoint:
    """The manifest is written last: a folder without one is not a checkpoint."""
    body = json.loads(json.dumps(manifest.to_json()))
    (folder / MANIFEST).write_json({**body, "sha256": _checksum(body)})
    return Checkpoint(manifest.step, manifest.value, folder, Manifest.from_json(body))


def read(folder: Location) -> Checkpoint | None:
    """None if it was never committed. Raises ValueError if its manifest is damaged."""
    body = (folder / MANIFEST).read_json()
    if body is None:
        return None
    if not isinstance(body, dict) or body.pop("sha256", None) != _checksum(body):
        raise ValueError("its manifest does not match its checksum")
    if body["format"] > layout.FORMAT:
        raise InputError(
            f"{folder} has format {body['format']}, and this distrain reads up to {layout.FORMAT}; upgrade it"
        )
    manifest = Manifest.from_json(body)
    return Checkpoint(manifest.step, manifest.value, folder, manifest)


def folders(run: Location) -> list[Location]:
    """All that are named like checkpoints, committed or not, oldest first."""
    top = run / layout.CHECKPOINTS
    matches = [match for name in top.names() if (match := _NAME.fullmatch(name))]
    return [top / match[0] for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2] or 0)))]


def committed(run: Location) -> list[Checkpoint]:
    """Oldest first."""
    found = []
    for folder in folders(run):
        try:
            found.append(read(folder))
        except ValueError:
            continue
    return [checkpoint for checkpoint in found if checkpoint]


def new_folder(run: Location, step: int) -> Location:
    """A step that is written again gets another name, so that nothing is ever overwritten."""
    top = run / layout.CHECKPOINTS
    taken = [int(match[2] or 0) for name in top.names() if (match := _NAME.fullmatch(name)) and int(match[1]) == step]
    return top / (f"step-{step}.{max(taken) + 1}" if taken else f"step-{step}")


def pass_over(folder: Location) -> None:
    """Withdraw a damaged checkpoint. Its files stay for a person to look at."""
    (folder / PASSED_OVER).write((folder / MANIFEST).read())
    (folder / MANIFEST).remove()


def remove(folder: Location) -> None:
    """A file that someone has put into its folder stays there."""
    (folder / MANIFEST).remove()  # first, so that a crash leaves a torn folder and not a damaged checkpoint
    names = folder.names()
    own = [name for name in names if (drafted_name(name) or name) in (MANIFEST, WEIGHTS, TRAINING)]
    for each in [folder] if own == names else [folder / name for name in own]:
        each.remove()


def best(checkpoints: Sequence[Checkpoint], mode: str) -> list[Checkpoint]:
    """Those with a score, best first."""
    return ranked([each for each in checkpoints if usable(each.value)], lambda each: each.value, mode)


def surplus(
    checkpoints: Sequence[Checkpoint], keep: int, keep_best: int, mode: str, good: int | None = None
) -> list[Checkpoint]:
    """Those that may go: all but the newest, the best, and the one at step `good`, whose weights are known sound."""
    newest = list({each.step: each for each in checkpoints}.values())
    kept = [*newest[-keep:], *best(checkpoints, mode)[:keep_best], *(each for each in newest if each.step == good)]
    return [each for each in checkpoints if each not in kept]
