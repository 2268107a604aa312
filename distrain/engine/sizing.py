"""`micro_batch_size: auto`: the largest micro-batch that fits on every worker's GPU."""

import gc
from dataclasses import replace

import torch
import torch.distributed as dist

from distrain.data.source import Source
from distrain.engine.forward import context
from distrain.engine.learner import Learner
from distrain.engine.results import Results
from distrain.engine.team import Team
from distrain.errors import InputError
from distrain.plan import MicroBatch, ceil_div
from distrain.runs.attempt import Attempt

HEADROOM = 0.1  # of the free memory, for longer rows and for fragmentation


def largest_that_fits(attempt: Attempt, team: Team, source: Source) -> int:
    """Cuts a worker's share into 1, 2, 4... equal parts, until a learner that is then thrown away can train on one."""
    share = min(attempt.micro_batch_size, source.rows)
    if team.device.type != "cuda":
        return attempt.micro_batch_size
    parts = 1
    while not _fits(attempt, team.device, source, size := ceil_div(share, parts)):
        if size == 1:
            raise InputError(
                "micro_batch_size: not even one row fits in the GPU's memory; try precision: bf16, or freeze"
            )
        parts *= 2
    agreed = torch.tensor(size, device=team.device)
    if team.size > 1:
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
    learner = Learner(replace(attempt, config=config), Team(device))
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    buckets = sum(each.nbytes for each in learner.task.parameters() if each.requires_grad)
    ballast = torch.empty(int(allowed * HEADROOM) + buckets, dtype=torch.uint8, device=device)
    where = MicroBatch(0, 0, 0, 0, size)
    for batch in source.read([where, where]):
        for turn in learner.turns:
            loss = learner.forward(batch, where, context(config, turn=turn.name), Results(config.task.name))
            if loss.objective is not None:
                loss.objective.backward()
            turn.stepper.optimizer.step()
    del ballast
