"""This worker's place among the others."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.trees import map_tensors

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the default group


def all_gather_flat(whole: torch.Tensor, own: torch.Tensor, async_op: bool = False) -> Any:
    """torch 2.13 has renamed it, and warns of the old name."""
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return gather(whole, own, async_op=async_op)


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because another worker is gone. Gloo raises a bare RuntimeError (torch 2.13)."""
    signs = ("gloo/transport", "Connection closed by peer", "NCCL communicator was aborted")
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and any(s in str(error) for s in signs))


@dataclass(frozen=True)
class World:
    """The group of workers as one of them sees it. `joined` says that they are the default process group.

    A lone worker need not have a process group.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    joined: bool = False

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def any(self, own: bool) -> bool:
        """Whether it is true on any worker."""
        if self.size == 1:
            return own
        count = torch.tensor(int(own), device=self.device)
        dist.all_reduce(count)
        return bool(count)

    def host_group(self) -> Any:
        """A second group of all the workers, on gloo, whose collectives wait for no GPU. The first call is one too."""
        if (world := dist.group.WORLD) not in _host_groups:
            _host_groups[world] = dist.new_group(backend="gloo", timeout=timedelta(days=7))  # the watchdog finds hangs
        return _host_groups[world]

    def cpu_group(self) -> Any:
        """The default group, unless the user's program has made that for NCCL alone."""
        return None if "gloo" in dist.get_backend_config() else self.host_group()

    def gather(self, own: Any) -> list[Any]:
        """Every worker's value, by rank. They are pickled, so they should be small."""
        values = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(values, own)
        return values

    def overwrite(self, tensors: Iterable[torch.Tensor], source: int = 0) -> None:
        """Give every worker's tensors the values of those of worker `source`."""
        if self.size > 1:
            for tensor in tensors:
                self._broadcast(tensor.detach(), source)

    def share(self, tree: Any) -> Any:
        """A copy of worker 0's tree on every worker. Its tensors travel one at a time, so as to fit beside a model."""
        outline = [
            map_tensors(tree, lambda tensor: torch.empty_like(tensor, device="meta")) if self.is_rank_zero else None
        ]
        if self.size > 1:
            dist.broadcast_object_list(outline, src=0)
        if self.is_rank_zero:
            copy = map_tensors(tree, torch.clone)
        else:
            copy = map_tensors(outline[0], lambda tensor: torch.empty_like(tensor, device="cpu"))
        if self.size > 1:
            map_tensors(copy, self._broadcast)
        return copy

    def _broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        carrier = tensor.to(self.device).contiguous()
        dist.broadcast(carrier.view(-1).view(torch.uint8), src=source)  # as bytes: a backend knows only some dtypes
        if carrier is not tensor:
            tensor.copy_(carrier)
