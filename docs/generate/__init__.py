"""Generates the reference pages and the config's JSON Schema from the code: python -m docs.generate

A page is written by hand, except between a line `<!-- generated: KIND ARGUMENT... -->` and the next `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

from docs.generate import api, commands, json_schema, run_folder, settings

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = ROOT / "distrain/config.schema.json"
PAGES = [ROOT / f"docs/reference/{name}.md" for name in ("api", "commands", "config", "run-folder")]

_BLOCK = re.compile(r"^(<!-- generated: ([^\n]+) -->\n).*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_KINDS: dict[str, Callable[..., str]] = {
    "api": api.entries,
    "aliases": api.aliases,
    "commands": commands.entries,
    "folder": run_folder.entries,
    "settings": settings.tables,
}


def _filled(block: re.Match[str]) -> str:
    kind, *arguments = block[2].split()
    return f"{block[1]}\n{_KINDS[kind](*arguments)}\n\n<!-- end -->"


def contents() -> dict[Path, str]:
    """What each generated file should hold."""
    pages = {page: _BLOCK.sub(_filled, page.read_text(encoding="utf-8")) for page in PAGES}
    return pages | {SCHEMA: json.dumps(json_schema.schema(), indent=1) + "\n"}
