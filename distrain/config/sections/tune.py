"""The `tune` section."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from distrain.config.decoding import read_value
from distrain.config.schema import Integer, Place, Readable, Reader, Section, describe, is_within, setting
from distrain.config.units import Duration
from distrain.errors import InputError, suggest
from distrain.redaction import redact

LISTS = ("grid", "choice")
RANGES = ("uniform", "loguniform", "integers")
SEARCHES = Literal["random", "optuna"]
SCHEDULERS = Literal["auto", "asha", "median", "pbt", "none"]
USUAL_REDUCTION = 4.0


@dataclass(frozen=True)
class Axis(Readable):
    """The values that one key may take: listed, a range [low, high], or as `tune`, a domain of Ray Tune's own."""

    kind: str
    values: list[Any]

    @classmethod
    def read(cls, value: Any, place: Place) -> "Axis":
        if _is_tune_domain(value):
            if hasattr(value, "categories"):
                return cls.read({"choice": list(value.categories)}, place)
            return cls("tune", [value])
        if not isinstance(value, Mapping) or len(value) != 1:
            example = "{grid: [1, 2]}" if isinstance(value, list) else "{loguniform: [1e-4, 1e-1]}"
            place.fail(f"expected one of {', '.join(LISTS + RANGES)}, such as {example}; not {describe(value)}")
        [(kind, values)] = value.items()
        if kind == "tune":  # as stored with a sweep
            return cls(kind, list(values))
        if kind == "grid_search":  # what Tune's function of that name returns
            return cls("grid", _read_listed(values, place / kind))
        if kind not in LISTS + RANGES:
            (place / kind).fail(f"there is no such kind of range; {suggest(kind, LISTS + RANGES)}")
        if kind in LISTS:
            return cls(kind, _read_listed(values, place / kind))
        return cls(kind, _read_ends(kind, values, place / kind))

    def __repr__(self) -> str:
        return redact(f"Axis(kind={self.kind!r}, values={self.values!r})")

    def as_plain(self) -> dict[str, Any]:
        return {self.kind: self.values}


def _is_tune_domain(value: Any) -> bool:
    return type(value).__module__.startswith("ray.tune")


def _read_listed(values: Any, place: Place) -> list[Any]:
    if not isinstance(values, list | tuple | range) or not values:
        place.fail("expected a list of one or more values")
    _check_finite(values, place)
    return list(values)


def _read_ends(kind: str, values: Any, place: Place) -> list[float]:
    if not isinstance(values, list | tuple | range) or len(values) != 2:
        place.fail("expected [low, high]")
    low, high = (read_value(Integer if kind == "integers" else float, end, place) for end in values)
    if kind == "loguniform" and not 0 < low < high:
        place.fail(f"it is [{low:g}, {high:g}]; it must have 0 < low < high")
    if low >= high:
        place.fail(f"it is [{low:g}, {high:g}]; it must have low < high")
    return [low, high]


def _check_finite(value: Any, place: Place) -> None:
    """A trial's values are stored as JSON."""
    if isinstance(value, float) and not math.isfinite(value):
        place.fail(f"a sweep cannot record {value}; give a finite number, or null if the setting takes that")
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_finite(item, place)


def _read_space(value: Any, place: Place) -> dict[str, Axis]:
    """The axes by dotted key. A key that is null is not searched.

    Nested mappings are taken as dotted keys, so that an override such as tune.space.seed.grid=[1,2] works.
    """
    return {key: axis for key, axis in dict(_axes(value, place)).items() if axis}


def _axes(value: Any, place: Place) -> Iterator[tuple[str, Axis | None]]:
    for key, item in read_value(dict, value, place).items():
        is_nested = isinstance(item, Mapping) and item and all(_holds_axes(*entry) for entry in item.items())
        if is_nested:
            yield from ((f"{key}.{rest}", axis) for rest, axis in _axes(item, place / key))
        else:
            yield str(key), None if item is None else Axis.read(item, place / key)


def _holds_axes(name: Any, value: Any) -> bool:
    if value is None:
        return name not in LISTS + RANGES
    return isinstance(value, Mapping) or _is_tune_domain(value)


def _read_name_or_object(names: Any, value: Any, place: Place) -> Any:
    """One of the Literal `names`, or a searcher or scheduler of Tune's, or the text that one was stored as."""
    is_object = hasattr(value, "on_trial_complete") or (isinstance(value, str) and ":" in value)
    return value if is_object else read_value(names, value, place)


_read_search = partial(_read_name_or_object, SEARCHES)
_read_scheduler = partial(_read_name_or_object, SCHEDULERS)


@dataclass(frozen=True, kw_only=True)
class Tune(Section):
    space: Annotated[dict[str, Axis], Reader(_read_space, "search space")] = setting(
        dict,
        doc="The settings to search, by dotted key, such as `{optimizer.lr: {loguniform: [1e-4, 1e-1]}}`. `grid` and "
        "`choice` take a list of values. `uniform`, `loguniform` and `integers` take `[low, high]`.",
    )
    search: Annotated[Any, Reader(_read_search, "`random` or `optuna`")] = setting(
        "random",
        doc="How each trial's values are chosen. `random` draws them from the seed, and goes through any grid in "
        "order. `optuna` learns from earlier trials. In Python, it may also be a Ray Tune `Searcher`.",
    )
    scheduler: Annotated[Any, Reader(_read_scheduler, "`auto`, `asha`, `median`, `pbt` or `none`")] = setting(
        "auto",
        may_change=True,
        doc="How poor trials are stopped early or, with `pbt`, replaced. `auto` stops only those that are far behind, "
        "and none in a grid search. In Python, it may also be a Ray Tune `TrialScheduler`. A resumed sweep cannot "
        "change to or from `pbt`.",
    )
    trials: Integer | None = setting(
        None,
        at_least=1,
        may_change=True,
        doc="The number of trials. The default is the size of the grid. If any key is drawn at random, the default is "
        "at least 10, or as many as fit in `budget`.",
    )
    budget: Duration | None = setting(
        None, may_change=True, doc="The time limit for the whole sweep, summed over restarts."
    )
    concurrent: Integer | None = setting(
        None,
        at_least=1,
        may_change=True,
        doc="The most trials that run at once. The default is as many as the cluster has room for.",
    )
    fresh_workers: bool = setting(
        False,
        may_change=True,
        doc="Start new worker processes for each trial, instead of reusing them. This is slower.",
    )
    grace: float | None = setting(
        None,
        may_change=True,
        doc="The share of a trial that runs before the scheduler may stop it. The default is 1/4 for `auto` and 1/16 "
        "for the others, or the trial's warm-up if that is longer.",
    )
    reduction: float = setting(
        USUAL_REDUCTION,
        may_change=True,
        doc="For `asha`: at each comparison, only the best one in this many trials goes on.",
    )
    interval: float = setting(
        0.125, doc="For `pbt`: the share of a trial that runs between two rounds of replacing the worst trials."
    )

    @property
    def is_pbt(self) -> bool:
        """By name, or as an object of Tune's, whose class cannot be imported here."""
        classes = [each.__name__ for each in type(self.scheduler).__mro__]
        return self.scheduler == "pbt" or "PopulationBasedTraining" in classes

    def searched(self, key: str) -> str | None:
        """The searched key that gives each trial its value for `key`, if there is one."""
        return next((each for each in self.space if is_within(key, [each])), None)

    def refuse_ignored(self, overridden: Iterable[str]) -> None:
        """Overrides that would have no effect on a sweep."""
        read_by = {
            "tune.grace": ("auto", "asha", "median"),
            "tune.reduction": ("auto", "asha"),
            "tune.interval": ("pbt",),
        }
        for key in overridden:
            if searched := self.searched(key):
                raise InputError(
                    f"{key}: the sweep searches {searched}, so every trial has its own value. To give all this one, "
                    f"add tune.space.{searched}=null; to search other values, set tune.space.{searched}"
                )
            if key in read_by and self.scheduler not in read_by[key]:
                raise InputError(f"{key}: it has no effect unless tune.scheduler is {' or '.join(read_by[key])}")

    @property
    def chosen_scheduler(self) -> Any:
        """`scheduler`, unless that is `auto` and the other settings call for another."""
        if self.scheduler != "auto":
            return self.scheduler
        if self.reduction != USUAL_REDUCTION:
            return "asha"
        has_grid = any(axis.kind == "grid" for axis in self.space.values())
        return "none" if has_grid and self.grace is None else "auto"

    def check(self, place: Place) -> None:
        has_own_searcher = not isinstance(self.search, str) or ":" in self.search
        if not self.space and not has_own_searcher:
            (place / "space").fail("say what to search, such as {optimizer.lr: {loguniform: [1e-4, 1e-1]}}")
        for name, share in (("grace", self.grace), ("interval", self.interval)):
            if share is not None and not 0 < share <= 1:
                (place / name).fail(f"it is {share:g}; a share is more than 0 and at most 1")
        if self.reduction <= 1:
            (place / "reduction").fail(f"it is {self.reduction:g}; it must be more than 1")
        for key in self.space:
            if is_within(key, ["dir", "tune"]) or key in ("validate", "validate.metric", "validate.mode"):
                (place / "space" / key).fail("this must be the same for all trials")
        if self.is_pbt and self.search != "random":
            (place / "search").fail("pbt is a search of its own, and starts from random values; leave this out")
