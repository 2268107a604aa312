"""The config that is stored with a run or a sweep, whose folders may have moved since."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain import layout
from distrain.config import text
from distrain.config.loading import Overrides, decode, storable
from distrain.config.paths import relative, relative_paths, resolve, with_paths
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.redaction import MASK, WITHHELD, redacted, register, secrets_in
from distrain.runs.metadata import Metadata
from distrain.storage import Location, is_url


def store_config(folder: Location, config: Config) -> None:
    """Write config.yaml. One with secrets is for its owner only, and gets a copy without them for other readers.

    Where a file cannot be kept from other readers, as on an object store, the secrets are not stored at all.
    """
    _store_values(folder, storable(config))


def copy_config(source: Location, target: Location) -> None:
    """As `store_config` would write it, if it can be read."""
    with contextlib.suppress(InputError):
        _store_values(target, _read_values(source))


def _store_values(folder: Location, values: Any) -> None:
    if not secrets_in(values):
        (folder / layout.CONFIG).write(text.dump(values).encode())
        (folder / layout.REDACTED_CONFIG).remove()
        return
    public = text.dump(redacted(values, mask=WITHHELD)).encode()
    if folder.local:
        (folder / layout.REDACTED_CONFIG).write(public)
    with (folder / layout.CONFIG).create(mode=0o600) as file:
        is_private = folder.local and not os.fstat(file.fileno()).st_mode & 0o077  # a mounted bucket ignores modes
        file.write(text.dump(values).encode() if is_private else public)


def exposes_secrets(folder: Location) -> bool:
    """Whether others can read secrets in config.yaml: it is of an older run, or was copied without its permissions."""
    if not set(secrets_in(_read_values(folder))) - {WITHHELD, MASK}:
        return False
    return not folder.local or bool(os.stat((folder / layout.CONFIG).path).st_mode & 0o077)


def _readable(folder: Location) -> bytes:
    try:
        return (folder / layout.CONFIG).read()
    except PermissionError:
        if not (folder / layout.REDACTED_CONFIG).exists():
            raise
        return (folder / layout.REDACTED_CONFIG).read()


def _read_values(folder: Location) -> Any:
    file = folder / layout.CONFIG
    try:
        content = _readable(folder)
    except FileNotFoundError:
        anew = f"train CONFIG dir=NEW_FOLDER init_from={folder}"
        anew = "tune CONFIG dir=NEW_FOLDER" if (folder / layout.SWEEP).exists() else anew
        raise InputError(f"{file} is missing; restore it, or start anew: `distrain {anew}`") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None
    values = text.parse(content, str(file))
    register(values)
    return values


def register_secrets(folder: Location) -> None:
    """So that `redact` masks those of a folder's config."""
    with contextlib.suppress(InputError):
        _read_values(folder)


def shown_config(folder: Location) -> str:
    """A folder's config as YAML that may be passed on; empty if it cannot be read."""
    try:
        return text.dump(redacted(_read_values(folder)))
    except InputError:
        return ""


def stored_config(folder: Location, metadata: Metadata, overrides: Overrides = ()) -> tuple[Config, str]:
    """A folder's config, and its project's root. If the project was moved along with the folder, the paths follow."""
    values, root = _read_values(folder), metadata.base
    if folder.local and not is_url(metadata.dir) and isinstance(values, dict):
        values, root = _follow_move(values, root, metadata.dir, folder.path)
    config = decode(values, Place(file=str(folder / layout.CONFIG), base=Path(root)), overrides)
    return replace(config, dir=str(folder)), root


def _follow_move(values: dict[str, Any], old_root: str, old_dir: str, new_dir: str) -> tuple[Any, str]:
    """The values and the root of a run that may have moved. Nothing says what moved with it, so the disk is asked."""
    new_root = resolve(relative(old_root, old_dir), new_dir)
    if new_root == old_root:
        return values, old_root
    common = os.path.commonpath([old_root, old_dir])
    project = old_root if common == os.sep else common

    moved, evidence = {}, 0
    for key, path in relative_paths(values, old_root).items():
        old = resolve(path, old_root)
        gain = _missing_parts(old) - _missing_parts(resolve(path, new_root))
        if gain > 0 or (gain == 0 and Path(old).is_relative_to(old_root)):
            moved[key] = path
        if key != ("dir",) and Path(old).is_relative_to(project):
            evidence += gain
    # That the old root exists is not enough: its name may be in use for something else, as /workspace often is.
    if os.path.exists(old_root) and evidence <= 0:
        return values, old_root
    return with_paths(values, moved, new_root), new_root


def _missing_parts(path: str) -> int:
    """How many of its last parts lead nowhere. A glob, or a file that is yet to be written, is known by its folder."""
    file = Path(path.rpartition(":")[0] if ".py:" in path else path)
    return sum(not os.path.exists(each) for each in (file, *file.parents))
