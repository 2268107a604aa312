"""The paths in a config, and how they follow a project to another place.

A loaded or stored config has absolute paths, so that it means the same from any folder. When its project is somewhere
else, having been moved or uploaded, `relative_paths` takes them from the project's old root, and `with_paths` resolves
those that went along against the root on this host. Each caller decides only which went along.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NewType

Key = tuple[Any, ...]
# Annotates an argument that is a folder if the config has one there, and otherwise a name, such as a model's on a hub.
if TYPE_CHECKING:
    NameOrPath = str | os.PathLike[str]
else:
    NameOrPath = NewType("NameOrPath", str)  # which no annotation of a user's equals by chance


@dataclass(frozen=True)
class Mention:
    """A path in a config. An `argument` is text given to the user's code, which may or may not be meant as a path."""

    key: Key
    path: str
    kind: Literal["code", "input", "argument"]

    @property
    def setting(self) -> str:
        return dotted(self.key)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def texts(value: Any, key: Key = (), free: bool = False) -> Iterator[tuple[Key, str, bool]]:
    """Each text in a stored config, with its key, and whether it is free text that distrain gives no meaning."""
    if isinstance(value, dict):
        for name, item in value.items():
            is_argument = "use" in value and name != "use"
            yield from texts(item, (*key, name), free or is_argument or key == ("tune",))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from texts(item, (*key, index), free)
    elif isinstance(value, str):
        yield key, value, free


def mentions(values: Mapping[str, Any]) -> Iterator[Mention]:
    """What a stored config may read. The places that it writes to are left out."""
    for key, text, free in texts(values):
        if file := re.fullmatch(r"(.+\.py):[\w.]+", text):
            yield Mention(key, file[1], "code")
        elif key[-1] == "use" and os.path.isabs(text):  # folder/module:name
            yield Mention(key, text.rpartition(":")[0], "code")
        elif free:
            yield Mention(key, text, "argument")
        elif _is_input(key):
            yield Mention(key, text, "input")


def _is_input(key: Key) -> bool:
    """Below `data.train` and `data.valid` there may also be a source's own settings, such as its columns."""
    if key[:2] in (("data", "train"), ("data", "valid")):
        is_named_set = key[1] == "valid" and len(key) == 3 and key[2] != "use"
        return len(key) == 2 or is_named_set or key[-1] == "from"
    return key[0] == "init_from" or key[:2] in (("data", "exclude"), ("cluster", "include"))


def relative(path: str, root: str) -> str:
    """An absolute path as it leads from `root`. It begins with a dot, so that it cannot be read as anything else."""
    slash = os.sep if path.endswith(os.sep) else ""
    return os.path.join(os.curdir, os.path.relpath(path, root)) + slash


def resolve(path: str, root: str) -> str:
    """The inverse of `relative`. Both keep a last slash, since the user's code may append a name to it."""
    whole = os.path.normpath(os.path.join(root, path))
    return os.path.join(whole, "") if path.endswith(os.sep) else whole


def relative_paths(values: Mapping[str, Any], root: str) -> dict[Key, str]:
    """Each absolute path in a stored config, those of `file.py:Name` included, as it leads from `root`."""
    return {key: relative(text, root) for key, text, _ in texts(values) if os.path.isabs(text)}


def with_paths(values: Any, paths: Mapping[Key, str], root: str, key: Key = ()) -> Any:
    """A copy of a config's values, in which each of the relative `paths` leads from `root`."""
    if isinstance(values, dict):
        return {name: with_paths(item, paths, root, (*key, name)) for name, item in values.items()}
    if isinstance(values, list):
        return [with_paths(item, paths, root, (*key, index)) for index, item in enumerate(values)]
    if key in paths and isinstance(values, str | Path):  # and not a class given in Python
        return type(values)(resolve(paths[key], root))
    return values
