"""The manual's pages, and the fenced blocks in them."""

import re
from typing import NamedTuple

from kit import ROOT

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FIRST_PAGE = ROOT / "docs/getting-started.md"
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
TEACHING = [FIRST_PAGE, *GUIDES, *(ROOT / f"docs/{name}.md" for name in ("install", "promises", "troubleshooting"))]


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# run.yaml`, under which the reader is to save it."""
        match = re.match(r"# ([\w-]+\.(?:py|yaml))\n", self.text)
        return match and match[1]


def blocks(text):
    return [Block(*match.groups()) for match in FENCED.finditer(text)]
