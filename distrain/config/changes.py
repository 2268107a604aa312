"""How two configs differ."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from distrain.config.schema import settings_of
from distrain.config.sections.run import Config
from distrain.redaction import MASK, WITHHELD, redacted


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    @property
    def is_secret(self) -> bool:
        """Whether nothing but a secret has changed."""
        return bool(self.old == self.new == MASK)

    def __str__(self) -> str:
        if self.is_secret:
            return f"{self.key}: the secret has changed"
        old, new = ("unset" if value is None else value for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def may_change(key: str) -> bool:
    """Whether the setting, or a section around it, is declared free to change on resume."""
    settings = settings_of(Config)
    for name in key.split("."):
        if name not in settings:
            return False
        if settings[name].may_change:
            return True
        settings = settings_of(settings[name].hint)
    return False


def differences(old: Any, new: Any, key: str = "") -> Iterator[Change]:
    """The changes between two stored configs, or between their values at `key`."""
    is_compared_whole = key.startswith("tune.space.")
    if key == "accumulate":
        old, new = ({0: 1} | (each if isinstance(each, dict) else {0: each}) for each in (old, new))
        if old != new:
            yield Change(key, old, new)
    elif isinstance(old, dict) and isinstance(new, dict) and not is_compared_whole:
        yield from _differences_of_mappings(old, new, key)
    elif _are_lists_of_mappings(old, new):
        for index, (one, other) in enumerate(zip(old, new, strict=True)):
            yield from differences(one, other, f"{key}.{index}")
    elif old != new and repr(old) != repr(new):  # NaN equals itself here
        yield Change(key, old, new)


def _differences_of_mappings(old: dict[Any, Any], new: dict[Any, Any], key: str) -> Iterator[Change]:
    order_matters = key in ("optimizers", "data.valid") and "use" not in old
    if order_matters and list(old) != list(new):
        yield Change(key, list(old), list(new))
        return
    for name in old | new:
        inner = f"{key}.{name}" if key else str(name)
        # An argument that is left out takes its default, which need not be None.
        is_null_against_unset = (name in old) != (name in new) and old.get(name) is None and new.get(name) is None
        if is_null_against_unset:
            yield Change(inner, "null" if name in old else None, "null" if name in new else None)
        yield from differences(old.get(name), new.get(name), inner)


def _are_lists_of_mappings(old: Any, new: Any) -> bool:
    are_alike = isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
    return are_alike and all(isinstance(item, dict) for item in (*old, *new))


def redacted_differences(old: Any, new: Any) -> list[Change]:
    """The changes with every secret masked. Where one was replaced, added or removed, both sides are the mask."""
    shown = {change.key: change for change in differences(redacted(old), redacted(new))}
    found = []
    for change in differences(old, new):
        masked = shown.get(change.key)
        is_of_secret = not masked or (MASK in (masked.old, masked.new) and MASK not in (change.old, change.new))
        if masked and not is_of_secret:
            found.append(masked)
        elif WITHHELD not in str(change.old):  # or it is not known to have changed
            found.append(Change(change.key, MASK, MASK))
    return found
