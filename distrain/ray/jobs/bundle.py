"""Turns a config on this machine into an archive, and the command that runs it on the cluster."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distrain.config import text
from distrain.config.loading import decode, load_config, parse_overrides, storable
from distrain.config.mentions import Key, Mention, mentions, texts
from distrain.config.schema import Place
from distrain.errors import InputError
from distrain.ray.upload.files import UploadFiles, own_files, zipped
from distrain.redaction import redact, register, secrets_in
from distrain.storage import is_url

FILES = "files"  # the user's go into this folder, so that none of them can hide distrain
OVERRIDES = "overrides.json"


@dataclass(frozen=True)
class Bundle:
    """`archive` becomes the job's working directory. `files` are the user's in it, and `notes` are for the user.

    `unsent` are files that the code might open, and that stay here.
    """

    archive: bytes
    command: str
    dir: str
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)


def bundle(target: str, overrides: Sequence[str]) -> Bundle:
    """`target` is a config here, or the folder of a run or a sweep as the cluster sees it."""
    typed = parse_overrides(overrides)
    register(typed, arguments=True)
    if typed.get("cluster.address") not in (None, "auto"):
        raise InputError("cluster.address: a job runs on the cluster that it is submitted to; give that as --address")
    if os.path.isfile(target) or target.endswith((".yaml", ".yml", ".json")):
        return _of_config(os.path.abspath(target), load_config(target, overrides), overrides)
    if not (is_url(target) or os.path.isabs(target) or os.path.isdir(target)):
        raise InputError(f"there is no config {target}; to resume a folder on the cluster, give its whole path or URL")
    if typed.get("cluster.include"):
        raise InputError("cluster.include: submitting a folder sends no files; submit the run's config to send these")
    folder = Place().resolve(target)
    command, private = _distrain("resume", folder, [*overrides, "cluster.address=null"])
    return Bundle(zipped({**own_files(), **private}), command, folder)


def _distrain(verb: str, target: str, overrides: list[str]) -> tuple[str, dict[str, bytes]]:
    """The command, and the files that it needs. Ray logs a job's command and shows it, so that must hold no secret."""
    # With no shell in between, the job's exit status is distrain's. -P keeps the user's files from hiding a library.
    words = [target, *overrides]
    names_secret = any(secrets_in(parse_overrides(word), arguments=True) for word in overrides)
    if names_secret or any(redact(word) != word for word in words):
        return f"exec python -P -m distrain.cli.job {verb}", {OVERRIDES: json.dumps(words).encode()}
    return f"exec python -P -m distrain {shlex.join([verb, *words])}", {}


def _of_config(file: str, config: Any, overrides: Sequence[str]) -> Bundle:
    """The archive mirrors the folders here, so relative paths lead to the same files there. Others get overrides."""
    values, base, here = storable(config), os.path.dirname(file), os.getcwd()
    found = [(each, path) for each in mentions(values) if (path := _local(each, base, config.task.place.overridden))]
    folders = [base, *(os.path.dirname(path) for each, path in found if each.kind == "code" and os.path.isfile(path))]
    luggage = UploadFiles.gather(folders, [replace(each, path=path) for each, path in found if each.kind != "code"])
    files = sorted({file, *luggage.files})
    root = os.path.commonpath([here, *map(os.path.dirname, files)])

    def inside(path: str) -> str:
        return os.path.normpath(os.path.join(FILES, os.path.relpath(path, root)))

    sent = {each.key for each, path in found if path in luggage.inputs or (each.kind == "code" and path in files)}
    pins = [*_pins(file, overrides, values, sent), *["cluster.address=null"] * bool(config.cluster.address)]
    if config.tune:
        config.tune.refuse_ignored(config.task.place.overridden)
        pins = [pin for pin in pins if not config.tune.searched(pin.partition("=")[0])]
    pinned = {pin.partition("=")[0] for pin in pins}
    kept = [word for word in overrides if word.partition("=")[0] not in pinned]
    verb = "tune" if config.tune else "train"
    command, private = _distrain(verb, os.path.join(".", os.path.relpath(file)), [*kept, *pins])
    command = f"cd {shlex.quote(inside(here))} && {command}"
    archive = zipped({**own_files(), **private, **{inside(path): path for path in files}}, [inside(here)])
    notes = [_note(each, path, luggage) for each, path in found if path in luggage.left]
    unsent = [os.path.relpath(path) for path in luggage.unsent if path != file]
    return Bundle(archive, command, config.dir, files, notes + _notes_on(unsent, luggage), unsent)


def _local(mention: Mention, base: str, typed: Sequence[str]) -> str | None:
    """The path that it may mean on this machine. An absolute path among a task's arguments is the cluster's."""
    if is_url(mention.path) or "\0" in mention.path:
        return None
    if os.path.isabs(mention.path):
        return None if mention.kind == "argument" else mention.path
    from_here = mention.key[0] != "tune" and Place(mention.setting, overridden=tuple(typed)).typed
    start = os.getcwd() if from_here else base
    path = os.path.abspath(os.path.join(start, mention.path))
    # Text such as "." is more likely a separator, or a place to write to, than a wish to send the whole project.
    return path if os.path.exists(path) and os.path.commonpath([path, start]) != path else None


def _pins(file: str, overrides: Sequence[str], values: dict[str, Any], sent: set[Key]) -> Iterator[str]:
    """Overrides that lead each path that was sent to its copy, and keep every other one as it is here."""
    elsewhere = Place(file=file, base=Path(os.sep, *["elsewhere"] * len(Path(file).parts)))
    shifted = {key: path for key, path, _ in texts(storable(decode(text.read_file(Path(file)), elsewhere, overrides)))}
    included = []
    for key, path, free in texts(values):
        if free or not os.path.isabs(path):
            continue
        wanted = os.path.join(".", os.path.relpath(path)) if key in sent else path
        if key[:2] == ("cluster", "include"):  # as a whole, since the file may have a single path in place of a list
            included.append(wanted)
        elif key not in sent or shifted.get(key) == path:
            if any(isinstance(name, str) and ("." in name or "=" in name or name.isdecimal()) for name in key):
                raise InputError(f"{'.'.join(map(str, key))}: to submit this, give it a name made of letters")
            yield f"{'.'.join(map(str, key))}={json.dumps(wanted, ensure_ascii=False)}"
    if included:
        yield f"cluster.include={json.dumps(included, ensure_ascii=False)}"


def _note(mention: Mention, path: str, luggage: UploadFiles) -> str:
    fix = "give its whole path on the cluster" if mention.kind == "argument" else "every host must have it at that path"
    return f"{mention.setting}: {path} is not sent, as {luggage.left[path]}; {fix}"


def _notes_on(unsent: list[str], luggage: UploadFiles) -> list[str]:
    keys = [path for path in unsent if os.path.abspath(path) in luggage.keys]
    others = [path for path in unsent if path not in keys]
    notes = [f"{path} looks like a key file, so it is sent only if cluster.include names it" for path in keys[:10]]
    if others:
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        notes.append(f"Not sent, being large or not in git: {listed}. Name any that the job opens in cluster.include")
    return notes
