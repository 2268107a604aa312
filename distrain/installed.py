"""Where distrain and the other libraries are, as against the user's own code."""

import functools
import os
import site
import sysconfig
import traceback
from types import ModuleType

PACKAGE = os.path.dirname(os.path.abspath(__file__))


@functools.cache
def _folders() -> tuple[str, ...]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    return tuple(folder + os.sep for folder in (*installed, site.getusersitepackages(), PACKAGE))


def is_users(module: ModuleType) -> bool:
    """Whether it came from a Python file that was not installed."""
    file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module's __getattr__ might import more
    if not isinstance(file, str) or not os.path.isabs(file) or not file.endswith(".py"):
        return False
    return is_users_file(file)


def is_users_file(file: str) -> bool:
    """For a frame's file too, which may be a notebook's cell or a frozen module."""
    return not file.startswith((*_folders(), "<frozen ")) and "-packages" not in file


def users_line(error: BaseException, outermost: bool = False) -> str:
    """For the end of a message: the innermost line of the user's code in a traceback, or "" if there is none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    if not frames:
        return ""
    frame = frames[0] if outermost else frames[-1]
    return f" ({frame.filename}, line {frame.lineno})"
