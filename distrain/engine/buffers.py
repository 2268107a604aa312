"""Takes back what a skipped step's forward passes did to the task's buffers, such as BatchNorm's statistics."""

import torch
from torch import nn


class Buffers:
    def __init__(self, task: nn.Module) -> None:
        stored = task.state_dict().keys()
        self._places = [
            (module, name)
            for prefix, module in task.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in stored and buffer.layout == torch.strided
        ]
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._by_type: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []

    def current(self) -> list[torch.Tensor]:
        """Looked up each time, as a task may assign a new tensor to a buffer."""
        return [module._buffers[name] for module, name in self._places]

    def remember(self) -> None:
        if not self._places:
            return
        live = self.current()
        if len(live) == len(self._live) and all(new is old for new, old in zip(live, self._live, strict=True)):
            for copies, buffers in self._by_type:
                torch._foreach_copy_(copies, buffers)  # one kernel, if the list is of one dtype
            return
        self._live, self._copies = live, [buffer.detach().clone() for buffer in live]
        self._by_type = [
            ([copy for copy in self._copies if copy.dtype == dtype], [b.detach() for b in live if b.dtype == dtype])
            for dtype in {buffer.dtype for buffer in live}
        ]

    def restore(self) -> None:
        for (module, name), buffer, copy in zip(self._places, self._live, self._copies, strict=True):
            buffer.detach().copy_(copy)
            module._buffers[name] = buffer
