"""Compares the loss and gradient of some rows, whole and in parts, and tells the harmless differences from the rest."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from distrain.config.sections.run import Config
from distrain.data.loading.functions import building
from distrain.data.source import Source
from distrain.engine.model.forward import training_context
from distrain.engine.model.object_snapshot import ObjectSnapshot
from distrain.engine.parallel.strategy import ShardedTrial
from distrain.engine.split_probe.constant_noise import Obstacle
from distrain.engine.split_probe.passes import Conditions, FreshBatch, Measured, Passes
from distrain.engine.split_probe.slicing import rows_of
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch
from distrain.task import Task

TOLERANCE = 1e-3


class Comparison(NamedTuple):
    """What came of computing a batch whole and in parts.

    `difference` says how the split changes the objective, and why. `obstacle` says why that could not be told.

    The rest are clauses on what follows the split all the same: `noise`, and the task's `statistics` and weights.
    """

    difference: str = ""
    obstacle: str = ""
    noise: Sequence[str] = ()
    statistics: Sequence[str] = ()
    memory: str = ""  # the plain attributes through which one forward pass affects the next


class Gap(NamedTuple):
    """How far two results are apart, as shares of their size.

    `weighting` is the part of the gradients' gap that lies along the parts' own gradients. Wrong weights put all of
    it there and rounding little, so it shows a smaller fault than `gradient` does.
    """

    loss: float
    gradient: float
    weighting: float


def compare(
    task: Task,
    config: Config,
    source: Source,
    device: torch.device,
    rows: int,
    length: int = 1,
    brief: bool = False,
    sharded: ShardedTrial | None = None,
) -> Comparison:
    """On the first `rows` of the first epoch or, if `brief`, on fewer where those show as much.

    `length` is the number of steps that the curves span.
    """
    snapshot, found = ObjectSnapshot(task, lazy=True), []
    with building(config.seed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for turn in config.turns:
            passes = Passes(task, config, device, training_context(config, length=length, turn=turn), snapshot, sharded)
            found.append(_Inquiry(passes, config, source, rows, turn, brief).conclude())
    return Comparison(
        next(filter(None, (each.difference for each in found)), ""),
        next(filter(None, (each.obstacle for each in found)), ""),
        list(dict.fromkeys(clause for each in found for clause in each.noise)),
        list(dict.fromkeys(clause for each in found for clause in each.statistics)),
        next(filter(None, (each.memory for each in found)), ""),
    )


def sizes_of_parts(rows: int) -> list[int]:
    """Unequal where they can be, or an unweighted mean would pass. Not single rows, on which much code trips."""
    if rows < 4:
        return [1, rows - 1]
    return [2, rows - 2] if rows < 7 else [2, 2, rows - 4] if rows < 12 else [2, 4, rows - 6]


class _Inquiry:
    """The search for the cause of a difference.

    A difference counts only once rounding, noise and moving buffers have each been ruled out.
    """

    def __init__(self, passes: Passes, config: Config, source: Source, rows: int, turn: str, brief: bool) -> None:
        self._passes, self._config, self._source, self._rows, self._turn = passes, config, source, rows, turn
        self._spans = list(pairwise([0, *accumulate(sizes_of_parts(rows))]))
        self._may_shorten = brief and len(self._spans) > 2
        self._noise: list[str] = []
        self._statistics = [f"{name} is a BatchNorm" for name in list(passes.batch_norms)[:1]]
        self._memory = ""
        self._cuts_batches = False  # in place of reading each part by itself

    def conclude(self) -> Comparison:
        difference = obstacle = ""
        try:
            try:
                difference = self._find_difference(Conditions())  # fp32 shows small differences that bf16 would hide
            except Exception:
                if self._config.precision == "fp32":
                    raise
                difference = self._find_difference(Conditions(self._config.precision))
        except Obstacle as found:
            obstacle = str(found)
        except InputError as error:
            obstacle = str(error)
        except Exception as error:  # if it is a bug, the step itself is about to show it
            obstacle = f"the task raised {type(error).__name__} on a few rows"
        return Comparison(difference, obstacle, self._noise, self._statistics, self._memory)

    def _find_difference(self, conditions: Conditions) -> str:
        whole, parts = self._measure_splits(conditions)
        self._note_what_varies(whole, conditions)
        if whole.noise and not _is_telling(whole):  # the constants may have masked nothing, or everything
            conditions = replace(conditions, level=0.01)
            whole, parts = self._measure_splits(conditions)
        if _is_telling(whole) and self._agree(whole, parts, conditions):
            return self._difference_under_uneven_masks(conditions) if whole.observed.mask else ""
        if self._data_is_random(whole, conditions):
            return self._find_difference(conditions)
        if not _is_telling(whole) and not whole.noise:
            raise Obstacle("the first rows give no finite loss")
        if not self._may_be_harmless(whole, conditions):
            return self._describe(whole, parts)
        return self._difference_in_eval_mode(replace(conditions, earlier_parts=1))

    def _difference_under_uneven_masks(self, conditions: Conditions) -> str:
        """Constants mask as many tokens in every row, which hides a plain mean over the masked ones."""
        conditions = replace(conditions, uneven_masks=True)
        whole, parts = self._measure_splits(conditions)
        is_comparable = all(map(_is_telling, (whole, *parts)))
        if is_comparable and _only_weights_differ(whole, parts) and not self._agree(whole, parts, conditions):
            return self._describe(whole, parts)
        return ""

    def _difference_in_eval_mode(self, conditions: Conditions) -> str:
        """There most noise is off, and most statistics stand still once they have begun.

        The task itself goes into it last, since it may then compute another loss, whose agreement proves nothing.
        """
        for in_eval_mode in ("parts", "all"):
            conditions = replace(conditions, in_eval_mode=in_eval_mode)
            whole, parts = self._measure_splits(conditions)
            if not _is_telling(whole):
                continue
            if self._agree(whole, parts, conditions):
                if in_eval_mode == "parts":
                    return ""
                break
            is_final = in_eval_mode == "all" and not (whole.observed.batch_norm or self._is_unsteady(whole, conditions))
            if is_final or not self._may_be_harmless(whole, conditions) or self._dwarfs_noise(whole, parts, conditions):
                return self._describe(whole, parts)
        raise Obstacle("its random numbers or its statistics cannot be held still")

    def _dwarfs_noise(self, whole: Measured, parts: list[Measured], conditions: Conditions) -> bool:
        gap = _gap(whole, parts).loss
        if not whole.unheld_noise or whole.moved_buffers or whole.observed.batch_norm or not 0.2 < gap < math.inf:
            return False
        spread = [_gap(whole, [self._whole(replace(conditions, seed=seed))]).loss for seed in range(1, 6)]
        return 0 < 10 * max(spread) < gap

    def _read(self, spans: list[tuple[int, int]], draw: int = 0) -> list[FreshBatch]:
        """`draw` decides the random numbers in the making of a batch."""
        if not spans:
            return []
        rows = self._rows
        read = [(0, rows)] if self._cuts_batches else spans
        batches = list(self._source.read([MicroBatch(draw, number, 0, *span) for number, span in enumerate(read)]))
        if self._cuts_batches:
            batches = [rows_of(batches[0], slice(*span), rows) for span in spans]
        return [FreshBatch(batch, start, stop - start) for batch, (start, stop) in zip(batches, spans, strict=True)]

    def _measure(self, spans: list[tuple[int, int]], conditions: Conditions, draw: int = 0) -> list[Measured]:
        return [
            self._passes.measure(piece, conditions, self._read(self._spans[: conditions.earlier_parts]))
            for piece in self._read(spans, draw)
        ]

    def _measure_splits(self, conditions: Conditions) -> tuple[Measured, list[Measured]]:
        parts = self._measure(self._spans[:2], conditions)
        own_counts = {part.count for part in parts if part.is_mean and part.count}
        if self._may_shorten and len(own_counts) == 2:  # these two show wrong weights as well as more rows would
            self._spans, self._rows = self._spans[:2], self._spans[1][1]
        self._may_shorten = False
        whole, *rest = self._measure([(0, self._rows), *self._spans[2:]], conditions)
        return whole, [*parts, *rest]

    def _whole(self, conditions: Conditions, draw: int = 0) -> Measured:
        return self._measure([(0, self._rows)], conditions, draw)[0]

    def _note_what_varies(self, whole: Measured, conditions: Conditions) -> None:
        if whole.noise:
            _add(self._noise, "the task draws random numbers")
        if whole.observed.batch_norm:
            _add(self._statistics, "the task normalises by a micro-batch's statistics")
        for name in whole.moved_buffers[:1]:
            _add(self._statistics, f"each forward pass changes the buffer {name}")
        for name in whole.written_parameters[:1]:
            _add(self._statistics, f"the forward pass writes to the parameter {name}")
        if whole.moved_attributes and not self._statistics and self._remembers(whole, conditions):
            self._memory = ", ".join(whole.moved_attributes[:3])
            self._statistics.append(f"each forward pass changes {self._memory}")

    def _agree(self, whole: Measured, parts: list[Measured], conditions: Conditions) -> bool:
        gap, tolerance = _gap(whole, parts), _tolerance(whole)
        if all(map(operator.le, gap, tolerance)):
            return True
        rounding = _gap(whole, [self._whole(replace(conditions, jitter=True))], parts)
        limits = [max(least, 2 * found) for least, found in zip(tolerance, rounding, strict=True)]
        return all(map(math.isfinite, gap)) and all(map(operator.le, gap, limits))

    def _data_is_random(self, whole: Measured, conditions: Conditions) -> bool:
        """If so, the parts are cut out of the whole batch from now on."""
        names = [f"data.{name}" for name in ("collate", "transform") if getattr(self._config.data, name)]
        if self._cuts_batches or not names or not any(_differ(whole, self._whole(conditions, draw)) for draw in (1, 2)):
            return False
        if _differ(whole, self._whole(conditions)):  # then it is the task that is not repeatable
            return False
        self._cuts_batches = True
        _add(self._noise, f"{' or '.join(names)} draws random numbers")
        return True

    def _may_be_harmless(self, whole: Measured, conditions: Conditions) -> bool:
        has_statistics = whole.observed.batch_norm or whole.moved_buffers or whole.written_parameters
        if has_statistics or whole.observed.choice or whole.unheld_noise or not _is_telling(whole):
            return True
        return self._is_unsteady(whole, conditions)

    def _is_unsteady(self, whole: Measured, conditions: Conditions) -> bool:
        """Whether the result depends on the seed, or on the rows that came before."""
        if any(_differ(whole, self._whole(replace(conditions, seed=seed))) for seed in (1, 2)):
            _add(self._noise, "the task draws random numbers")
            return True
        remembers = self._remembers(whole, conditions)
        if remembers and not self._statistics:
            self._statistics.append("the task remembers earlier micro-batches")
        return remembers

    def _remembers(self, whole: Measured, conditions: Conditions) -> bool:
        after = self._whole(replace(conditions, earlier_parts=conditions.earlier_parts + 1))
        return _differ(whole, after) and not _differ(whole, self._whole(conditions))

    def _describe(self, whole: Measured, parts: list[Measured]) -> str:
        gap, of_turn = _gap(whole, parts), f" of {self._turn}" if self._turn else ""
        split = f"{self._rows} rows taken as {' + '.join(str(stop - start) for start, stop in self._spans)}"
        if math.isinf(gap.gradient) or math.isinf(gap.loss):
            return (
                f"{split} give a loss or gradient{of_turn} that is not finite. Likely cause: it is a mean over "
                f"tokens, and a part has none. {_RETURN_MEAN}"
            )
        what, size = ("gradient", gap.gradient) if gap.gradient >= gap.loss else ("loss", gap.loss)
        return f"{split} change the {what}{of_turn} by {size:.1%}. Likely cause: {_cause(whole, parts)}"


_RETURN_MEAN = "Return distrain.Mean(sum=..., count=tokens), such as Mean(out.loss * n, n)."


def _only_weights_differ(whole: Measured, parts: list[Measured]) -> bool:
    """Whether other weights for the parts would give the whole."""

    def joined(each: Measured) -> torch.Tensor:
        return torch.cat([each.gradient / (whole.gradient.norm() or 1), torch.tensor([each.loss / (whole.loss or 1)])])

    columns, target = torch.stack([joined(part) for part in parts], 1), joined(whole)
    residual = target - columns @ (torch.linalg.pinv(columns) @ target)
    return bool(residual.norm() <= _tolerance(whole).gradient * target.norm())


def _cause(whole: Measured, parts: list[Measured]) -> str:
    if not _only_weights_differ(whole, parts):
        return (
            "rows affect one another, as in a contrastive loss or through padding that is not masked, or the loss "
            "adds up means that have different counts. "
            "Return a distrain.Whole, mask the padding, or return a list of distrain.Mean."
        )
    if whole.is_mean:
        return "in its distrain.Mean, `sum` is not a sum, or `count` is not the number of its terms."
    return (
        "it is a mean over tokens, or a sum, and is returned as a plain value, which is taken for a mean over rows. "
        f"{_RETURN_MEAN}"
    )


def _add(clauses: list[str], clause: str) -> None:
    if clause not in clauses:
        clauses.append(clause)


def _is_telling(whole: Measured) -> bool:
    """Constants in place of noise can leave nothing to learn, and that would agree with anything."""
    is_finite = math.isfinite(whole.loss) and bool(whole.gradient.isfinite().all())
    return is_finite and (bool(whole.gradient.any()) or not (whole.noise or not whole.count))


def _tolerance(whole: Measured) -> Gap:
    """In a gradient of only a few numbers, rounding does not average out."""
    rounding = whole.observed.epsilon * (4 if len(whole.gradient) < 32 else 1)
    return Gap(*(max(TOLERANCE, times * rounding) for times in (2, 4, 2)))


def _differ(one: Measured, other: Measured) -> bool:
    """Of two passes over the same rows, which differ in rounding only through kernels that are not deterministic."""
    if not (_is_telling(one) and _is_telling(other)):
        return _is_telling(one) != _is_telling(other)
    return max(_gap(one, [other])) > _tolerance(one).gradient / 4


def _gap(whole: Measured, others: list[Measured], parts: list[Measured] | None = None) -> Gap:
    """Between the mean of `whole` and that of `others`, on the scale of the `parts`, which may nearly cancel."""
    parts = parts or others

    def difference(value: Callable[[Measured], torch.Tensor]) -> torch.Tensor:
        expected, found = value(whole) / (whole.count or 1), torch.stack([*map(value, others)]).sum(0) / _count(others)
        scale = max(float(expected.norm()), sum(float(value(part).norm()) for part in parts) / abs(_count(parts)))
        return (expected - found) / (scale or 1)

    loss = difference(lambda each: torch.tensor(each.loss, dtype=torch.float64))
    gradient = difference(lambda each: each.gradient)
    directions = torch.stack([part.gradient for part in parts], 1)
    if not all(each.isfinite().all() for each in (loss, gradient, directions)):
        return Gap(math.inf, math.inf, math.inf)
    weighting = directions @ (torch.linalg.pinv(directions) @ gradient)
    return Gap(float(loss.norm()), float(gradient.norm()), float(weighting.norm()))


def _count(measured: list[Measured]) -> float:
    return sum(each.count for each in measured) or 1
