"""Turns a config on this machine into an archive, and the command that runs it on the cluster."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from distrain.config import extending, text
from distrain.config.loading import decode, load_config, parse_overrides, storable
from distrain.config.paths import Key, Mention, dotted, mentions, relative, relative_paths, texts
from distrain.config.schema import Place
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.ray.upload.files import UploadFiles, own_files
from distrain.ray.upload.package import zipped
from distrain.redaction import redact, register, secrets_in
from distrain.storage import is_url

FILES = "files"  # the user's go into this folder, so that none of them can hide distrain
OVERRIDES = "overrides.json"


@dataclass(frozen=True)
class Bundle:
    """A job that is ready to submit: the archive that becomes its working directory, and its command.

    `files` are the user's in the archive, and `unsent` those that the code might open but that stay here. `notes` are
    for the user.
    """

    archive: bytes
    command: str
    dir: str
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)


def bundle(target: str, overrides: Sequence[str]) -> Bundle:
    """The job for `target`: a config here, or the folder of a run or a sweep as the cluster sees it."""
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
    command, private = _command("resume", folder, [*overrides, "cluster.address=null"])
    return Bundle(zipped({**own_files(), **private}), command, folder)


def _command(verb: str, target: str, overrides: list[str]) -> tuple[str, dict[str, bytes]]:
    """The command, and the files that it needs. Ray logs a job's command and shows it, so that must hold no secret."""
    # With no shell in between, the job's exit status is distrain's. -P keeps the user's files from hiding a library.
    words = [target, *overrides]
    names_secret = any(secrets_in(parse_overrides(word), arguments=True) for word in overrides)
    if names_secret or any(redact(word) != word for word in words):
        return f"exec python -P -m distrain.cli.job {verb}", {OVERRIDES: json.dumps(words).encode()}
    return f"exec python -P -m distrain {shlex.join([verb, *words])}", {}


def _of_config(file: str, config: Config, overrides: Sequence[str]) -> Bundle:
    """The archive mirrors the folders here, so relative paths lead to the same files there. Others get overrides."""
    if config.tune:
        config.tune.refuse_ignored(config.task.place.overridden)
    named = _local_mentions(config)
    code = [each.path for each in named if each.kind == "code" and _is_here(each.path)]
    configs = _config_files(file)
    inputs = [each for each in named if each.kind != "code"]
    upload = UploadFiles.choose(map(os.path.dirname, [file, *code]), inputs)
    files = sorted({*configs, *upload.files})
    sent_code = {path for path in code if path in files or not path.endswith(".py")}
    sent = {each.key for each in named if each.path in (sent_code if each.kind == "code" else upload.inputs)}

    pinned = _pinned_paths(file, config, overrides, sent)
    if config.cluster.address:
        pinned["cluster.address"] = None
    if config.tune:
        pinned = {key: value for key, value in pinned.items() if not config.tune.searched(key)}
    words = [word for word in overrides if word.partition("=")[0] not in pinned]
    words += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pinned.items()]
    here = os.getcwd()
    command, private = _command("tune" if config.tune else "train", relative(file, here), words)

    top = os.path.commonpath([here, *map(os.path.dirname, files)])

    def in_archive(path: str) -> str:
        return os.path.normpath(os.path.join(FILES, relative(path, top)))

    contents = {in_archive(path): configs.get(path, path) for path in files}
    archive = zipped({**own_files(), **private, **contents}, [in_archive(here)])
    command = f"cd {shlex.quote(in_archive(here))} && {command}"
    unsent = [os.path.relpath(path) for path in upload.unsent if path not in configs]
    return Bundle(archive, command, str(config.dir), files, _notes(named, upload, unsent), unsent)


def _is_here(code: str) -> bool:
    """A file, or a module that is named with its folder."""
    return os.path.isfile(code) if code.endswith(".py") else os.path.isdir(os.path.dirname(code))


def _config_files(file: str) -> dict[str, str | bytes]:
    """The config and all that it extends, each with what to send. An absolute `extends` must lead to the copy."""
    files: dict[str, str | bytes] = {}
    for each in extending.lineage(text.read_file(Path(file)), Place(file=file, base=Path(file).parent)):
        extends = [relative(path, os.path.dirname(each.path)) for path in each.extends]
        files[each.path] = text.dump({"extends": extends, **each.values}).encode() if extends else each.path
    return files


def _local_mentions(config: Config) -> list[Mention]:
    """Those that may mean a path on this machine, each with that path."""
    found = []
    for mention in mentions(storable(config)):
        if is_url(mention.path) or "\0" in mention.path:
            continue
        if os.path.isabs(mention.path):
            if mention.kind != "argument":  # among a task's arguments, an absolute path is the cluster's
                found.append(mention)
            continue
        place = replace(config.task.place, key=mention.setting)
        start = os.path.abspath(place.base if place.typed and mention.key[0] == "tune" else place.folder)
        path = os.path.abspath(os.path.join(start, mention.path))
        # Text such as "." is more likely a separator, or a place to write to, than a wish to send the whole project.
        if os.path.exists(path) and not Path(start).is_relative_to(path):
            found.append(replace(mention, path=path))
    return found


def _pinned_paths(file: str, config: Config, overrides: Sequence[str], sent: set[Key]) -> dict[str, object]:
    """Overrides that lead each path that was sent to its copy, and keep every other one as it is here."""
    values = storable(config)
    from_here = relative_paths(values, os.getcwd())
    # Reading the file as if it were in another folder shows which of its paths follow it by themselves.
    written, place = extending.read(Path(file))
    elsewhere = replace(place, base=Path(os.sep, *["elsewhere"] * len(Path(file).parts)))
    moved = storable(decode(written, elsewhere, overrides))
    if_moved = {key: path for key, path, _ in texts(moved)}

    pinned: dict[str, object] = {}
    included = []
    for key, path, is_free_text in texts(values):
        if is_free_text or key not in from_here:
            continue
        wanted = from_here[key] if key in sent else path
        follows_file = if_moved.get(key) != path
        if key[:2] == ("cluster", "include"):  # as a whole, since the file may have a single path in place of a list
            included.append(wanted)
        elif not (key in sent and follows_file):
            if not all(map(_can_be_typed, key)):
                raise InputError(f"{dotted(key)}: to submit this, give it a name made of letters")
            pinned[dotted(key)] = wanted
    if included:
        pinned["cluster.include"] = included
    return pinned


def _can_be_typed(name: object) -> bool:
    """Whether it can be a part of an override's key."""
    return not isinstance(name, str) or not ("." in name or "=" in name or name.isdecimal())


def _notes(named: list[Mention], upload: UploadFiles, unsent: list[str]) -> list[str]:
    notes = []
    for mention in named:
        if reason := upload.refused.get(mention.path):
            is_argument = mention.kind == "argument"
            fix = "give its whole path on the cluster" if is_argument else "every host must have it at that path"
            notes.append(f"{mention.setting}: {mention.path} is not sent, as {reason}; {fix}")
    keys = [path for path in unsent if os.path.abspath(path) in upload.key_files]
    notes += [f"{path} looks like a key file, so it is sent only if cluster.include names it" for path in keys[:10]]
    if others := [path for path in unsent if path not in keys]:
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        notes.append(f"Not sent, being large or not in git: {listed}. Name any that the job opens in cluster.include")
    return notes
