"""The first step's probe: before a split step is taken, see that its loss does not depend on how it is split."""

from distrain.data.source import Source
from distrain.engine.parallel.strategy import Strategy
from distrain.engine.split_probe.comparison import Comparison, compare
from distrain.engine.split_probe.same_rows import require_same_rows
from distrain.errors import InputError
from distrain.runs.attempt import Attempt
from distrain.schedule.plan import cut
from distrain.task import Task

MAX_ROWS = 8


def probe_first_step(attempt: Attempt, strategy: Strategy, task: Task, source: Source) -> str | None:
    """A collective. Refuses a task whose objective the cluster would decide. Returns what there is to say, if any."""
    plan, size, world = attempt.plan, attempt.micro_batch_size, strategy.world
    first = cut(plan.step(0), size, plan.buckets)[0]
    piece_rows = first.rows if plan.buckets else size
    require_same_rows(attempt.config.data, world, source, min(piece_rows, plan.epoch_rows, MAX_ROWS))
    largest_step = plan.batch_size * max([1, *plan.accumulate.values()])
    if not plan.buckets:
        largest_step = min(largest_step, plan.epoch_rows)
    if size >= largest_step and not (plan.buckets and largest_step > plan.batch_size):
        return None
    found, sharded = None, strategy.sharded_trial()
    if world.is_rank_zero or sharded:
        rows = min(largest_step, plan.epoch_rows, 2 * piece_rows, MAX_ROWS)  # more might not fit in memory
        found = tuple(compare(task, attempt.config, source, world.device, rows, attempt.curve_steps, True, sharded))
    return _verdict(Comparison(*world.share(found)), size, attempt.micro_batch_size_is_set, attempt.config.exact)


def _verdict(found: Comparison, size: int, is_set: bool, exact: bool) -> str | None:
    if exact and found.memory:
        raise InputError(
            f"exact: each forward pass changes {found.memory}, and the next depends on it, so the result would follow "
            "the workers. Keep it in a buffer, or work it out from ctx.step"
        )
    if found.difference and is_set:
        return f"the loss depends on micro_batch_size, which is {size}: {found.difference}"
    if found.difference:
        decider = "it is not that of the whole batch" if exact else "the cluster would decide what is learned"
        raise InputError(
            f"the loss depends on how a step is split, so {decider}: "
            f"{found.difference}\nTo train on it as it is, with the same result on any workers, set "
            f"micro_batch_size, such as to {size}."
        )
    if is_set or exact:
        return None
    repeat = f"micro_batch_size: {size} repeats this run on any number of workers"
    if found.statistics:
        repeat += ", apart from what its buffers keep of worker 0's micro-batches"
    if found.obstacle:
        return f"it could not be told whether the loss depends on how a step is split, as {found.obstacle}; {repeat}"
    varying = [*found.noise, *found.statistics]
    return f"the result follows the split of a step, as {' and '.join(varying)}; {repeat}" if varying else None
