"""Writes the settings' tables from their declarations: python -m distrain.config.reference_page docs/config.md"""

import sys
import typing
from collections.abc import Iterator
from dataclasses import MISSING
from pathlib import Path
from typing import Any, Literal

from distrain.config import text
from distrain.config.changes import may_change
from distrain.config.loading import storable
from distrain.config.schema import is_required, is_section, settings_of, split_optional
from distrain.config.sections.run import Config

HEADING = "## All settings\n"
_KINDS = {int: "integer", float: "number", bool: "boolean", str: "text", list: "list", dict: "mapping"}


def _kind(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(hint))
    return str(getattr(hint, "KIND", None) or _KINDS[typing.get_origin(hint) or hint])


def _sections(section: Any, key: str, doc: str) -> Iterator[str]:
    lines = [f"### `{key}`\n\n{doc}\n"] if key else []
    lines += ["| Key | Type | Default | May change | Meaning |", "|---|---|---|---|---|"]
    inner = []
    for name, (item, hint, declared) in settings_of(section).items():
        hint, full = split_optional(hint)[0], f"{key}.{name}".lstrip(".")
        if is_section(hint):
            inner.append((hint, full, declared.doc))
            continue
        unset = item.default in (MISSING, None)
        default = "required" if is_required(item) else "" if unset else f"`{text.dump([storable(item.default)])[1:-2]}`"
        cells = (f"`{name}`", declared.kind or _kind(hint), default, "yes" * may_change(full), declared.doc)
        lines.append(f"| {' | '.join(cells)} |")
    yield "\n".join(lines) + "\n"
    for each in inner:
        yield from _sections(*each)


def tables() -> str:
    return "\n".join([HEADING, *_sections(Config, "", "")])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(HEADING)[0] + tables())
