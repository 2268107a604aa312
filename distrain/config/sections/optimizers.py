"""The `optimizer`, `optimizers` and `lr_scheduler` settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from distrain.config.decoding import read_value
from distrain.config.references import Use
from distrain.config.schedules import SHAPES, read_curve
from distrain.config.schema import ListOf, Place, Readable
from distrain.schedule.curves import Curve


def _with_curves(options: Mapping[str, Any], place: Place) -> dict[str, Any]:
    """An optimizer's options, with those that are written as curves read as such."""
    read = dict(options)
    for name, value in options.items():
        is_curve = isinstance(value, Mapping) and (name == "lr" or any(shape in value for shape in SHAPES))
        if is_curve:
            read[name] = read_curve(value, place / name)
    return read


@dataclass(frozen=True)
class Group(Readable):
    """Parameters whose names match a pattern, with the `options` that differ for them, or their own optimizer."""

    match: list[str]
    options: dict[str, Any]
    maker: Use | None = None

    @classmethod
    def read(cls, value: Any, place: Place) -> "Group":
        options = read_value(dict, value, place)
        if "match" not in options:
            place.fail('a group needs `match`: patterns for parameter names, such as ["*.bias", "*norm*"]')
        match = read_value(ListOf[str], options.pop("match"), place / "match")
        if "use" not in options:
            return cls(match, _with_curves(options, place))
        for name in options.keys() & {"groups", "module"}:
            (place / name).fail("a group cannot have this; list more groups beside it, each with `match` and `use`")
        maker = Use.read(options, place)
        return cls(match, {}, replace(maker, args=_with_curves(maker.args, place)))

    def as_plain(self) -> dict[str, Any]:
        return {"match": self.match, **(self.maker.as_plain() if self.maker else self.options)}


@dataclass(frozen=True)
class Optimizer(Readable):
    """An optimizer's settings. `module` names the task's submodules that it trains; none means the whole task."""

    KIND = "optimizer"

    maker: Use
    module: list[str] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)

    @classmethod
    def read(cls, value: Any, place: Place) -> "Optimizer":
        maker = Use.read(value, place)
        args = dict(maker.args)
        module = read_value(ListOf[str], args.pop("module", []), place / "module")
        groups = read_value(ListOf[Group], args.pop("groups", []), place / "groups")
        return cls(replace(maker, args=_with_curves(args, place)), module, groups)

    def as_plain(self) -> dict[str, Any]:
        extras = {"module": self.module, "groups": self.groups}
        return self.maker.as_plain() | {name: value for name, value in extras.items() if value}

    @property
    def makers(self) -> list[Use]:
        """Its own, and those of the groups that have one."""
        return [self.maker, *(group.maker for group in self.groups if group.maker)]

    @property
    def curves(self) -> list[tuple[str, Curve]]:
        """Each with the name of its option."""
        options = [*(maker.args for maker in self.makers), *(group.options for group in self.groups)]
        return [(name, value) for each in options for name, value in each.items() if isinstance(value, Curve)]

    @property
    def lr_is_curve(self) -> bool:
        return any(name == "lr" for name, _ in self.curves)


@dataclass(frozen=True)
class Scheduler(Readable):
    """A torch scheduler's settings. `every` says when it advances."""

    KIND = "scheduler"

    maker: Use
    every: str = "update"

    @classmethod
    def read(cls, value: Any, place: Place) -> "Scheduler":
        maker = Use.read(value, place)
        args = dict(maker.args)
        plateau = maker.name == "ReduceLROnPlateau"  # reading imports no code, so a subclass is known only once built
        given = args.pop("every", "validation" if plateau else "update")
        every = read_value(Literal["update", "epoch", "validation"], given, place / "every")
        scheduler = cls(replace(maker, args=args), every)
        if plateau:
            scheduler.require_score()
        return scheduler

    def require_score(self) -> None:
        if self.every != "validation":
            (self.maker.place / "every").fail(f"{self.maker.name} needs a score, so it must be `validation`")

    def as_plain(self) -> dict[str, Any]:
        return self.maker.as_plain() | {"every": self.every}
