"""Split: one batch against the same rows in two micro-batches of unequal size."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from distrain import data
from distrain.checking.finding import Finding
from distrain.config.references import Use
from distrain.config.settings import Config
from distrain.data.functions import bind
from distrain.engine.forward import Forward, context
from distrain.engine.learner import build_task
from distrain.engine.results import Results
from distrain.plan import MicroBatch
from distrain.storage import Location
from distrain.task import Task

TOLERANCE = 1e-3


class _Steady(TorchDispatchMode):
    """Gives constants for random numbers: dropout and noise rightly differ from one split to another."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        out = func(*args, **kwargs)
        if name in ("rand", "rand_like", "uniform", "randn", "randn_like", "normal", "exponential"):
            out.fill_(0.5)
        elif name == "bernoulli":
            out.fill_(1)
        elif name in ("randint", "randint_like", "random"):
            bounds = [arg for arg in args if type(arg) is int]
            out.fill_(bounds[-1] - 1 if bounds else 0)
        elif name == "randperm":
            out.copy_(torch.arange(len(out)))
        return out


def _gradient(
    task: Task, config: Config, device: torch.device, batch: Any, rows: int, turn: str
) -> tuple[torch.Tensor, float, bool]:
    """Of the loss's sum; then its count, and whether the task gave that count itself."""
    ctx = context(config, turn=turn)
    buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
    task.zero_grad()
    with _Steady(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # a backward pass may recompute dropout
        loss = Forward(task, config, device)(batch, MicroBatch(0, 0, 0, 0, rows), ctx, Results(config.task.name))
        if loss.objective is not None:
            (loss.objective * loss.weight).backward()
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    trained = [each for each in task.parameters() if each.requires_grad]
    flat = [torch.zeros(p.numel()) if p.grad is None else p.grad.flatten().float().cpu() for p in trained]
    return torch.cat(flat), float(loss.count), loss.weight == 1


def check_split(config: Config, cache: Location, device: torch.device) -> Finding:
    config = replace(config, precision="fp32")
    if finding := _compare(config, cache, device):
        return finding
    uses = {name: use for name in ("collate", "transform") if (use := getattr(config.data, name))}
    steady: dict[str, Any] = {name: _steadied(use, config.seed) for name, use in uses.items()}
    source = " or ".join(f"data.{name}" for name in uses) or "data.train"
    noise = f"{source} draws random numbers, which are the same only with the same micro_batch_size"
    if finding := _compare(replace(config, data=replace(config.data, **steady)), cache, device, steadied=True):
        return replace(finding, detail=f"{finding.detail.rstrip('.')}. Apart from that, {noise}")
    return Finding("Split", True, f"{noise}, and they cannot be held still", tried=False)


def _steadied(use: Use, seed: int) -> Use:
    function = bind(use, seed, training=True)

    def steady(given: Any) -> Any:
        with _Steady():
            return function(given)

    return Use(steady)


def _compare(config: Config, cache: Location, device: torch.device, steadied: bool = False) -> Finding | None:
    """None if random numbers in the making of a batch are in the way."""
    task, source = build_task(config, device), data.open_train(config, cache)
    rows = min(config.batch_size, source.rows)
    if rows < 4:
        return Finding("Split", True, f"It takes 4 rows, and there are {rows}", tried=False)

    def gradient(start: int, stop: int, turn: str, seed: int = 0, step: int = 0) -> tuple[torch.Tensor, float, bool]:
        """`seed` decides the task's random numbers, and `step` those in the making of the batch."""
        [batch] = source.read([MicroBatch(step, 0, 0, start, stop)])
        return _gradient(task, replace(config, seed=seed), device, batch, stop - start, turn)

    worst = 0.0
    for turn in config.turns:
        total, count, weighted = gradient(0, rows, turn)
        whole = total / (count or 1)
        if steadied and not whole.norm() > 0:  # constants may have masked out every token
            return None
        for cut in sorted({2, min(3, rows - 2), rows // 2}):  # at any one cut, wrong weights may happen to be right
            first, first_count, _ = gradient(0, cut, turn)
            second, second_count, _ = gradient(cut, rows, turn)
            error = _error((first + second) / (first_count + second_count or 1), whole)
            if error != error:
                return Finding("Split", False, "the first batch's gradient is not finite, so nothing can be compared")
            if error > TOLERANCE:
                if _error(gradient(0, rows, turn, seed=1)[0], total) > TOLERANCE:
                    return Finding(
                        "Split", True, "The task draws random numbers that cannot be held still", tried=False
                    )
                if _error(gradient(0, rows, turn, step=1)[0], total) > TOLERANCE:
                    return None
                what = f"{rows} rows as {cut} + {rows - cut} change the gradient{f' of {turn}' if turn else ''}"
                return Finding("Split", False, f"{what} by {error:.1%}. {_cause(task, whole, first, second, weighted)}")
            worst = max(worst, error)
    return Finding("Split", True, f"{rows} rows give the same gradient whole and in two parts, to {worst:.0e}")


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / (expected.norm() + 1e-30))


def _cause(task: Task, whole: torch.Tensor, first: torch.Tensor, second: torch.Tensor, weighted: bool) -> str:
    norms = [
        name
        for name, each in task.named_modules()
        if isinstance(each, nn.modules.batchnorm._BatchNorm) and each.training
    ]
    if norms:
        return (
            f"{norms[0]} is a BatchNorm, which uses each micro-batch's own statistics. Use GroupNorm or LayerNorm, "
            "or set micro_batch_size, which makes the micro-batches the same on any number of workers."
        )
    # If other weights for the two parts would give the whole, only the weights are wrong.
    parts = (first, second)
    products = torch.tensor([[float(a @ b) for b in (*parts, whole)] for a in parts], dtype=torch.float64)
    a, b = (torch.linalg.pinv(products[:, :2]) @ products[:, 2]).tolist()
    if (whole - a * first - b * second).norm() > TOLERANCE * whole.norm():
        return (
            "Likely cause: rows affect one another, as in a contrastive loss or through padding that is not masked, "
            "or the loss adds up means that have different counts."
        )
    if weighted:
        return "Likely cause: in its distrain.Mean, `sum` is not a sum, or `count` is not the number of its terms."
    return (
        "Likely cause: the loss is a mean over tokens, or a sum, and is returned as a plain value, which is taken for "
        "a mean over rows. Return distrain.Mean(sum=..., count=tokens)."
    )
