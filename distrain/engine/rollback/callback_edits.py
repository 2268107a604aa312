"""Notices when a callback changes the model on purpose, so that a rollback does not undo its work."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from distrain.checkpoint.shards import is_sharded, local_part
from distrain.torch_internals import buffer_table, parameter_table

SAMPLES = 1024
GROWTH = 1.2
PLAIN = (torch.Tensor, nn.Parameter)
KINDS = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool)


class CallbackEdits:
    """The last step at which a callback edited the model.

    Compares the first values of each parameter and buffer. Only `since` waits for a GPU.

    Pruning, masking and resetting leave the values that they change no larger than they were, or than the model's
    others. Noise and blow-ups make them larger, and are no edit.
    """

    def __init__(self, task: nn.Module, device: torch.device) -> None:
        self._tables = [table for each in task.modules() for table in (parameter_table(each), buffer_table(each))]
        self._addresses: list[int] = []
        self._views: list[torch.Tensor] = []
        self._last = torch.tensor(-1, device=device)

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Around the callbacks that follow `step` steps."""
        before = self.sample()
        yield
        after = self.sample()
        if after.shape != before.shape:  # such as a new mask
            self._last.fill_(step)
        elif after.is_cuda or not torch.equal(after, before):
            changed, squares = after != before, before.square()
            usual = torch.maximum((squares * changed).sum(), squares.mean() * changed.sum())
            self._last.masked_fill_((after.square() * changed).sum() < GROWTH**2 * usual, step)

    def sample(self) -> torch.Tensor:
        """It is taken twice a step, so the views are kept for as long as the tensors stay where they are."""
        held = [local_part(each) if is_sharded(each) else each for table in self._tables for each in table.values()]
        tensors = [each for each in held if type(each) in PLAIN and each is not None and each.layout == torch.strided]
        if (addresses := [each.data_ptr() for each in tensors]) != self._addresses:
            self._addresses = addresses
            self._views = [_first_values(each) for each in tensors if self._is_watched(each)]
        if not self._views:
            return self._last.new_zeros(0)
        return torch.cat(self._views).float().nan_to_num_(0, 0, 0)  # an attention mask holds infinities

    def _is_watched(self, tensor: torch.Tensor) -> bool:
        """Single numbers are counters and the weights of a loss's terms."""
        return tensor.numel() > 1 and tensor.dtype in KINDS and tensor.device == self._last.device

    def since(self, step: int) -> bool:
        """Whether a snapshot of that step lacks an edit."""
        return bool(self._last > step)

    def state_dict(self) -> torch.Tensor:
        return self._last

    def load_state_dict(self, state: torch.Tensor) -> None:
        self._last.copy_(state)


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its memory, so that it is a view whatever the strides. An expanded tensor holds fewer."""
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    return tensor.detach().as_strided((min(tensor.numel(), stored, SAMPLES),), (1,))
