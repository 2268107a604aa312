"""What a task's `loss` returns: checked, and kept on the device until something else has to wait for it."""

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from distrain.engine.metrics.torchmetrics import is_torchmetric
from distrain.engine.parallel.strategy import NO_LOSS, Loss, Scalar
from distrain.errors import InputError
from distrain.metrics.totals import Totals, term_of
from distrain.task import Mean, Sum, Whole

MAX_WAITING = 4096

# By name: whether it is a sum, and each value, weight and count in a row.
Entries = dict[str, tuple[bool, list[Scalar]]]


class Coupled(NamedTuple):
    """A micro-batch's `parts` of a loss that only all the step's `rows` give. One `is_of_terms` is logged already."""

    combine: Callable[..., Any]
    parts: Sequence[torch.Tensor]
    rows: int
    is_of_terms: bool = False


def _sum_and_count(term: Any, rows: int) -> list[torch.Tensor]:
    total, count = term if isinstance(term, Mean) else (term * rows, rows)
    return [torch.as_tensor(each, dtype=torch.float64).reshape(1) for each in (total, count)]


def _add_terms(*parts: torch.Tensor) -> Mean:
    """Of each term's sums and counts, in turn. A term with no count in the whole step adds nothing."""
    pairs = list(zip(parts[::2], (each.detach() for each in parts[1::2]), strict=True))
    means = [sums.where(counts != 0, 0).sum() / counts.sum().where(counts.any(), 1) for sums, counts in pairs]
    return Mean(torch.stack(means).sum(), float(any(counts.any() for _, counts in pairs)))


def to_host(values: list[Scalar]) -> list[float]:
    """With at most one wait for the device."""
    on_device = [value for value in values if isinstance(value, torch.Tensor)]
    if not on_device:
        return values  # type: ignore[return-value]
    return _filled_in(values, torch.stack(on_device).tolist())


def _filled_in(values: list[Scalar], fetched: list[float]) -> list[float]:
    """`fetched` takes the places of the tensors, in order."""
    arrived = iter(fetched)
    return [next(arrived) if isinstance(value, torch.Tensor) else value for value in values]


def add_entries(totals: Totals, entries: Entries, strict: bool = False) -> None:
    """Their tensors must be on the host."""
    for name, (is_sum, parts) in entries.items():
        own = [float(part) for part in parts]
        sums = [value * weight for value, weight in zip(own[0::3], own[1::3], strict=True)]
        totals.add(name, sums, own[2::3], strict, is_sum)


def _fetch(numbers: torch.Tensor, meanwhile: Callable[[], None] | None) -> list[float]:
    if meanwhile and numbers.is_cuda:
        stream = torch.cuda.current_stream(numbers.device)
        numbers = numbers.to("cpu", non_blocking=True)
        arrived = stream.record_event()
        meanwhile()
        arrived.synchronize()
    elif meanwhile:
        meanwhile()
    return numbers.tolist()


class LossOutputs:
    """Collects the metrics that `loss` returns into totals.

    `reserved` names are the engine's. If `strict`, a non-finite value spoils its mean instead of being left out.
    """

    def __init__(self, task: str, reserved: frozenset[str] = frozenset(), strict: bool = False) -> None:
        self._task, self._reserved, self._strict = task, reserved, strict
        self._waiting: dict[str, list[Scalar]] = {}  # value, weight and count of each entry, in a row
        self._entries, self._is_in_steps = 0, False
        self._settled: dict[str, int] = {}  # the lengths of those lists before the present step
        self._is_sum: dict[str, bool] = {}
        self.torchmetrics: dict[str, Any] = {}
        self._totals = Totals()

    def take(self, returned: Any, rows: int, prefix: str = "") -> Loss | Coupled:
        """A `Whole` is not counted here. What its function returns for the whole step is taken later."""
        if type(returned) is not dict and not isinstance(returned, Mapping):
            returned = {"loss": returned}
        if (loss := returned.get("loss")) is None:
            found = f"only {', '.join(map(str, returned))}" if "loss" not in returned else "None"
            raise InputError(f'{self._task}.loss returned {found}; return a scalar, or a mapping that has "loss"')
        for name, value in returned.items():
            if value is None:
                continue
            if isinstance(value, nn.Module) and name != "loss" and is_torchmetric(value):
                self.torchmetrics[name] = value
            elif type(value) is list and any(isinstance(term, Mean) for term in value):
                self._check_name(name)
                for number, term in enumerate(value):
                    self._count(prefix, term_of(name, number), term, rows, name)
            elif name != "loss":
                self._count(prefix, name, value, rows, name)
            elif not isinstance(value, Whole):
                entry = self._count(prefix, name, value, rows, name)
        self._entries += 1
        if self._entries >= MAX_WAITING and not self._is_in_steps:  # a step's entries may yet be discarded
            self._count_in(to_host(self._flat()))
        if isinstance(loss, Whole):
            return Coupled(loss.combine, self._parts_of(loss), rows)
        if type(loss) is list:
            return Coupled(_add_terms, [part for term in loss for part in _sum_and_count(term, rows)], rows, True)
        scalar, weight, count = entry
        objective = loss.sum if isinstance(loss, Mean) else loss
        trainable = objective if isinstance(objective, torch.Tensor) and objective.requires_grad else None
        if not isinstance(count, torch.Tensor) and not count:
            return NO_LOSS._replace(unused=trainable)  # its sum may be NaN, as a mean of nothing times 0 is
        return Loss(trainable, int(weight), scalar, count)

    def _count(self, prefix: str, key: Any, value: Any, rows: int, name: str) -> tuple[Scalar, int, Scalar]:
        entry: tuple[Scalar, int, Scalar]
        if isinstance(value, Mean):
            entry = (self._scalar(value.sum, name), 1, self._scalar(value.count, name))
        elif isinstance(value, Sum):
            entry = (self._total(value, name), 1, rows)
        else:
            entry = (self._scalar(value, name), rows, rows)
        self._list(prefix, key).extend(entry)
        self._require_one_kind(prefix + key, isinstance(value, Sum))
        return entry

    def _parts_of(self, whole: Whole) -> Sequence[torch.Tensor]:
        if not (callable(whole.combine) and whole.parts):
            raise InputError(f"{self._task}.loss: a Whole takes a function and its tensors, as Whole(f, a, b)")
        for number, part in enumerate(whole.parts, 1):
            if not (isinstance(part, torch.Tensor) and part.dim()):
                found = "a single number" if isinstance(part, torch.Tensor) else f"a {type(part).__name__}"
                raise InputError(
                    f"{self._task}.loss: part {number} of its Whole is {found}, but parts are tensors that are joined "
                    "along dimension 0. The function can read a temperature or a setting from the task itself"
                )
        return whole.parts

    def _list(self, prefix: str, name: Any) -> list[Scalar]:
        try:
            return self._waiting[prefix + name]
        except (KeyError, TypeError):
            self._check_name(name)
            return self._waiting.setdefault(prefix + name, [])

    def _check_name(self, name: Any) -> None:
        if not isinstance(name, str) or name in self._reserved:
            why = "distrain logs a value of its own under that name" if isinstance(name, str) else "it is not text"
            raise InputError(f"{self._task}.loss returned a metric called {name!r}, but {why}") from None

    def _require_one_kind(self, name: str, is_sum: bool) -> None:
        if self._is_sum.setdefault(name, is_sum) != is_sum:
            raise InputError(
                f"{self._task}.loss returned {name!r} once as a distrain.Sum and once as a mean; "
                "where there is nothing to add, return distrain.Sum(0) or None"
            )

    def _total(self, given: Sum, name: str) -> Scalar:
        if name == "loss":
            raise InputError(
                f"{self._task}.loss returned a distrain.Sum as the loss; a Sum is only for metrics. "
                "Return distrain.Mean(sum=..., count=...)"
            )
        if isinstance(given.value, torch.Tensor):
            return self._scalar(given.value.detach().sum(dtype=torch.float64), name)
        return self._scalar(given.value.sum() if isinstance(given.value, np.ndarray) else given.value, name)

    def _scalar(self, value: Any, name: str) -> Scalar:
        if isinstance(value, torch.Tensor):
            if value.numel() == 1:
                return value.item() if value.is_cpu else value.detach().reshape(()).to(torch.float64, copy=True)
            found = f"a tensor of shape {list(value.shape)}"
        elif isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1):
            return float(np.asarray(value).item()) if isinstance(value, np.ndarray) else float(value)
        else:
            found = f"a {type(value).__name__}"
        if isinstance(value, Whole):
            raise InputError(
                f"{self._task}.loss returned a Whole for {name!r}; let the loss's function return that metric"
            )
        raise InputError(
            f"{self._task}.loss returned {found} for {name!r}, which must be a scalar; "
            "use .mean(), or distrain.Mean(sum=..., count=...)"
        )

    def fetch_with(self, numbers: torch.Tensor, meanwhile: Callable[[], None] | None = None) -> list[float]:
        """`numbers` as a list. Values still on the device come along, so that a report need not wait a second time.

        What `meanwhile` queues on the device is not waited for.
        """
        if numbers.is_cpu:
            return _fetch(numbers, meanwhile)
        flat = self._flat()
        riders = [value.view(1) for value in flat if isinstance(value, torch.Tensor)]
        fetched = _fetch(torch.cat([numbers.double(), *riders]), meanwhile)
        arrived = iter(_filled_in(flat, fetched[len(numbers) :]))
        for entries in self._waiting.values():
            entries[:] = itertools.islice(arrived, len(entries))
        self._entries = MAX_WAITING  # or each step would go through all the earlier ones' values again
        return fetched[: len(numbers)]

    def begin_step(self) -> None:
        self._is_in_steps = True
        if self._entries >= MAX_WAITING // 2:
            self._count_in(to_host(self._flat()))
        self._settled = {name: len(entries) for name, entries in self._waiting.items()}

    def of_step(self) -> Entries:
        """What was taken since `begin_step`."""
        taken = {name: entries[self._settled.get(name, 0) :] for name, entries in self._waiting.items()}
        return {name: (self._is_sum[name], entries) for name, entries in taken.items() if entries}

    def discard_step(self) -> None:
        """Forget what was taken since `begin_step`."""
        self._waiting = {name: self._waiting[name][:length] for name, length in self._settled.items()}
        self._entries = min(self._entries, MAX_WAITING // 2)

    def _flat(self) -> list[Scalar]:
        return [part for entries in self._waiting.values() for part in entries]

    def _count_in(self, flat: list[float]) -> None:
        parts = iter(flat)
        arrived: Entries = {
            name: (self._is_sum[name], list(itertools.islice(parts, len(entries))))
            for name, entries in self._waiting.items()
        }
        add_entries(self._totals, arrived, self._strict)
        self._waiting, self._settled, self._entries = {}, {}, 0

    def drain(self) -> Totals:
        self._count_in(to_host(self._flat()))
        totals, self._totals = self._totals, Totals()
        return totals
