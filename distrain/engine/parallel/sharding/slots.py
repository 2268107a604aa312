"""Where the sharded parameters lie in the task, and whole copies of some for passes that train nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.checkpoint.shards import held_rows, local_part
from distrain.torch_internals import parameter_table


class Slot(NamedTuple):
    """A sharded parameter, and the modules that hold it, each under a key. `hooks` are the task's own."""

    name: str
    shard: nn.Parameter
    places: list[tuple[nn.Module, str]]
    hooks: list[Callable[[torch.Tensor], Any]]

    @property
    def present(self) -> Any:
        """The shard, or its gathered copy while there is one."""
        module, key = self.places[0]
        return parameter_table(module).get(key)

    def own_rows(self, whole: torch.Tensor) -> torch.Tensor:
        rows = held_rows(self.shard)
        return whole.detach()[rows.start : rows.stop]

    def put(self, parameter: nn.Parameter) -> None:
        for module, key in self.places:
            vars(module).pop(key, None)  # pruning leaves a plain tensor there
            setattr(module, key, parameter)


class RootCopy:
    """The parameters outside the blocks, as ordinary ones.

    FSDP's own gathered ones would not do: `state_dict` frees their memory, and `.data = ...` cuts them off for good.
    """

    def __init__(self, root: Any, slots: Sequence[Slot]) -> None:
        self._root, self._slots, self._is_in_place = root, slots, False
        self.parameters = [nn.Parameter(local_part(slot.shard).new_empty(0), False) for slot in slots]
        for slot, parameter in zip(slots, self.parameters, strict=True):
            vars(parameter).update({key: each for key, each in vars(slot.shard).items() if key[0] != "_"})
            for module, _ in slot.places:
                self._hide_from_loading(module, slot, parameter)

    def _hide_from_loading(self, module: nn.Module, slot: Slot, parameter: nn.Parameter) -> None:
        """After `load_state_dict`, a hook of FSDP's takes whatever the module holds for the new shard."""
        first = module.register_load_state_dict_post_hook(lambda *_: self._put(slot, slot.shard))
        first.hooks_dict_ref().move_to_end(first.id, last=False)
        module.register_load_state_dict_post_hook(lambda *_: self._put(slot, parameter))

    def _put(self, slot: Slot, parameter: nn.Parameter) -> None:
        if self._is_in_place:
            slot.put(parameter)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """A collective. A callback finds their gradients, and what it does to their values reaches the shards."""
        pairs = list(zip(self._slots, self.parameters, strict=True))
        before = [local_part(slot.shard).clone() for slot in self._slots]
        self._root.unshard()
        for slot, whole in pairs:
            whole.data = slot.present.detach().clone()
        self._root.reshard()
        for slot, whole in pairs:
            whole.requires_grad_(slot.shard.requires_grad)
            if torch.is_grad_enabled():  # not in a validation: the compiler fails on a sharded gradient of a whole one
                whole.grad = slot.shard.grad
            slot.put(whole)
        self._is_in_place = True
        try:
            yield
        finally:
            self._is_in_place = False
            for (slot, whole), then in zip(pairs, before, strict=True):
                now, own = slot.own_rows(whole), local_part(slot.shard)
                if (now.shape, now.dtype, now.device) == (own.shape, own.dtype, own.device):
                    torch.where(now != then, now, own, out=own)
                slot.shard.requires_grad_(whole.requires_grad)
                slot.put(slot.shard)
                whole.grad, whole.data = None, own.new_empty(0)
