"""Several torch optimizers, each with parameters of its own, as one."""

import copy
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer


class CombinedOptimizer(Optimizer):
    """Steps its `optimizers` together, so that a scheduler, a callback and a checkpoint each have one to deal with.

    `owners` has the optimizer of each parameter group, in order. The groups and the state are the owners' own.
    """

    def __init__(self, owners: Sequence[Optimizer]) -> None:
        self.owners, self.optimizers = list(owners), list(dict.fromkeys(owners))
        super().__init__(self._in_order([each.param_groups for each in self.optimizers]), {})
        # A scheduler that cycles the momentum looks here for its name, and must find only one that all understand.
        first, *others = (each.defaults for each in self.optimizers)
        self.defaults = {name: value for name, value in first.items() if all(name in each for each in others)}
        self.state = _SharedState(self.optimizers)  # type: ignore[assignment]

    def _in_order(self, groups: Sequence[Sequence[dict[str, Any]]]) -> list[dict[str, Any]]:
        """From a list of groups for each optimizer."""
        left = dict(zip(self.optimizers, map(iter, groups), strict=True))
        return [next(left[owner]) for owner in self.owners]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the parameters numbered through all groups. `others` has all else that an owner saves."""
        saved = [each.state_dict() for each in self.optimizers]
        numbers: dict[Optimizer, dict[Any, int]] = {each: {} for each in self.optimizers}
        counter, groups = itertools.count(), []
        for owner, group in zip(self.owners, self._in_order([each["param_groups"] for each in saved]), strict=True):
            numbers[owner] |= {own: next(counter) for own in group["params"]}
            groups.append(group | {"params": [numbers[owner][own] for own in group["params"]]})
        state: dict[int, Any] = {}
        others = []
        for own, number in zip(saved, numbers.values(), strict=True):
            state |= {number[key]: value for key, value in own["state"].items() if key in number}
            of_no_parameter = {key: value for key, value in own["state"].items() if key not in number}
            others.append(own | {"state": of_no_parameter, "param_groups": []})
        return {"state": dict(sorted(state.items())), "param_groups": groups, "others": others}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, others in zip(self.optimizers, state_dict["others"], strict=True):
            pairs = zip(self.owners, state_dict["param_groups"], strict=True)
            groups = [group for owner, group in pairs if owner is optimizer]
            own = {number: index for index, number in enumerate(each for group in groups for each in group["params"])}
            groups = [group | {"params": [own[number] for number in group["params"]]} for group in groups]
            state = {own[number]: value for number, value in state_dict["state"].items() if number in own}
            optimizer.load_state_dict(others | {"state": state | others["state"], "param_groups": groups})
        self.param_groups = self._in_order([each.param_groups for each in self.optimizers])  # loading made new ones

    def __deepcopy__(self, memo: dict[int, Any]) -> "CombinedOptimizer":
        return CombinedOptimizer(copy.deepcopy(self.owners, memo))


class _SharedState(MutableMapping[Any, Any]):
    """Each parameter's state, which stays with the optimizer that trains it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._owners = {each: owner for owner in optimizers for group in owner.param_groups for each in group["params"]}

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._owners[parameter].state[parameter]

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._owners[parameter].state[parameter] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._owners[parameter].state[parameter]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._owners and parameter in self._owners[parameter].state

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (parameter for parameter in self._owners if parameter in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
