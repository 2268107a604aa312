"""Forward and backward passes of the task that leave no trace on it, and what each of them gave."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from distrain.checkpoint.shards import local_part
from distrain.checkpoint.weights import plain_name
from distrain.config.sections.run import Config
from distrain.engine.metrics.loss_outputs import Coupled, LossOutputs
from distrain.engine.model.attributes import Attributes
from distrain.engine.model.forward import Forward
from distrain.engine.model.object_snapshot import ObjectSnapshot
from distrain.engine.optim.scheduled_optimizer import trained_parameters
from distrain.engine.parallel.strategy import Compute, Loss, ShardedTrial
from distrain.engine.split_probe.constant_noise import ConstantNoise, Obstacle
from distrain.schedule.plan import MicroBatch
from distrain.seeding import OwnGenerators, Purpose, derive
from distrain.task import Context, Task
from distrain.torch_internals import BatchNorm

SKETCH = 1021  # numbers that stand for a larger gradient; a prime, so as not to line up with its rows
WATCHED_VALUES = 1 << 18  # biases and norms show what the large matrices would, for much less work


@dataclass(frozen=True)
class Conditions:
    """How one pass is run.

    `seed` decides the random numbers that cannot be held still; `level` and `jitter` are those of `ConstantNoise`.

    `in_eval_mode` is "" for nothing, "parts" for the task's submodules, or "all". With `uneven_masks`, random masks
    cover every third row and none of the others. `earlier_parts` is the number of passes that come first, and leave
    their traces for the one that is measured.
    """

    precision: str = "fp32"
    in_eval_mode: str = ""
    uneven_masks: bool = False
    level: float = 0.5
    jitter: bool = False
    seed: int = 0
    earlier_parts: int = 0


class FreshBatch(NamedTuple):
    """A micro-batch that has not been used yet: a task may change it in place."""

    batch: Any
    start: int
    rows: int


class Measured(NamedTuple):
    """A loss's sum, a sketch of that sum's gradient, and its count. `is_mean` says that the task gave the count."""

    loss: float
    gradient: torch.Tensor
    count: float  # type: ignore[assignment]
    is_mean: bool
    observed: ConstantNoise
    unheld_noise: bool
    moved_buffers: list[str]
    written_parameters: list[str]
    moved_attributes: list[str]

    @property
    def noise(self) -> bool:
        return self.observed.noise or self.unheld_noise


class Passes:
    """Trial passes of one optimizer's turn.

    BatchNorm modules use their running statistics, so that the rest can be judged.
    """

    def __init__(
        self,
        task: Task,
        config: Config,
        device: torch.device,
        ctx: Context,
        snapshot: ObjectSnapshot,
        sharded: ShardedTrial | None,
    ) -> None:
        self._sharded = sharded
        self._task, self._config, self._device, self._ctx, self._snapshot = task, config, device, ctx, snapshot
        self._trained = list(trained_parameters(task, config.turns[ctx.optimizer or ""]).values())
        self._watched = _smallest(self._trained)
        self._attributes = Attributes(task, device)
        self._has_generators = bool(OwnGenerators(task))
        self._forwards: dict[tuple[str, int], Forward] = {}
        self.batch_norms = {
            plain_name(path): module
            for path, module in task.named_modules()
            if isinstance(module, BatchNorm) and (module.training or module.running_mean is None)
        }

    def measure(self, piece: FreshBatch, conditions: Conditions, earlier: list[FreshBatch]) -> Measured:
        with self._snapshot.restored():
            with ConstantNoise(conditions.level, (), False, self._snapshot.before_write):  # `eval` may merge weights
                self._set_modes(conditions)
            return [self._measure(each, conditions) for each in (*earlier, piece)][-1]

    def _set_modes(self, conditions: Conditions) -> None:
        if conditions.in_eval_mode:
            self._task.eval()
            self._task.training = conditions.in_eval_mode == "parts"
        for norm in self.batch_norms.values():
            norm.training = False
            if norm.running_mean is None:
                like = torch.zeros(norm.num_features, dtype=getattr(norm.weight, "dtype", None), device=self._device)
                norm.running_mean, norm.running_var = torch.zeros_like(like), torch.ones_like(like)
        trained = set(self._trained)
        for parameter in self._task.parameters():
            parameter.requires_grad_(parameter in trained)

    def _measure(self, piece: FreshBatch, conditions: Conditions) -> Measured:
        key = (conditions.precision, conditions.seed)
        if key not in self._forwards:
            changes: dict[str, Any] = {"compile": False, "precision": key[0], "seed": key[1]}
            self._forwards[key] = Forward(self._task, replace(self._config, **changes), self._device)
        rows = range(piece.start, piece.start + piece.rows) if conditions.uneven_masks else ()
        row_levels = [0.999 if row % 3 else 0.001 for row in rows]
        observed = ConstantNoise(
            conditions.level, row_levels, conditions.jitter, self._snapshot.before_write, not self._sharded
        )
        with _in_plain_operators(self._device), observed:  # the backward pass too, which may compute dropout again
            where, outputs = MicroBatch(0, 0, 0, 0, piece.rows), LossOutputs(self._config.task.name)
            loss, gradients = self._differentiate(
                lambda: _separable(self._forwards[key](piece.batch, where, self._ctx, outputs))
            )
        unheld = self._has_generators or _drew_from_globals(derive(key[1], Purpose.FORWARD, 0, 0, 0))
        gradient = torch.cat([_sketch(each).cpu() for each in map(_or_zeros, gradients, self._watched)]).double()
        in_norms = {id(buffer) for norm in self.batch_norms.values() for buffer in norm.buffers()}
        buffers = {name: each for name, each in self._task.named_buffers() if id(each) not in in_norms}
        moved = (self._changed(buffers), self._changed(dict(self._task.named_parameters())), self._attributes.names())
        total = float(loss.value) * loss.weight if loss.count else 0.0
        numbers = (total, gradient, float(loss.count))
        if self._sharded:  # all go by worker 0's, and so take the same passes
            numbers = self._sharded.world.share(numbers)
        return Measured(*numbers, loss.weight == 1, observed, unheld, *moved)

    def _differentiate(self, compute: Compute) -> tuple[Loss, Sequence[torch.Tensor | None]]:
        if self._sharded:
            return self._sharded.differentiate(compute, self._watched)
        loss = compute()
        if loss.objective is None or not loss.count:
            return loss, [None] * len(self._watched)
        return loss, self._gradients_of(loss.objective.float() * loss.weight)

    def _gradients_of(self, total: torch.Tensor) -> Sequence[torch.Tensor | None]:
        """Not through `backward` if it can be helped: DDP would count what that reaches as used in the first step."""
        if not _has_reentrant_checkpoint(total):
            return torch.autograd.grad(total, self._watched, allow_unused=True)
        if self._config.find_unused_parameters:
            raise Obstacle("it uses reentrant checkpointing with find_unused_parameters")
        for parameter in self._trained:
            parameter.grad = None
        total.backward()
        return [parameter.grad for parameter in self._watched]

    def _changed(self, tensors: dict[str, Any]) -> list[str]:
        return [plain_name(name) for name, tensor in tensors.items() if self._snapshot.has_changed(tensor)]


def _separable(found: Loss | Coupled) -> Loss:
    """For a coupled loss, a stand-in that adds up over the micro-batches if the rows of its parts are independent."""
    if isinstance(found, Loss):
        return found
    parts = [torch.view_as_real(each) if each.is_complex() else each.float() for each in found.parts]
    terms = parts[::2] if found.is_of_terms else [torch.nn.functional.softplus(each) for each in parts]
    total = torch.stack([each.sum().cpu() for each in terms]).sum()
    return Loss(total if total.requires_grad else None, 1, float(total.detach()), float(found.rows))


@contextlib.contextmanager
def _in_plain_operators(device: torch.device) -> Iterator[None]:
    """Compiled code, and attention's fused kernels on a GPU, draw their dropout out of a dispatch mode's sight."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            stack.enter_context(nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH))
        yield


def _drew_from_globals(seed: int) -> bool:
    """Whether Python's or NumPy's generator has moved on from where this seed put it."""
    python_moved = random.random() != random.Random(seed).random()
    return python_moved or np.random.random() != np.random.RandomState(seed & 0xFFFFFFFF).random()


def _smallest(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Up to `WATCHED_VALUES` in all, and at least a quarter of the tensors."""
    ordered = sorted(parameters, key=torch.Tensor.numel)
    within = sum(total <= WATCHED_VALUES for total in accumulate(each.numel() for each in ordered))
    return ordered[: max(within, len(ordered) // 4, 1)]


def _has_reentrant_checkpoint(result: torch.Tensor) -> bool:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _or_zeros(gradient: torch.Tensor | None, parameter: nn.Parameter) -> torch.Tensor:
    return torch.zeros_like(local_part(parameter)) if gradient is None else gradient.to_dense()


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    """A sum of the gradient's stretches with random signs. It is linear, and about keeps lengths and angles."""
    flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).flatten().float()
    size = len(flat)
    if size <= SKETCH:
        return flat
    stretches, left = divmod(size, SKETCH)
    signs = torch.randint(2, (stretches,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    folded = signs.to(flat) @ flat[: size - left].view(stretches, SKETCH)
    folded[:left] += flat[size - left :]
    return folded
