"""An export that is a folder: it is made aside, and replaces only the files that an earlier export left as they are."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from pyarrow import fs

from distrain import layout
from distrain.errors import InputError
from distrain.storage import Location, is_url

RECORD = ".distrain-export.json"
_DRAFT = re.compile(r"\.distrain-draft-[0-9a-f]{8}")

Digests = dict[str, list[str]]  # by file: the digests of what exports have written there


def names_a_folder(out: str | os.PathLike[str]) -> bool:
    """It ends with a slash, or is a folder already."""
    text = os.fspath(out)
    path = text.partition("?")[0] if is_url(text) else text
    return path.endswith("/") or Location.given(out).info().type == fs.FileType.Directory


def write_folder(out: Location, fill: Callable[[Path], None]) -> None:
    """`fill` is given an empty local folder. If it raises, or the export is refused, `out` stays as it was."""
    try:
        earlier = _earlier_export(out)
        with _draft_for(out) as draft:
            fill(draft)
            names = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
            if not names:
                raise InputError("the task's export wrote no file; it must write into the folder that it is given")
            _replace(out, earlier, draft, names)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error}") from None


def _earlier_export(out: Location) -> Digests:
    """Refuses a folder that holds something else: a model's files there would be mixed up with the export's."""
    if out.info().is_file:
        raise InputError(f"{out} is a file; give another name for the folder, or delete it first")
    if _is_of_a_run(out):
        raise InputError(f"{out} is a place that the run in that folder needs; give another")
    if not (out / RECORD).exists():
        if visible := [name for name in out.names() if not name.startswith(".")]:
            raise InputError(
                f"{out} holds {visible[0]}, and is not an export of distrain's; give a new or empty folder"
            )
        return {}
    try:
        earlier = {str(name): list(digests) for name, digests in (out / RECORD).read_json()["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{out / RECORD} is damaged; give a new or empty folder") from None
    earlier = {name: digests for name, digests in earlier.items() if _is_inside(name)}
    _require_unchanged(out, earlier)
    return earlier


def _is_of_a_run(out: Location) -> bool:
    address, mark, query = str(out).partition("?") if not out.local else (os.path.realpath(out.path), "", "")
    parts = address.rstrip("/").split("/")
    tops = [
        "/".join(parts[:index]) or "/" for index, part in enumerate(parts) if part in (*layout.WRITTEN, layout.LEASE)
    ]
    return any(
        (Location(top + mark + query) / name).exists() for top in tops for name in (layout.METADATA, layout.SWEEP)
    )


def _is_inside(name: str) -> bool:
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def _require_unchanged(out: Location, written: Digests) -> None:
    for name, digests in written.items():
        file = out / name
        is_there = os.path.lexists(file.path) if file.local else file.exists()
        if is_there and not (file.info().is_file and file.sha256() in digests):
            raise InputError(f"{file} is not as an export wrote it, and would be lost; move it, or give another folder")


@contextlib.contextmanager
def _draft_for(out: Location) -> Iterator[Path]:
    """On a disk it lies within `out`, so that its files need only be renamed."""
    if not out.local:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    is_new = not out.exists()
    for name in filter(_DRAFT.fullmatch, out.names()):  # left by a kill
        (out / name).remove()
    draft = Path(out.path, f".distrain-draft-{uuid.uuid4().hex[:8]}")
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not out.names():
            os.rmdir(out.path)


def _replace(out: Location, earlier: Digests, draft: Path, names: list[str]) -> None:
    new = {name: [Location(str(draft / name)).sha256()] for name in names}
    _require_unchanged(out, {name: digests for name, digests in new.items() if name not in earlier})
    # Both are on record meanwhile, so that the next export can clear up after a kill.
    (out / RECORD).write_json({"files": {name: earlier.get(name, []) + new.get(name, []) for name in earlier | new}})
    for name in earlier.keys() - new.keys():
        (out / name).remove()
    for name in names:
        if out.local:
            if name.endswith(".safetensors"):  # safetensors 0.8 lets only their owner read them, whatever the umask
                shutil.copymode((out / RECORD).path, draft / name)
            os.makedirs(os.path.dirname((out / name).path), exist_ok=True)
            os.replace(draft / name, (out / name).path)
        else:
            with open(draft / name, "rb") as source, (out / name).create() as target:
                shutil.copyfileobj(source, target, 1 << 22)
    (out / RECORD).write_json({"files": new})
