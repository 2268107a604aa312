"""What a Ray Dataset is made from: the user's code that its function reaches, and the files that it names."""

import ast
import contextlib
import hashlib
import inspect
import os
import re
import textwrap
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from distrain.config.references import Use
from distrain.data.formats.file_digests import digest_pieces
from distrain.data.formats.files import File, list_files
from distrain.data.loading.variables import ATOMS, Variable, variables
from distrain.errors import DistrainError
from distrain.installed import is_users_file
from distrain.storage import Location, is_url, split_glob

_PLAIN_PATH = re.compile(r"[\w~./= -]+(/[\w./*-]*)?")  # not a URL, a sentence or a regular expression


class Lineage(NamedTuple):
    """Two digests. That of the files is empty if none were found."""

    code: str
    files: str


def lineage_of(use: Use, cache: Location) -> Lineage:
    """The lineage of what `use` gives. A folder that holds `cache` is no input, as the run writes to it."""
    target = use.load()
    reached = [Variable("", None, None, target), *variables(target, "")]
    functions = [each.value for each in reached if _is_users_function(each.value)]
    constants = [each.value for each in reached if _is_constant(each)]
    texts = [*map(_source, functions), *map(ascii, constants)]
    in_code = _paths([constants, [function.__code__ for function in functions]])
    paths = {*_paths(use.args), *(path for path in in_code if _PLAIN_PATH.fullmatch(path))}
    found = {str(file): file for path in paths for file in _files(path, cache)}
    files = [found[name] for name in sorted(found)]
    listing = [(file.name, file.size) for file in files]
    return Lineage(_digest(sorted(texts)), _digest([listing, digest_pieces(files)]) if files else "")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users_file(value.__code__.co_filename)


def _is_constant(variable: Variable) -> bool:
    """Whether it is a plain value, or a few, in a module or a class."""
    owner, value = variable.owner, variable.value
    if not (isinstance(owner, type) or (type(owner) is dict and "__name__" in owner)):
        return False
    if type(value) is dict:
        value = list(value.values())
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in ATOMS or issubclass(type(item), os.PathLike) for item in items)


def _source(function: types.FunctionType) -> str:
    """A function's source, without its layout and comments."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        return function.__code__.co_code.hex()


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
            return [File(top, info.base_name, info.size, None)]
        if info.type == fs.FileType.Directory and not str(cache).startswith(f"{str(top).rstrip('/')}/"):
            return list_files(top, pattern)
    return []
