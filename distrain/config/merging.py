"""How one config file's values go on top of those that it extends."""

import os
from typing import Any

from distrain.config.direction import lower_is_better
from distrain.config.paths import Key, dotted
from distrain.config.schedules import SHAPES
from distrain.config.schema import is_number, is_within

# Mappings of names to entries. Null, which no entry can be, takes one out.
_NAMED = ("data.train.mix", "data.valid", "data.dtypes", "data.fill", "optimizers", "params", "derived", "accumulate")
_USES = ("task", "optimizer", "lr_scheduler", "data.map", "data.collate", "data.transform")
_KINDS_OF_ROWS = {"use", "from", "mix"}


class Merged:
    """The `values` of the files so far. `origins` has the file that gave each dotted key, and all below it."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.origins: dict[str, str] = {}

    def add(self, values: dict[Any, Any], file: str) -> None:
        self.values = self._merge(_without_stale_mode(self.values, values), values, (), file)

    def _merge(self, old: dict[Any, Any], new: dict[Any, Any], key: Key, file: str) -> dict[Any, Any]:
        """A new mapping, since YAML's aliases may share the old one."""
        merged = dict(old)
        if _is_curve(key, old) and new.keys() & set(SHAPES):
            merged = {name: value for name, value in old.items() if name not in SHAPES}
        for name, value in new.items():
            inner, earlier = (*key, name), merged.get(name)
            if isinstance(value, dict):
                earlier = _spelled_out(inner, earlier, value)
            if isinstance(earlier, dict) and isinstance(value, dict) and self._are_alike(earlier, value, inner, file):
                merged[name] = self._merge(earlier, value, inner, file)
            elif value is None and name in merged and dotted(key) in _NAMED and "use" not in merged:
                del merged[name]
            else:
                merged[name] = value
                self.origins = {each: at for each, at in self.origins.items() if not is_within(each, [dotted(inner)])}
                self.origins[dotted(inner)] = file
        return merged

    def _are_alike(self, old: dict[Any, Any], new: dict[Any, Any], key: Key, file: str) -> bool:
        """Whether the new mapping amends the old one. One that describes another thing replaces it."""
        if "use" in old and "use" in new:
            return bool(_target(old["use"], self._origin((*key, "use"))) == _target(new["use"], file))
        if _names_rows(key):
            old_kind, new_kind = old.keys() & _KINDS_OF_ROWS, new.keys() & _KINDS_OF_ROWS
            return not new_kind or new_kind <= old_kind
        if key[:2] == ("tune", "space") and len(key) > 2:  # an axis has one kind of range
            return old.keys() == new.keys() or not any(isinstance(each, list) for each in new.values())
        return True

    def _origin(self, key: Key) -> str:
        return self.origins.get(dotted(key)) or self._origin(key[:-1])


def _target(use: Any, file: str) -> Any:
    """The same text may name two files, and two texts one."""
    if isinstance(use, str) and ".py:" in use:
        return os.path.normpath(os.path.join(os.path.dirname(file), os.path.expanduser(use)))
    return use


def _names_rows(key: Key) -> bool:
    return key == ("data", "train") or (key[:2] == ("data", "valid") and len(key) <= 3)


def _is_curve(key: Key, value: dict[Any, Any]) -> bool:
    depth = {"optimizer": 2, "params": 2, "optimizers": 3}.get(key[0]) if key else None
    return depth == len(key) and any(shape in value for shape in SHAPES)


def _spelled_out(key: Key, short: Any, amendment: dict[Any, Any]) -> Any:
    """A short form as the mapping that it stands for, if the amendment would be incomplete without it."""
    is_use = dotted(key) in _USES or (key[0] == "optimizers" and len(key) == 2)
    if isinstance(short, str) and is_use and "use" not in amendment:
        return {"use": short}
    if is_number(short) and _is_curve(key, {"constant": short}) and amendment.keys() <= {"warmup", "cooldown", "eval"}:
        return {"constant": short}
    return short


def _without_stale_mode(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """A `validate.mode` was written for its own metric. As under an override, another keeps only a fitting `max`."""
    before, now = old.get("validate"), new.get("validate")
    if not (isinstance(before, dict) and isinstance(now, dict) and isinstance(metric := now.get("metric"), str)):
        return old
    is_derived = any(isinstance(each.get("derived"), dict) and metric in each["derived"] for each in (old, new))
    still_fits = before.get("mode") == "max" and not is_derived and not lower_is_better(metric, {})
    if still_fits or metric == before.get("metric", "loss"):
        return old
    return old | {"validate": {name: value for name, value in before.items() if name != "mode"}}
