"""The names of a checkpoint's files, as its manifest has them. They are a stored format.

A name with a folder in it is that of frozen weights. That folder lies beside the checkpoint's, and many share it.
"""

import re
import uuid

from distrain.storage import Location

WEIGHTS, TRAINING, WAY_BACK = "weights", "training", "way-back"  # a checkpoint's parts

FROZEN_FOLDER = re.compile(r"frozen-[0-9a-f]{12}")
_FILE = re.compile(
    rf"(?:(?P<folder>{FROZEN_FOLDER.pattern})/)?(?P<part>{WEIGHTS}|{TRAINING}|{WAY_BACK})"
    r"\.(?:pt|outline\.json|worker-(?P<worker>\d+)(?:\.\d+)?\.safetensors)"
)


def outline(part: str) -> str:
    return f"{part}.outline.json"


def pieces(part: str, worker: int, number: int) -> str:
    return f"{part}.worker-{worker}{f'.{number}' if number else ''}.safetensors"


def new_frozen_folder() -> str:
    """No other run's has the name, so that one run can take over another's checkpoint."""
    return f"frozen-{uuid.uuid4().hex[:12]}"


def _field(name: str, field: str) -> str | None:
    return match[field] if (match := _FILE.fullmatch(name)) else None


def part_of(name: str) -> str | None:
    """None if no checkpoint has such a file."""
    return _field(name, "part")


def frozen_folder_of(name: str) -> str | None:
    return _field(name, "folder")


def writer_of(name: str) -> int | None:
    """The worker whose pieces it has, if it has any."""
    return int(worker) if (worker := _field(name, "worker")) else None


def locate(checkpoint: Location, name: str) -> Location:
    return (checkpoint.parent if frozen_folder_of(name) else checkpoint) / name
