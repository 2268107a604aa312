"""A config changed to suit another place: its project has moved, or it is wanted for a throwaway run."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.config.mentions import texts
from distrain.config.sections.log import Log
from distrain.config.sections.run import Config


def is_path(value: Any) -> bool:
    """A stored config's paths are absolute, those of `file.py:Name` included."""
    return isinstance(value, str) and os.path.isabs(value)


def carried(path: str, old: str, new: str) -> str:
    """Where `path` is if it has moved along with the folder `old`, which is now `new`."""
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old))) + os.sep * path.endswith(os.sep)


def relocated(values: dict[str, Any], base: str, old_dir: str, new_dir: str) -> tuple[Any, str]:
    """A stored config and its base, once its run has moved. Nothing says what moved with it, so the disk is asked."""
    beside, common = carried(base, old_dir, new_dir), os.path.commonpath([base, old_dir])
    project = base if common == os.sep else common

    def gain(path: str) -> int:
        return _missing(path) - _missing(carried(path, base, beside))

    def find(path: str) -> str:
        gained = gain(path)
        has_moved = gained > 0 or (gained == 0 and Path(path).is_relative_to(base))
        return carried(path, base, beside) if has_moved else path

    inputs = [text for _, text, _ in texts(values | {"dir": None}) if Path(text).is_relative_to(project)]
    # The old folder's name may be in use for something else, as /workspace is in many containers.
    if beside == base or (os.path.exists(base) and sum(map(gain, inputs)) <= 0):
        return values, base
    return _map_paths(values, find), beside


def _missing(path: str) -> int:
    """How many of its last parts lead nowhere. A glob, or a file that is yet to be written, is known by its folder."""
    file = Path(path.rpartition(":")[0] if ".py:" in path else path)
    return sum(not os.path.exists(each) for each in (file, *file.parents))


def _map_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _map_paths(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_paths(item, change) for item in value]
    return change(value) if is_path(value) else value


def on_the_side(config: Config, folder: str) -> Config:
    """For a throwaway run in `folder`, which must write nowhere else."""
    spike = replace(config.spike, exclude_batches_path=None)
    return replace(config, dir=folder, tune=None, log=Log(every=1), profile=None, spike=spike)
