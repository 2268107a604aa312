"""The checkpoints in a run's folder: naming, committing, checking and keeping them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrain import layout
from distrain.checkpoint import file_names
from distrain.checkpoint.manifest import Manifest
from distrain.errors import InputError
from distrain.metrics.ranking import ranked, usable
from distrain.storage import Location, drafted_name

MANIFEST = "manifest.json"
PASSED_OVER = "manifest.passed-over.json"
WEIGHTS, TRAINING = file_names.WEIGHTS, file_names.TRAINING

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint in a run's folder. Only `step`, `value` and `path` are public."""

    step: int
    """The number of steps that had been taken when it was saved."""
    value: float | None
    """Its score: the value of `validate.metric` at that step, or `None` if there is none."""
    folder: Location = field(repr=False)
    manifest: Manifest = field(repr=False, compare=False)

    @property
    def path(self) -> str:
        """Its folder, which `init_from` and `branch_from` accept."""
        return str(self.folder)

    def file(self, name: str) -> Location:
        """By its name in the manifest."""
        return file_names.locate(self.folder, name)

    def damage(self, names: Iterable[str] | None = None, sizes_only: bool = False) -> str | None:
        """What is wrong with its files, if anything. A storage error that may pass is raised instead."""
        for name in self.manifest.files if names is None else names:
            file, record = self.file(name), self.manifest.files[name]
            try:
                found, wanted = (_size(file), record.size) if sizes_only else (file.sha256(), record.sha256)
            except FileNotFoundError:
                is_frozen = file_names.frozen_folder_of(name)
                return f"{name} is missing" + ("; its frozen weights belong beside its folder" if is_frozen else "")
            if found != wanted:
                return f"{name} does not match its checksum"
        return None

    def files_of(self, part: str) -> list[str]:
        is_within_training = self.manifest.format == 1 and part == file_names.WAY_BACK
        wanted = TRAINING if is_within_training else part
        return [name for name in self.manifest.files if file_names.part_of(name) == wanted]

    def open(self, part: str, check: bool = True) -> Any:
        """One of its parts, packed, with a `LazyTensor` for each dense tensor."""
        from distrain.checkpoint import format_1
        from distrain.checkpoint.reader import PartReader

        names = self.files_of(part)
        if check and (damage := self.damage(names)):
            raise InputError(f"the checkpoint {self.path} is damaged: {damage}")
        if self.manifest.format == 1:
            return format_1.open_part(self.file(names[0]), part)
        return PartReader(self.folder, part, names).tree()

    def load(self, part: str, check: bool = True) -> Any:
        """One of its parts, packed, with all its tensors on the CPU."""
        from distrain.checkpoint.lazy import read_all

        return read_all(self.open(part, check))


def _size(file: Location) -> object:
    if not (info := file.info()).is_file:
        raise FileNotFoundError(file)
    return info.size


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
    if not all(map(file_names.part_of, manifest.files)):
        raise ValueError("its manifest names a file that no checkpoint has")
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


def new_name(names: Iterable[str], step: int) -> str:
    """For a folder among these. A step that is written again gets another name, so that nothing is ever overwritten."""
    taken = [int(match[2] or 0) for name in names if (match := _NAME.fullmatch(name)) and int(match[1]) == step]
    return f"step-{step}.{max(taken) + 1}" if taken else f"step-{step}"


def new_folder(run: Location, step: int) -> Location:
    top = run / layout.CHECKPOINTS
    return top / new_name(top.names(), step)


def pass_over(folder: Location) -> None:
    """Withdraw a damaged checkpoint. Its files stay for a person to look at."""
    (folder / PASSED_OVER).write((folder / MANIFEST).read())
    (folder / MANIFEST).remove()


def remove(folder: Location) -> None:
    """A file that someone has put into its folder stays there."""
    (folder / MANIFEST).remove()  # first, so that a crash leaves a torn folder and not a damaged checkpoint
    names = folder.names()
    own = [name for name in names if _is_own(drafted_name(name) or name)]
    for each in [folder] if own == names else [folder / name for name in own]:
        each.remove()


def _is_own(name: str) -> bool:
    return name == MANIFEST or file_names.part_of(name) is not None


def remove_unused_frozen(top: Location, kept: Iterable[Checkpoint] = ()) -> None:
    """Removes the frozen weights that no checkpoint in `top` has, not even one that was passed over.

    `kept` are some that are known to be there, which mostly saves reading any manifest.
    """
    names = top.names()
    unused = set(filter(file_names.FROZEN_FOLDER.fullmatch, names))
    unused -= {file_names.frozen_folder_of(name) for each in kept for name in each.manifest.files}
    for manifest in (top / name / each for name in names for each in (MANIFEST, PASSED_OVER)):
        if not unused:
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # read as text, since it may be damaged
            unused -= set(file_names.FROZEN_FOLDER.findall(manifest.read().decode(errors="replace")))
    for name in unused:
        remove(top / name)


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
