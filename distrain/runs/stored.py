"""The config that is stored with a run or a sweep, whose folders may have moved since."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.config import text
from distrain.config.changes import moved
from distrain.config.loading import Overrides, decode
from distrain.config.schema import Place
from distrain.config.settings import Config
from distrain.errors import InputError
from distrain.runs import layout
from distrain.storage import Location, is_url


def stored_values(folder: Location, facts: dict[str, Any]) -> tuple[Any, str]:
    """A folder's config.yaml, and the folder that its paths start from. If both were moved together, they follow."""
    try:
        values = text.parse(text.decode((folder / layout.CONFIG).read()), str(folder / layout.CONFIG))
    except FileNotFoundError:
        raise InputError(f"{folder / layout.CONFIG} is missing; give `distrain train` the config again") from None
    base = facts["base"]
    if folder.local and not is_url(facts["dir"]) and isinstance(values, dict):
        beside = os.path.normpath(os.path.join(folder.path, os.path.relpath(base, facts["dir"])))
        inputs = values | {"dir": None}
        # The old folder's name may be in use for something else, as /workspace is in many containers.
        if beside != base and (
            not os.path.exists(base) or _files_found(moved(inputs, base, beside)) > _files_found(inputs)
        ):
            base = beside
    return moved(values, facts["base"], base), base


def _files_found(value: Any) -> int:
    """How many of a stored config's paths, those of `file.py:Name` included, lead to something."""
    if isinstance(value, dict | list):
        return sum(map(_files_found, value.values() if isinstance(value, dict) else value))
    is_path = isinstance(value, str) and os.path.isabs(value)
    return is_path and any(map(os.path.exists, (value, value.rpartition(":")[0])))


def stored_config(folder: Location, facts: dict[str, Any], overrides: Overrides = ()) -> tuple[Config, str]:
    values, base = stored_values(folder, facts)
    config = decode(values, Place(file=str(folder / layout.CONFIG), base=Path(base)), overrides)
    return replace(config, dir=str(folder)), base
