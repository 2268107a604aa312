"""torchmetrics objects among the task's attributes: metrics, such as AUROC, that are not means."""

import numbers
import sys
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distrain.engine.parallel.world import World
from distrain.metrics.totals import Totals
from distrain.trees import map_tensors


def is_torchmetric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")  # if the task has not imported it, it has none
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


class TorchMetrics:
    """The task's torchmetrics objects, which count in validation only.

    Their states are merged here, because their own sync needs every worker to have had a batch (torchmetrics 1.9).
    All uses of their private attributes are in this class.
    """

    def __init__(self, task: nn.Module) -> None:
        self._all: dict[str, Any] = {path: each for path, each in task.named_modules() if is_torchmetric(each)}
        self._outermost = [path for path in self._all if not any(path.startswith(f"{other}.") for other in self._all)]
        self._set_aside: list[tuple[int, dict[str, dict[str, Any]]]] = []

    def reset(self) -> None:
        for path in self._outermost:
            self._all[path].reset()

    def set_aside(self, place: int) -> None:
        """Keeps what has been counted so far, to be merged in the order of `place`, and counts anew."""
        if self._all and (states := self._states()):
            self._set_aside.append((place, states))
            self.reset()

    def forget(self) -> None:
        self._set_aside = []
        self.reset()

    def add_to(self, totals: Totals, returned: dict[str, Any], world: World) -> None:
        """A collective; the values are worker 0's to report. `returned` names the objects that `loss` gave back."""
        if not self._all:
            return
        # Calling a metric gives its value on one micro-batch. A mean of those must not mix with the true value.
        totals.discard(name for name in totals.counts() if name.partition("/")[0] in self._outermost)
        names = {path: name for path in self._outermost for name, each in returned.items() if each is self._all[path]}
        self.set_aside(world.rank)
        shares: list[Any] = [(self._set_aside, names)] * world.size
        if world.size > 1:
            dist.gather_object(shares[0], shares if world.is_rank_zero else None, dst=0)
        values: dict[str, float] = {}
        if world.is_rank_zero:
            ordered = [states for _, states in sorted((each for own, _ in shares for each in own), key=itemgetter(0))]
            used = {path for states in ordered for path in states}
            for path in used:
                self._merge(self._all[path], [states[path] for states in ordered if path in states], world.device)
            names = {path: name for _, named in shares for path, name in named.items()}
            for path in self._outermost:
                if any(f"{other}.".startswith(f"{path}.") for other in used):
                    values |= _flat(names.get(path, path), self._all[path].compute())
        self.forget()
        for name, value in values.items():
            totals.add(name, [value], [1], strict=True)

    def _states(self) -> dict[str, dict[str, Any]]:
        for each in self._all.values():
            if hasattr(each, "compute_groups"):
                each.values()  # a collection updates one member of each group, and fills in the rest when asked
            each._to_sync = False
        updated = {path: each for path, each in self._all.items() if getattr(each, "update_called", False)}
        return {path: map_tensors(each.metric_state, torch.Tensor.cpu) for path, each in updated.items()}

    def _merge(self, metric: Any, states: list[dict[str, Any]], device: torch.device) -> None:
        for name, reduce in metric._reductions.items():
            parts = map_tensors([state[name] for state in states], lambda tensor: tensor.to(device))
            if isinstance(parts[0], list):
                merged: Any = [item for part in parts for item in part]
            elif len(parts) == 1:
                merged = parts[0]
            else:
                merged = reduce(torch.stack(parts)) if reduce else torch.stack(parts)
            setattr(metric, name, merged)
        metric._update_count, metric._computed = len(states), None


def _flat(name: str, value: Any) -> dict[str, float]:
    """A mapping or a vector gives one metric for each entry. Curves and matrices are not metrics to log."""
    if isinstance(value, dict):
        return {key: number for part, item in value.items() for key, number in _flat(f"{name}/{part}", item).items()}
    if isinstance(value, numbers.Real):
        return {name: float(value)}
    if not isinstance(value, torch.Tensor) or value.dim() > 1:
        return {}
    return {name: float(value)} if value.numel() == 1 else {f"{name}/{i}": v for i, v in enumerate(value.tolist())}
