"""File names for things that users have named."""

import re

MAX_LENGTH = 50  # characters of up to four bytes each, and a file's name holds 255


class FileNames:
    """Hands out file names that stay inside their folder, and differ from each other even where case is ignored."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def of(self, name: str) -> str:
        stem = re.sub(r"[^\w.\-]|^[.\-]|^$", "_", name)[:MAX_LENGTH]
        chosen, number = stem, 1
        while chosen.casefold() in self._taken:
            number += 1
            chosen = f"{stem}-{number}"
        self._taken.add(chosen.casefold())
        return chosen
