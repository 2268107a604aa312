"""Digests of the user's code: the files that a config names, and the user's modules that those import.

Imports are read from the source. What this process has imported would miss those inside functions, and in a notebook
would take in much that has nothing to do with the run.
"""

import ast
import hashlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from distrain.config.loading import storable
from distrain.config.paths import texts
from distrain.config.sections.run import Config
from distrain.installed import is_users_file

Module = tuple[str, Path]  # a file's name from the folder that it is imported from, such as `models/net.py`; its path


def digests(config: Config) -> dict[str, str]:
    """By a name that stays the same when the project is moved. The config's code must have been loaded."""
    return _with_imports(list(_named(config)))


def of_imports(file: Path, source: str) -> dict[str, str]:
    """Of the user's modules that some of a file's source imports."""
    return _with_imports(list(_imported(file.name, file, source.encode())))


def _with_imports(todo: list[Module]) -> dict[str, str]:
    found: dict[str, set[str]] = {}
    seen = set()
    while todo:
        name, path = todo.pop()
        if path in seen or not is_users_file(str(path)) or not os.access(path, os.R_OK) or not path.is_file():
            continue
        seen.add(path)
        source = path.read_bytes().replace(b"\r\n", b"\n")
        found.setdefault(name, set()).add(hashlib.sha256(source).hexdigest()[:16])
        todo += _imported(name, path, source)
    return {name: "+".join(sorted(found[name])) for name in sorted(found)}  # two folders may each have a task.py


def edited(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A file that only one of them has was brought in, or dropped, by an edit of another."""
    return [name for name in new if old.get(name, new[name]) != new[name]]


def _named(config: Config) -> Iterator[Module]:
    for key, text, _ in texts(storable(config)):
        if file := re.fullmatch(r"(.+\.py):[\w.<>]+", text):
            yield os.path.basename(file[1]), Path(file[1])
        elif key[-1] == "use":
            yield from _find(os.path.basename(text.rpartition(":")[0]))


def _imported(name: str, path: Path, source: bytes) -> Iterator[Module]:
    try:
        with warnings.catch_warnings(action="ignore"):  # importing it has given them already
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    yield from _find(alias.name)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                for alias in aliases:  # any of them may be a submodule
                    parts = [*(module.split(".") if module else ()), *([] if alias.name == "*" else [alias.name])]
                    if not level:
                        yield from _find(".".join(parts))
                    elif level <= len(path.parents):
                        yield from _below(name.split("/")[:-level], [path.parents[level - 1]], parts)
            case ast.Call(func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"), args=[first, *_]):
                match first:
                    case ast.Constant(value=str(whole)):
                        yield from _find(whole)
                    case ast.JoinedStr(values=[ast.Constant(value=str(start)), *_]):  # f"models.{name}"
                        yield from _find(f"{start}*")


def _find(dotted: str) -> Iterator[Module]:
    """The files that importing a name would run. This imports nothing."""
    top, *rest = dotted.split(".")
    if top == "__main__":
        if script := getattr(sys.modules[top], "__file__", None):
            yield os.path.basename(script), Path(script).absolute()
        return
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations:
        folders = [Path(each) for each in spec.submodule_search_locations if is_users_file(os.path.join(each, ""))]
        yield from _below([top], folders, rest)
    elif spec and spec.origin and spec.origin.endswith(".py"):
        yield os.path.basename(spec.origin), Path(spec.origin)


def _below(package: list[str], folders: list[Path], parts: list[str]) -> Iterator[Module]:
    """A package's own file, and those on the way down to its submodule `parts`, whose last may be a glob."""
    for folder in filter(Path.is_dir, folders):
        yield "/".join([*package, "__init__.py"]), folder / "__init__.py"
        if parts and parts[0]:
            yield from (("/".join([*package, file.name]), file) for file in folder.glob(f"{parts[0]}.py"))
            for inner in folder.glob(parts[0]):
                yield from _below([*package, inner.name], [inner], parts[1:])
