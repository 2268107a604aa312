"""Turns plain values into typed ones with pydantic, and its errors into messages that say where and what to do."""

import operator
import os
import re
from dataclasses import is_dataclass
from functools import cache, reduce
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from distrain.config.schema import STRICT, Place, Reader, Section, Unread, describe, settings_of
from distrain.errors import suggest
from distrain.redaction import secrets_in
from distrain.storage import is_url

# By the type of pydantic's error.
_UNKNOWN_KEY = ("unexpected_keyword_argument", "invalid_key")
_PROBLEMS = {
    "bool_type": "expected true or false, not {value}",
    "int_type": "expected a whole number, not {value}",
    "float_type": "expected a number, not {value}",
    "finite_number": "expected a number, not {value}",
    "string_type": "expected text, not {value}; put it in quotes",
    "dict_type": "expected a mapping of names to values, not {value}",
    "dataclass_type": "expected a mapping of names to values, not {value}",
    "greater_than_equal": "it is {value}; it must be at least {ge:g}",
    "value_error": "{error}",
}


def read_value(hint: Any, value: Any, place: Place) -> Any:
    """`value` as the type `hint`, which may be a whole section. A mistake raises an InputError that names its place."""
    try:
        validated = _adapter(hint).validate_python(value)
    except ValidationError as failure:
        errors = failure.errors()
        # A misspelt key comes first, as it also explains why a required one is missing.
        error = next((each for each in errors if each["type"] in _UNKNOWN_KEY), errors[0])
        reduce(operator.truediv, error["loc"], place).fail(_problem(error, hint))
    return _finish(validated, place)


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    """Built on first use, so that a command which decodes no config does not wait for it."""
    return TypeAdapter(hint, config=None if is_dataclass(hint) else STRICT)  # a dataclass brings its own


def _problem(error: ErrorDetails, hint: Any) -> str:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind in ("missing", *_UNKNOWN_KEY):
        *outer_names, name = map(str, error["loc"])
        for outer in outer_names:
            hint = settings_of(hint)[outer].hint
        if kind == "missing":
            return f"this setting is required. {settings_of(hint)[name].doc}"
        return f"there is no such setting; {suggest(name, settings_of(hint))}"
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])  # such as: 'min' or 'max'
        return f"it is {describe(value)}; {suggest(value, choices)}"
    if kind in _PROBLEMS:
        return _PROBLEMS[kind].format(value=describe(value), **context)
    return f"it is {describe(value)}. {error['msg']}"


def _finish(value: Any, place: Place) -> Any:
    """The part of decoding that needs places: read what pydantic left unread, and check each section."""
    if isinstance(value, Unread):
        return value.reader.read(value.written, place)
    if isinstance(value, Section):
        section = type(value)(**_finish(vars(value), place))
        section.check(place)
        return section
    if isinstance(value, dict):
        return {name: _finish(item, place / name) for name, item in value.items()}
    if isinstance(value, list):
        return [_finish(item, place / index) for index, item in enumerate(value)]
    return value


def read_path(value: Any, place: Place) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        place.fail(f"expected a path or a URL, not {describe(value)}")
    path = place.resolve(value)
    if is_url(path) and secrets_in(path):
        place.fail("the URL holds a secret, which would be stored with the run; give it in the environment instead")
    return path


PathOrUrl = Annotated[str, Reader(read_path, "path")]
