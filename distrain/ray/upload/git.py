"""Which files git tracks. Without git, outside a repository, or where git fails, that is none."""

import os
import subprocess
from collections.abc import Iterable


def tracked_files(folders: Iterable[str]) -> set[str]:
    """The real paths of those in and below `folders`. Of a link git has only the link, so its target is not one."""
    found: set[str] = set()
    for folder in map(os.path.realpath, folders):
        names = (_git(folder, "ls-files", "-z") or b"").split(b"\0")
        found.update(os.path.join(folder, os.fsdecode(name)) for name in names if name)
    return found


def is_ignored(path: str) -> bool:
    folder, name = os.path.split(path)
    return _git(folder, "check-ignore", "-q", f"./{name}") is not None


def _git(folder: str, *words: str) -> bytes | None:
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
