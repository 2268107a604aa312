"""A torch optimizer as the config describes it, with its groups, curves and scheduler."""

import contextlib
import inspect
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.checkpoint.serialization import unpack_into
from distrain.checkpoint.weights import plain_name
from distrain.config.references import Use
from distrain.config.schema import Place
from distrain.config.sections.optimizers import Optimizer, Scheduler
from distrain.config.sections.run import Config
from distrain.engine.optim.combined_optimizer import CombinedOptimizer
from distrain.engine.optim.master_weights import MasterWeights
from distrain.errors import InputError, suggest
from distrain.schedule.curves import Curve
from distrain.torch_internals import scheduler_steps


def matching(task: nn.Module, patterns: list[str], place: Place) -> set[nn.Parameter]:
    """A pattern matches any of a parameter's names, or the name of a module that holds it."""
    named = {plain_name(name): each for name, each in task.named_parameters(remove_duplicate=False)}
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        matched = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matched:
            place.fail(f"{pattern} matches no parameter; {suggest(pattern, named)}")
        found.update(named[name] for name in matched)
    return found


def trained_parameters(task: nn.Module, settings: Optimizer) -> dict[str, nn.Parameter]:
    place = settings.maker.place
    chosen = matching(task, settings.module, place / "module") if settings.module else set(task.parameters())
    parameters = {
        plain_name(name): each for name, each in task.named_parameters() if each in chosen and each.requires_grad
    }
    if not parameters:
        place.fail("there is no parameter to train; check `freeze`, and that layers are attributes of the task")
    if any(isinstance(each, nn.UninitializedParameter) for each in parameters.values()):
        raise InputError("the task has lazy modules; give their sizes, or run them once in its __init__")
    return parameters


class _Group(NamedTuple):
    """One of torch's parameter groups. Those with the very same `maker` belong to one optimizer."""

    maker: Use
    parameters: dict[str, nn.Parameter]
    options: dict[str, Any]


class ScheduledOptimizer:
    """The torch optimizer `inner`, with its curves, its scheduler and any master weights.

    `parameters` are the task's that it trains, by name. `length` is the number of steps that the curves span.
    `optimizers` are those that do the work: `inner` itself, or several where groups have their own.
    """

    def __init__(
        self, task: nn.Module, settings: Optimizer, config: Config, parameters: dict[str, nn.Parameter], length: int
    ) -> None:
        self.parameters, trained = parameters, list(parameters.values())
        self.masters = MasterWeights(trained)
        scheduler = config.lr_scheduler
        self._length, self.every = length, scheduler.every if scheduler else None
        groups = _groups(task, settings, parameters, self.masters)
        owners = _build_optimizers(groups, may_fuse=not config.exact)  # a fused kernel may round a shard otherwise
        self.optimizers = list(dict.fromkeys(owners))
        self.inner = CombinedOptimizer(owners) if len(self.optimizers) > 1 else self.optimizers[0]
        self.has_modes = any(map(_has_modes, self.optimizers))
        self.set_mode(training=True)
        self._curves = [
            (index, name, value)
            for index, group in enumerate(groups)
            for name, value in (group.maker.args | group.options).items()
            if isinstance(value, Curve)
        ]
        self._configured = [_options(group) for group in self.inner.param_groups]
        own_keys = set(self.inner.param_groups[0])
        self._scheduler: Any = _build_scheduler(scheduler, self.inner, config.validate.mode) if scheduler else None
        self._schedulers_keys = self.inner.param_groups[0].keys() - own_keys  # such as initial_lr and max_lr

    def set_mode(self, training: bool) -> None:
        for optimizer in filter(_has_modes, self.optimizers):
            getattr(optimizer, "train" if training else "eval")()

    def follow_curves(self, step: int) -> float:
        """Returns the first group's learning rate for this step."""
        groups = self.inner.param_groups
        for index, name, curve in self._curves:
            groups[index][name] = curve.at(step, self._length)
        return float(groups[0].get("lr") or 0)

    def advance(self, score: float | None = None) -> None:
        try:
            if _takes_score(self._scheduler):
                self._scheduler.step(score)
            else:
                self._scheduler.step()
        except ValueError as error:  # OneCycleLR, past its last step
            raise InputError(f"lr_scheduler: it cannot go on: {error}") from None

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else None
        return {"optimizer": self.inner.state_dict(), "scheduler": scheduler, "configured": self._configured}

    def load_state_dict(self, state: dict[str, Any], replay: bool = False, changed: Iterable[str] = ()) -> None:
        """Where the config differs from the one that saved the state, as under PBT or in a branch, the config wins.

        If `replay`, the scheduler has changed or gone, and any new one is followed to where the run is. `changed` are
        options that are known to differ, if only in that they were curves.
        """
        kept = ["fused", "foreach"]  # the device may be another
        kept += [name for name in changed if name != "lr" or not self._scheduler]
        if replay:
            with warnings.catch_warnings(action="ignore"):  # torch's, that no update came between the steps
                for _ in range(scheduler_steps(state["scheduler"]) if self._scheduler else 0):
                    self._scheduler.step()
            state, kept = state | {"scheduler": None}, [*kept, "lr", "momentum", "betas", *self._schedulers_keys]
        state = unpack_into(self.state_dict(), state, "the optimizer's or scheduler's state")
        for saved, own in zip(state["optimizer"]["param_groups"], self.inner.param_groups, strict=True):
            saved.update({name: own[name] for name in kept if name in own})
        self.inner.load_state_dict(state["optimizer"])
        if self._scheduler and not replay:
            self._scheduler.load_state_dict(state["scheduler"])
        for index, group in enumerate(self.inner.param_groups):
            for name, new in self._configured[index].items():
                old = new if name in kept else state["configured"][index].get(name)
                if name == "lr" and self._scheduler and old and new != old:
                    group["lr"] *= new / old  # the scheduler's decay so far stays
                    group["initial_lr"] = new
                    if hasattr(self._scheduler, "base_lrs"):
                        self._scheduler.base_lrs[index] = new
                elif new != old:
                    group[name] = new

    def rewind(self, state: dict[str, Any]) -> None:
        """Take back what an earlier state had learned, but keep the rates of now.

        Some optimizers, such as Prodigy, learn in their groups too, under names that are not their arguments.
        """
        learned = unpack_into(self.inner.state_dict(), state["optimizer"], "the optimizer's state")
        groups = []
        pairs = zip(learned["param_groups"], self.inner.state_dict()["param_groups"], strict=True)
        for index, (then, now) in enumerate(pairs):
            owner = self.inner.owners[index] if isinstance(self.inner, CombinedOptimizer) else self.inner
            kept = _argument_names(owner).union(["lr", "initial_lr"], (name for _, name, _ in self._curves))
            groups.append(then | {name: value for name, value in now.items() if name in kept})
        self.inner.load_state_dict({**learned, "param_groups": groups})


def _argument_names(optimizer: torch.optim.Optimizer) -> set[str]:
    bases = type(optimizer).__mro__
    return {name for base in bases for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]


def _has_modes(optimizer: torch.optim.Optimizer) -> bool:
    """Schedule-free optimizers take their steps at one point, and stand for another."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _groups(
    task: nn.Module, settings: Optimizer, parameters: dict[str, nn.Parameter], masters: MasterWeights
) -> list[_Group]:
    """The parameters that no group matches, and then each group's, as their masters. Empty groups are left out."""
    left, groups = {name: masters.of(each) for name, each in parameters.items()}, []
    for index, group in enumerate(settings.groups):
        place = settings.maker.place / "groups" / index
        matched = matching(task, group.match, place / "match")
        names = [name for name, each in parameters.items() if each in matched]
        taken = {name: left.pop(name) for name in names if name in left}
        if names and not taken:
            (place / "match").fail("earlier groups have taken all that this matches; put the narrower group first")
        if not group.maker:
            inherited = replace(settings.maker, args=_starting(settings.maker.args), place=place)
            _check_group(inherited, list(taken.values()), _starting(group.options))
        groups.append(_Group(group.maker or settings.maker, taken, group.options))
    return [group for group in (_Group(settings.maker, left, {}), *groups) if group.parameters]


def _build_optimizers(groups: list[_Group], may_fuse: bool) -> list[torch.optim.Optimizer]:
    """The optimizer of each group."""
    built: dict[int, torch.optim.Optimizer] = {}
    for maker in (group.maker for group in groups):
        if id(maker) not in built:
            built[id(maker)] = _build_optimizer(maker, [group for group in groups if group.maker is maker], may_fuse)
    owners = [built[id(group.maker)] for group in groups]
    for group, owner in zip(groups, owners, strict=True):
        if len(built) > 1 and len(owner.param_groups) != owners.count(owner):
            group.maker.place.fail(f"{group.maker.name} regroups its parameters, so it cannot go with other optimizers")
    return owners


def _build_optimizer(maker: Use, groups: list[_Group], may_fuse: bool) -> torch.optim.Optimizer:
    maker = replace(maker, args=_starting(maker.args))
    if may_fuse and _can_fuse(maker, (each for group in groups for each in group.parameters.values())):
        maker.args["fused"] = True
    given = [{"params": list(group.parameters.values()), **_starting(group.options)} for group in groups]
    try:
        optimizer: torch.optim.Optimizer = _build(maker, given)
    except InputError as error:
        raise InputError(f"{error}{_unsuited_parameters(maker, groups)}") from None
    if isinstance(optimizer, torch.optim.LBFGS):
        maker.place.fail("LBFGS computes the loss again within its step, which is not supported")
    return optimizer


def _unsuited_parameters(maker: Use, groups: list[_Group]) -> str:
    """For a refusal's end, if the optimizer takes only some of its parameters, as Muon takes only matrices."""
    refused = []
    for group in groups:
        for name, parameter in group.parameters.items():
            try:
                maker.build([{"params": [parameter], **_starting(group.options)}])
            except (ValueError, TypeError):
                refused.append(name)
    if not 0 < len(refused) < sum(len(group.parameters) for group in groups):
        return ""
    names = ", ".join(refused[:3]) + (f" and {len(refused) - 3} more" if len(refused) > 3 else "")
    return f". It cannot train {names}; with `groups`, leave such parameters to another optimizer"


def _check_group(maker: Use, parameters: list[nn.Parameter], options: dict[str, Any]) -> None:
    """torch checks an optimizer's arguments, but not a group's options. So those are tried as arguments."""
    target = maker.load()
    accepted = inspect.signature(target).parameters
    arguments = {name: value for name, value in options.items() if name in accepted or not _reads_key(target, name)}
    alone = replace(maker, args=maker.args | arguments).checked(supplied=1)
    if parameters and arguments:
        _build(alone, [{"params": parameters, **options}])


def _reads_key(optimizer: Any, name: str) -> bool:
    """Whether its code names an option that only groups can have, such as `use_muon`."""
    for part in getattr(optimizer, "__mro__", [optimizer]):
        with contextlib.suppress(OSError, TypeError):  # it has no source
            if re.search(rf"""["']{re.escape(name)}["']""", inspect.getsource(part)):
                return True
    return False


def _build(maker: Use, first: Any) -> Any:
    try:
        return maker.build(first)
    except (ValueError, TypeError) as error:
        maker.place.fail(f"{maker.name} refuses its arguments: {error}")


def _takes_score(scheduler: Any) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def _build_scheduler(settings: Scheduler, optimizer: torch.optim.Optimizer, mode: str) -> Any:
    scheduler = _build(settings.maker, optimizer)
    if _takes_score(scheduler):
        settings.require_score()
        if "mode" not in settings.maker.args:  # not passed as an argument, which a subclass need not take
            goal = {"mode": mode, "best": math.inf if mode == "min" else -math.inf}
            scheduler.load_state_dict(scheduler.state_dict() | goal)
    return scheduler


def _can_fuse(maker: Use, parameters: Iterable[nn.Parameter]) -> bool:
    """These have one CUDA kernel for the whole update, which agrees with the usual ones to rounding."""
    chosen = {"fused", "foreach", "differentiable"} & maker.args.keys()
    known = maker.load() in (torch.optim.Adam, torch.optim.AdamW)
    return known and not chosen and all(each.is_cuda and each.dtype == torch.float32 for each in parameters)


def _starting(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.first if isinstance(value, Curve) else value for name, value in options.items()}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
