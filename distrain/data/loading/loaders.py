"""Runs the user's loading code, on this thread or in loader processes, with the same result.

It never runs on another thread, where it would race with the forward pass for the global generators.
"""

import gc
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from distrain.data.loading.forks import reopen_files
from distrain.data.loading.stamps import loader_ids
from distrain.errors import DistrainError
from distrain.torch_internals import loader_pids, shut_down_loaders
from distrain.trees import map_leaves


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any], pin: bool) -> None:
        self.work, self.pin = work, pin

    def __getitem__(self, job: Any) -> Any:
        try:
            batch = self.work(job)
        except DistrainError as error:  # DataLoader would put a traceback into its message
            return error
        return map_leaves(batch, _pinnable) if self.pin else batch


def _unchanged(batch: Any) -> Any:
    return batch


def _start(loader: int) -> None:
    gc.freeze()  # a collection writes to every object it visits, which would copy the pages shared with the worker
    reopen_files()


def _pinnable(item: Any) -> Any:
    """Pinning copies into a tensor with the same strides, which torch refuses for an expanded one."""
    is_expanded = (
        isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_nested and 0 in item.stride()
    )
    return item.contiguous() if is_expanded else item


def _pinned(item: Any) -> Any:
    return (
        _pinnable(item).pin_memory() if isinstance(item, torch.Tensor) and item.is_cpu and not item.is_sparse else item
    )


def _on_one_thread(work: Callable[[Any], Any], job: Any) -> Any:
    """Do the job on one thread, as a loader does: on more, torch would add up a large tensor in another order."""
    threads = torch.get_num_threads()
    if threads == 1:
        return work(job)
    torch.set_num_threads(1)
    try:
        return work(job)
    finally:
        torch.set_num_threads(threads)


def load(work: Callable[[Any], Any], jobs: Iterable[Any], loaders: int, pin: bool) -> Generator[Any, None, None]:
    """`work` of each job, in order."""
    if not loaders:
        for job in jobs:
            batch = _on_one_thread(work, job)
            yield map_leaves(batch, _pinned) if pin else batch
        return
    loader = DataLoader(
        _Work(work, pin),
        batch_size=None,
        sampler=jobs,
        num_workers=loaders,
        collate_fn=_unchanged,
        worker_init_fn=_start,
        pin_memory=pin,
        generator=torch.Generator(),  # or else starting it would draw from the global one
    )
    batches = iter(loader)
    loader_ids.extend(loader_pids(batches))
    try:
        for batch in batches:
            if isinstance(batch, DistrainError):
                raise batch
            yield batch
    finally:
        shut_down_loaders(batches)
