"""Writes the settings' tables: python -m distrain.config.reference_page docs/reference/config.md"""

import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from distrain.config import text
from distrain.config.changes import may_change
from distrain.config.loading import storable
from distrain.config.schema import Reader, Setting, is_section, settings_of
from distrain.config.sections.run import Config

HEADING = "## All settings\n"
_KINDS = {int: "integer", float: "number", bool: "boolean", str: "text", list: "list", dict: "mapping", Any: "value"}


def _kind(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        reader = arguments[-1]
        return reader.kind if isinstance(reader, Reader) else _kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (list, dict):
        item = _kind(arguments[-1])
        return f"{_KINDS[origin]} of {item}s" if item.isalpha() else f"{_KINDS[origin]} of {item}"
    return _KINDS.get(hint) or hint.KIND


def _default(setting: Setting) -> str:
    if setting.is_required:
        return "required"
    if setting.default is None:
        return ""
    in_a_list = text.dump([storable(setting.default)])  # alone, YAML would end it with a line of dots
    return f"`{in_a_list.strip()[1:-1]}`"


def _tables(section: Any, prefix: str = "") -> Iterator[str]:
    """The section's own table, and then each inner section's heading and tables."""
    lines = ["| Key | Type | Default | May change | Meaning |", "|---|---|---|---|---|"]
    inner = []
    for name, setting in settings_of(section).items():
        key = prefix + name
        if is_section(setting.hint):
            inner += [f"### `{key}`\n\n{setting.doc}\n", *_tables(setting.hint, f"{key}.")]
        else:
            cells = (f"`{name}`", _kind(setting.hint), _default(setting), "yes" if may_change(key) else "", setting.doc)
            lines.append(f"| {' | '.join(cells)} |")
    yield "\n".join(lines) + "\n"
    yield from inner


def tables() -> str:
    return "\n".join([HEADING, *_tables(Config)])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(HEADING)[0] + tables())
