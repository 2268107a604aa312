"""A dispatch mode in which torch's random numbers are constants, so that two splits of a batch can be compared."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distrain.torch_internals import TorchDispatchMode, operator_schema

MAX_DRAWS = 50_000  # a loop that draws until it gets a number that it likes would never end
FP32_JITTER = {"cpu": 1e-5, "cuda": 1e-3}  # the order of a long sum; on a GPU, TF32

_UNIFORM = ("rand", "rand_like", "uniform")
_NOISE = ("randn", "randn_like", "normal", "exponential")
_INTEGERS = ("randint", "randint_like", "random")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "mkldnn_rnn_layer")


class Obstacle(BaseException):
    """Why no comparison can be made. It is no Exception, so that it gets past the handlers in the user's code."""


class ConstantNoise(TorchDispatchMode):
    """The dispatch mode that replaces random draws with constants.

    Each uniform number is `level`, or as `row_levels` has it for its row, if they are given and it has one.

    With `jitter`, matrix products are disturbed by as much as rounding may. It notes whether there was `noise`, whether
    any may have been a `choice` among rows or places or a `mask` of each row's own, and the coarsest `epsilon`.
    """

    def __init__(
        self,
        level: float,
        row_levels: Sequence[float],
        jitter: bool,
        before_write: Callable[[torch.Tensor], None],
        is_alone: bool = True,
    ) -> None:
        super().__init__()
        self._is_alone = is_alone  # or all workers run this pass
        self._level, self._row_levels, self._jitter, self._before_write = level, row_levels, jitter, before_write
        self._draws, self._drew_uniform, self.epsilon = 0, False, 0.0
        self.choice = self.mask = self.batch_norm = False

    @property
    def noise(self) -> bool:
        return self._draws > 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if "c10d" in func.namespace:
            if self._is_alone:
                raise Obstacle("the task communicates with the other workers by itself")
            return func(*args, **kwargs)
        if operator_schema(func).is_mutable:
            for tensor in _written(func, args, kwargs):
                self._before_write(tensor)
        if name == "native_dropout":
            self._draws += bool(args[1] and args[2] is not False)
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        out = func(*args, **kwargs)
        if name in ("native_batch_norm", "cudnn_batch_norm") and args[5] and len(args[0]) > 1:
            self.batch_norm = True  # InstanceNorm comes here too, with its rows folded into one
        if self._drew_uniform and _makes_indices(name, args, out):
            self.choice = True
        if not isinstance(out, torch.Tensor):
            return out
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._hold_still(name, args, out, in_place=operator_schema(func).is_mutable)
        if out.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(out.dtype).eps)
            if self._jitter and name in _PRODUCTS:
                size = max(torch.finfo(out.dtype).eps / 2, FP32_JITTER[out.device.type])
                out.mul_(torch.empty_like(out).uniform_(1 - size, 1 + size))
        return out

    def _hold_still(self, name: str, args: Any, out: torch.Tensor, in_place: bool) -> None:
        self._draws += 1
        if self._draws > MAX_DRAWS:
            raise Obstacle("it draws too many random numbers")
        self.choice |= name not in ("bernoulli", *_NOISE, *_UNIFORM)
        self._drew_uniform |= name in _UNIFORM
        is_mask = out.dim() > 1 and not in_place and name in ("bernoulli", *_UNIFORM)  # dropout draws in place
        self.mask |= is_mask
        if is_mask and len(self._row_levels) == len(out):
            for row, level in zip(out, self._row_levels, strict=True):
                row.fill_(level < 0.5 if name == "bernoulli" else level)
        elif name in _UNIFORM:
            low, high = [*args[1:3], 1][:2] if name == "uniform" and len(args) > 1 else (0, 1)
            out.fill_(low + (high - low) * self._level)
        elif name in _NOISE:
            out.fill_(self._level)
        elif name == "bernoulli":
            out.fill_(1)
        elif name in _INTEGERS:
            bounds = [arg for arg in args if type(arg) is int]
            out.fill_(bounds[0] if len(bounds) > 1 else 0)
        elif name == "randperm":
            out.copy_(torch.arange(len(out), device=out.device))


def _makes_indices(name: str, args: Any, out: Any) -> bool:
    if name in ("sort", "topk", "argmax", "argmin"):
        return bool(args[0].is_floating_point() and not args[0].requires_grad)
    return name == "_to_copy" and args[0].is_floating_point() and out.dtype in (torch.int32, torch.int64)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = operator_schema(func).arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    values = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, torch.Tensor)]
