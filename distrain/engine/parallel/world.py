"""This worker's place among the others."""

import pickle
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.shards import identity
from distrain.engine.parallel.fence import Fence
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

    A lone worker need not have a process group. A group that can lose a worker and go on has a `fence`.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    joined: bool = False
    fence: Fence | None = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def check(self) -> None:
        """Raises if a worker was lost. Call it once a collective's result has reached the host, before that is used."""
        if self.fence:
            self.fence.check()

    def wait(self, work: Any) -> None:
        """For a collective that was called with `async_op`."""
        if self.fence:
            self.fence.wait(work)
        else:
            work.wait()

    def is_broken_by(self, error: BaseException) -> bool:
        """Behind a closed fence, any error may come of unfinished sums."""
        return is_lost_peer(error) or (self.fence is not None and self.fence.is_closed)

    def any(self, own: bool) -> bool:
        """Whether it is true on any worker."""
        if self.size == 1:
            return own
        count = torch.tensor(int(own), device=self.device)
        dist.all_reduce(count)
        found = bool(count)
        self.check()
        return found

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
            self.check()
        return values

    def overwrite(self, tensors: Iterable[torch.Tensor], source: int = 0) -> None:
        """Give every worker's tensors the values of those of worker `source`."""
        if self.size > 1:
            for tensor in tensors:
                self._broadcast(tensor.detach(), source)

    def share(self, tree: Any, source: int = 0, keeps: bool = True) -> Any:
        """A copy of one worker's tree on every worker that `keeps` it, with the others' tensors on the host.

        The tensors travel one at a time, so as to fit beside a model, and those that are one stay one.
        """
        tensors: dict[Any, torch.Tensor] = {}

        def describe(tensor: torch.Tensor) -> Any:
            if not is_dense(tensor):  # it goes with the outline
                return tensor.cpu()
            tensors.setdefault(key := identity(tensor), tensor.detach())
            return forms.setdefault(key, torch.empty_like(tensor, device="meta"))

        forms: dict[Any, torch.Tensor] = {}
        outline = map_tensors(tree, describe) if self.rank == source else None
        outline, listed = self._share_object((outline, list(forms.values())), source)
        own, copies = iter(tensors.values()), {}
        for form in listed:
            tensor = next(own) if self.rank == source else torch.empty_like(form, device="cpu")
            if self.size > 1:
                self._broadcast(tensor, source)
            if keeps:
                copies[id(form)] = tensor.clone() if self.rank == source else tensor
        return map_tensors(outline, lambda form: copies.get(id(form), form)) if keeps else None

    def _share_object(self, own: Any, source: int) -> Any:
        if self.size == 1:
            return own
        sent = pickle.dumps(own) if self.rank == source else b""
        self._broadcast(length := torch.tensor([len(sent)]), source)
        data = torch.frombuffer(bytearray(sent or int(length)), dtype=torch.uint8)
        self._broadcast(data, source)
        return own if self.rank == source else pickle.loads(data.numpy().data)

    def _broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        carrier = tensor.to(self.device).contiguous()
        as_bytes = carrier.view(-1).view(torch.uint8)  # a backend knows only some dtypes
        self.wait(dist.broadcast(as_bytes, src=source, async_op=True))
        if carrier is not tensor and self.rank != source:
            tensor.copy_(carrier)
        self.check()
