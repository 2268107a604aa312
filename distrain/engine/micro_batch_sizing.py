"""`micro_batch_size: auto`: the largest micro-batch that fits on every worker's GPU."""

import gc
from dataclasses import replace

import torch
import torch.distributed as dist

from distrain.data.source import Source
from distrain.engine.metrics.loss_outputs import LossOutputs
from distrain.engine.model.forward import training_context
from distrain.engine.parallel.ddp import Ddp
from distrain.engine.parallel.world import World
from distrain.engine.train_state import TrainState
from distrain.errors import InputError
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import MicroBatch, ceil_div

HEADROOM = 0.1  # of the free memory, for longer rows and for fragmentation


def largest_that_fits(attempt: Attempt, world: World, source: Source) -> int:
    """Cuts a worker's share into 1, 2, 4... equal parts, until a model that is then thrown away can train on one."""
    share = min(attempt.micro_batch_size, source.rows)
    if world.device.type != "cuda":
        return attempt.micro_batch_size
    parts = 1
    while not _fits(attempt, world.device, source, size := ceil_div(share, parts)):
        if size == 1:
            raise InputError(
                "micro_batch_size: not even one row fits in the GPU's memory; try precision: bf16, or freeze"
            )
        parts *= 2
    agreed = torch.tensor(size, device=world.device)
    if world.size > 1:
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
    return int(agreed)


def _fits(attempt: Attempt, device: torch.device, source: Source, size: int) -> bool:
    try:
        _rehearse(attempt, device, source, size)
    except torch.OutOfMemoryError:
        fitted = False
    else:
        fitted = True
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return fitted


def _rehearse(attempt: Attempt, device: torch.device, source: Source, size: int) -> None:
    """Two steps, as the optimizer's state exists only after the first."""
    config = replace(attempt.config, compile=False)
    state = TrainState(replace(attempt, config=config), device, Ddp(config, World(device)))
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    buckets = sum(each.nbytes for each in state.task.parameters() if each.requires_grad)
    ballast = torch.empty(int(allowed * HEADROOM) + buckets, dtype=torch.uint8, device=device)
    where = MicroBatch(0, 0, 0, 0, size)
    for batch in source.read([where, where]):
        for turn in state.turns:
            loss = state.forward.alone(
                batch, where, training_context(config, turn=turn.name), LossOutputs(config.task.name)
            )
            if loss.objective is not None:
                loss.objective.backward()
            turn.optimizer.inner.step()
    del ballast
