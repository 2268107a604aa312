"""Whether a config still describes the run or sweep that a folder holds."""

import os
import re
from collections.abc import Iterable, Sequence

from distrain.config.changes import Change, may_change, redacted_differences
from distrain.config.loading import storable
from distrain.config.objects.given import DESCRIPTION
from distrain.config.paths import relative_paths, resolve, texts, with_paths
from distrain.config.sections.data import From
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.storage import Location

_FUNCTIONS_DESCRIPTION = re.compile(rf"(data\.(?:collate|transform))\.{DESCRIPTION}")


def changes(old: Config, old_root: str, new: Config, new_root: str) -> list[Change]:
    """How two configs differ, with secrets masked. A path that leads the same way from each root has not changed."""
    before, now = storable(old), storable(new)
    present = {key: text for key, text, _ in texts(now)}
    paths = relative_paths(before, old_root)
    moved = {key: path for key, path in paths.items() if resolve(path, new_root) == present.get(key)}
    found = redacted_differences(with_paths(before, moved, new_root), now)

    def is_same_module(change: Change) -> bool:
        """One that lies beside an extended file is written with its folder."""
        is_use = change.key.endswith(".use") and isinstance(change.old, str) and isinstance(change.new, str)
        return is_use and os.path.join(old_root, change.old) == os.path.join(new_root, change.new)

    return [change for change in found if change.key != "dir" and not is_same_module(change)]


def forbidden(found: Iterable[Change], free: Sequence[str] = ()) -> list[Change]:
    """Those that are neither of a secret, nor declared free to change, nor within or around a key in `free`."""
    found = list(found)
    first_descriptions = _first_descriptions(found)

    def overlap(one: str, other: str) -> bool:
        return all(a == b for a, b in zip(one.split("."), other.split("."), strict=False))

    def is_allowed(change: Change) -> bool:
        is_free = may_change(change.key) or any(overlap(key, change.key) for key in free)
        return is_free or change.is_secret or _is_incidental(change) or change in first_descriptions

    return [change for change in found if not is_allowed(change)]


def _first_descriptions(found: list[Change]) -> list[Change]:
    """0.1.0 stored only the name of a collate or transform that was an object, and called every partial the same."""
    allowed = []
    for change in found:
        if (match := _FUNCTIONS_DESCRIPTION.fullmatch(change.key)) and change.old is None:
            renamed = [each for each in found if each.key == f"{match[1]}.use" and each.old == "functools:partial"]
            allowed += [change, *renamed]
    return allowed


def _is_incidental(change: Change) -> bool:
    """An object's attribute that came or went with an edit of its class, or a callback's, which is often a clock."""
    is_attribute = f".{DESCRIPTION}." in change.key
    return is_attribute and (change.key.startswith("callbacks.") or None in (change.old, change.new))


def tables(config: Config) -> set[str]:
    """The settings that name a table, or say only how a source's files are read."""
    keys = set()
    for key, given in config.data.sources.items():
        if isinstance(given, str):
            keys.add(key)
        elif isinstance(given, From) and isinstance(given.origin, str):
            keys |= {f"{key}.{name}" for name in ("from", "csv", "dtypes", "fill")}
    return keys


def refusal(folder: Location, kind: str, problems: Iterable[object]) -> InputError:
    """The error for a config that would make a "run" or a "sweep" into another."""
    lines = "".join(f"\n  {problem}" for problem in problems)
    weights = f", and to start that from these weights add init_from={folder}" if kind == "run" else ""
    if "validate.mode: min -> max" in lines:
        lines += "\nIt has taken the lowest score for the best, which cannot be undone; validate.mode=min goes on so."
    command = "train" if kind == "run" else "tune"
    remedy = f"undo that or run `distrain resume {folder}`"
    if DESCRIPTION in lines:
        remedy = (
            "give the object as it was; an attribute that has no bearing on the run needs a name that begins with _"
        )
    if ": the data is not what " in lines:  # the stored config would read the same changed data
        remedy = "restore the data, and the code that loads it"
    return InputError(
        f"{folder} holds a {kind} that this config would make into another:{lines}\n"
        f"To go on with it, {remedy}. "
        f"For a new {kind}, run `distrain {command} CONFIG dir=NEW_FOLDER`{weights}"
    )
