"""For a callback that is called late, when the gradients of its step are gone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from distrain.engine.healing.cannot_heal import CannotHeal


class without_gradients(TorchFunctionMode):
    """Within, reading a parameter's `grad` raises CannotHeal, where it would give None."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_reading = getattr(func, "__self__", None) is torch.Tensor.grad and func.__name__ == "__get__"
        if is_reading and result is None and isinstance(args[0], torch.nn.Parameter) and args[0].requires_grad:
            raise CannotHeal("a callback needs the gradients of a step that is over")
        return result
