"""A torch optimizer as the config describes it, with its groups, curves and scheduler."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from distrain.config.optimizers import Optimizer, Scheduler
from distrain.config.references import Use
from distrain.config.schema import Place
from distrain.curves import Curve
from distrain.errors import InputError, suggest
from distrain.runs.weights import plain_name


def matching(names: Iterable[str], patterns: list[str], place: Place) -> set[str]:
    """A pattern matches a parameter's name, or the name of a module that holds it."""
    names, found = list(names), set()
    for pattern in patterns:
        matched = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matched:
            place.fail(f"{pattern} matches no parameter; {suggest(pattern, names)}")
        found |= matched
    return found


def trained_parameters(task: nn.Module, settings: Optimizer) -> dict[str, nn.Parameter]:
    place = settings.maker.place
    named = {plain_name(name): each for name, each in task.named_parameters()}
    chosen = matching(named, settings.module, place / "module") if settings.module else named
    parameters = {name: each for name, each in named.items() if name in chosen and each.requires_grad}
    if not parameters:
        place.fail("there is no parameter to train; check `freeze`, and that layers are attributes of the task")
    if any(isinstance(each, nn.UninitializedParameter) for each in parameters.values()):
        raise InputError("the task has lazy modules; give their sizes, or run them once in its __init__")
    return parameters


class Stepper:
    """`length` is the number of steps that the curves span."""

    def __init__(
        self, settings: Optimizer, scheduler: Scheduler | None, parameters: dict[str, nn.Parameter], length: int
    ) -> None:
        self._length, self.every = length, scheduler.every if scheduler else None
        place, left = settings.maker.place, dict(parameters)
        groups: list[tuple[list[nn.Parameter], Mapping[str, Any]]] = []
        for index, group in enumerate(settings.groups):
            matched = matching(parameters, group.match, place / "groups" / index / "match")
            groups.append(([left.pop(name) for name in list(left) if name in matched], group.options))
        groups = [group for group in [(list(left.values()), {}), *groups] if group[0]]
        maker = replace(settings.maker, args=_starting(settings.maker.args))
        if _can_fuse(maker, parameters.values()):
            maker.args["fused"] = True
        try:
            self.optimizer: torch.optim.Optimizer = maker.build([{"params": own, **_starting(o)} for own, o in groups])
        except (ValueError, TypeError) as error:
            place.fail(f"{maker.name} refuses its arguments: {error}")
        for index, group in enumerate(settings.groups):
            for name in group.options.keys() - self.optimizer.defaults.keys():
                (place / "groups" / index / name).fail(f"no such option; {suggest(name, self.optimizer.defaults)}")
        self._curves = [
            (index, name, value)
            for index, (_, options) in enumerate(groups)
            for name, value in {**settings.maker.args, **options}.items()
            if isinstance(value, Curve)
        ]
        self._configured = [_options(group) for group in self.optimizer.param_groups]
        self._scheduler: Any = None
        if scheduler:
            try:
                self._scheduler = scheduler.maker.build(self.optimizer)
            except (ValueError, TypeError) as error:
                scheduler.maker.place.fail(f"{scheduler.maker.name} refuses its arguments: {error}")

    def follow_curves(self, step: int) -> float:
        """Returns the first group's learning rate for this step."""
        groups = self.optimizer.param_groups
        for index, name, curve in self._curves:
            groups[index][name] = curve.at(step, self._length)
        return float(groups[0].get("lr") or 0)

    def advance(self, score: float | None = None) -> None:
        plateau = isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self._scheduler.step(*[score] * plateau)

    def state(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else None
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler, "configured": self._configured}

    def restore(self, state: dict[str, Any]) -> None:
        """Where the config differs from the one that saved the state, as under PBT, the config wins."""
        for saved, own in zip(state["optimizer"]["param_groups"], self.optimizer.param_groups, strict=True):
            saved.update({name: own[name] for name in ("fused", "foreach") if name in own})  # the device may be another
        self.optimizer.load_state_dict(state["optimizer"])
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        for index, group in enumerate(self.optimizer.param_groups):
            for name, new in self._configured[index].items():
                old = state["configured"][index].get(name)
                if name == "lr" and self._scheduler and old and new != old:
                    group["lr"] *= new / old  # the scheduler's decay so far stays
                    group["initial_lr"] = new
                    if hasattr(self._scheduler, "base_lrs"):
                        self._scheduler.base_lrs[index] = new
                elif new != old:
                    group[name] = new

    def rewind(self, state: dict[str, Any]) -> None:
        """Take back the moments of an earlier state, but keep the rates of now."""
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})


def _can_fuse(maker: Use, parameters: Iterable[nn.Parameter]) -> bool:
    """These have one CUDA kernel for the whole update, which agrees with the usual ones to rounding."""
    chosen = {"fused", "foreach", "differentiable"} & maker.args.keys()
    known = maker.load() in (torch.optim.Adam, torch.optim.AdamW)
    return known and not chosen and all(each.is_cuda and each.dtype == torch.float32 for each in parameters)


def _starting(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.first if isinstance(value, Curve) else value for name, value in options.items()}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
