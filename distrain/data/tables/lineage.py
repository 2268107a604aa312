"""What a prepared table is made from: the user's code that makes it, and the files that the code names."""

import ast
import contextlib
import hashlib
import inspect
import os
import re
import textwrap
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from distrain.config.loading import storable
from distrain.config.references import Use
from distrain.data.formats.file_digests import digest_pieces
from distrain.data.formats.files import File, list_files
from distrain.data.loading.variables import ATOMS, Variable, variables
from distrain.data.tables.cache import TableCache, name_for
from distrain.data.tables.copies import MANIFEST
from distrain.errors import DistrainError
from distrain.installed import is_users_file
from distrain.redaction import redacted
from distrain.runs import code_digests
from distrain.storage import Location, is_url, split_glob

_PLAIN_PATH = re.compile(r"[\w~./= -]+(/[\w./*-]*)?")  # not a URL, a sentence or a regular expression


class Lineage(NamedTuple):
    """Two digests. That of the files is empty if none were found."""

    code: str
    files: str


class Recipe:
    """The user's code that a `use` reaches, and the paths that it and the arguments name."""

    def __init__(self, use: Use) -> None:
        target = use.load()
        reached = [Variable("", None, None, target), *variables(target, "")]
        functions = [each.value for each in reached if _is_users_function(each.value)]
        named_constants = [(each.key, each.value) for each in reached if _is_constant(each)]
        is_built_dataset = use.given is not None and use.given.role == "rows"  # its attributes stand for arguments
        attributes = [each.value for each in reached if is_built_dataset and _may_name_a_file(each)]
        codes = [function.__code__ for function in functions]
        in_code = _paths([[value for _, value in named_constants], codes, attributes])
        self._paths = {*_paths(use.args), *(path for path in in_code if _PLAIN_PATH.fullmatch(path))}
        arguments_given = (*use.args.values(), *attributes)
        self._paths |= {text for text in arguments_given if isinstance(text, str) and text.isidentifier()}  # a folder
        sources = {text for function in functions for text in _sources_behind(function)}
        self.code = _digest([sorted(sources), sorted(map(ascii, named_constants))])
        arguments = redacted(storable(use.args), arguments=True)  # a secret may change as a run goes on
        self.call: tuple[object, ...] = (use.name, arguments)
        if use.given and use.given.role != "task":
            self.call += (use.given.digest(),)

    def files(self, cache: Location) -> dict[str, File]:
        """By path. A folder that holds `cache` is not taken for input, as the run writes to it."""
        found = {str(file): file for path in self._paths for file in _files(path, cache)}
        return dict(sorted(found.items()))


def lineage_of(use: Use, cache: Location) -> Lineage:
    recipe = Recipe(use)
    return Lineage(recipe.code, _digest_of_files(list(recipe.files(cache).values())))


def made_once(name: str, recipes: list[Recipe], cache: TableCache, write: Callable[[Location], None]) -> str:
    """The name of a copy that the recipes make, which is written unless their code and files have made one before.

    A file that changes while they run, such as a log or a download, is their output and not their input.
    """
    name = name_for(name.partition("-")[0], name, [(recipe.call, recipe.code) for recipe in recipes])
    outputs = set(cache.find(f"{name}.json") or ())

    def files() -> dict[str, File]:
        return {path: file for recipe in recipes for path, file in recipe.files(cache.folder).items()}

    def folder_for(found: dict[str, File]) -> str:
        inputs = [file for path, file in found.items() if path not in outputs]
        return name_for(name.partition("-")[0], name, _digest_of_files(inputs))

    before = files()
    known = cache.find(f"{folder_for(before)}.json")
    if known and cache.find(f"{known}/{MANIFEST}"):
        return str(known)
    folder = f"{folder_for(before)}-{len(outputs)}"
    write(cache.folder / folder)
    after = files()
    if changed := {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}:
        outputs |= changed
        (cache.folder / f"{name}.json").write_json(sorted(outputs))
    (cache.folder / f"{folder_for(after)}.json").write_json(folder)
    return folder


def _digest_of_files(files: list[File]) -> str:
    return _digest([[(file.name, file.size) for file in files], digest_pieces(files)]) if files else ""


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users_file(value.__code__.co_filename)


def _may_name_a_file(variable: Variable) -> bool:
    """Whether it is a public attribute that holds text or a path."""
    is_public = type(variable.key) is str and not variable.key.startswith("_") and type(variable.owner) is not dict
    return is_public and issubclass(type(variable.value), str | os.PathLike)


def _is_constant(variable: Variable) -> bool:
    """Whether it is a plain value, or a few, in a module or a class."""
    owner, value = variable.owner, variable.value
    if not (isinstance(owner, type) or (type(owner) is dict and "__name__" in owner)):
        return False
    if type(value) is dict:
        value = list(value.values())
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in ATOMS or issubclass(type(item), os.PathLike) for item in items)


def _sources_behind(function: types.FunctionType) -> list[str]:
    """Without layout and comments: its source, the statements that make its globals, and the files that it imports."""
    try:
        own = ast.parse(textwrap.dedent(inspect.getsource(function)))
        waiting = ast.parse("".join(inspect.findsource(function)[0])).body
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        return [function.__code__.co_code.hex()]
    found, names = [ast.unparse(own)], _names_in(own) - set(function.__code__.co_varnames)
    found += code_digests.of_imports(Path(function.__code__.co_filename), found[0]).values()
    while needed := [statement for statement in waiting if _names_set_by(statement) & names]:
        waiting = [statement for statement in waiting if statement not in needed]
        found += map(ast.unparse, needed)
        names = names.union(*map(_names_in, needed))
    return found


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _names_set_by(statement: ast.stmt) -> set[str]:
    """Those that a module's statement assigns, assigns into, or calls a method of. Definitions are reached by value."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return set()
    targets: list[ast.AST] = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method)):
            targets.append(method)
    return set().union(*map(_names_in, targets))


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, types.CodeType):
        yield from _paths(value.co_consts)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip("./") and {".", "/"} & set(value)):
        yield os.fspath(value)


def _files(path: str, cache: Location) -> list[File]:
    with contextlib.suppress(DistrainError, OSError, ValueError, pa.ArrowException):  # it may be no path at all
        top, pattern = split_glob(path if is_url(path) else os.path.abspath(os.path.expanduser(path)))
        if (info := top.info()).type == fs.FileType.File:
            return [File(top, info.base_name, info.size, info.mtime_ns)]
        if info.type == fs.FileType.Directory and not str(cache).startswith(f"{str(top).rstrip('/')}/"):
            return list_files(top, pattern)
    return []
