"""The config reference's tables, from the settings' declarations."""

import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from distrain.config import text
from distrain.config.changes import may_change
from distrain.config.loading import storable
from distrain.config.schema import Reader, Setting, is_section, settings_of
from distrain.config.sections.run import Config
from docs.generate.markdown import table

_KINDS = {int: "integer", float: "number", bool: "boolean", str: "text"}


def tables() -> str:
    return "\n\n".join(_tables(Config))


def _tables(section: Any, prefix: str = "") -> Iterator[str]:
    """The section's own table, and then each inner section's heading and tables."""
    rows, inner = [], []
    for name, setting in settings_of(section).items():
        key = prefix + name
        if is_section(setting.hint):
            inner += [f"### `{key}`", setting.doc, *_tables(setting.hint, f"{key}.")]
        else:
            rows.append((f"`{name}`", _kind(setting.hint), _default(setting), "yes" * may_change(key), setting.doc))
    yield table(("Key", "Type", "Default", "May change", "Meaning"), rows)
    yield from inner


def _kind(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        reader = arguments[-1]
        return reader.kind if isinstance(reader, Reader) else _kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is list:
        return f"list of {_kind(arguments[0])}"
    if origin is dict:
        return f"name: {_kind(arguments[1])}"
    return _KINDS.get(hint) or hint.KIND


def _default(setting: Setting) -> str:
    if setting.is_required:
        return "required"
    if setting.default is None:
        return ""
    in_a_list = text.dump([storable(setting.default)])  # alone, YAML would end it with a line of dots
    return f"`{in_a_list.strip()[1:-1]}`"
