"""Documents, and reading a config's steps as workers would."""

import numpy as np
from tablekit import cache_of, plain

from distrain import data
from distrain.runs.attempt import plan_of
from distrain.schedule.plan import deal, whole_set


def documents(count, longest=40, first=1):
    """A token is 100 times its document's number, plus its place in it."""
    lengths = np.random.default_rng(first).integers(1, longest + 1, count).tolist()
    return [[100 * number + place for place in range(length)] for number, length in enumerate(lengths, first)]


def steps_of(config, workers=1, first=0, count=None, size=None):
    """Each step's micro-batches, in order, with every worker reading its own from a source of its own."""
    found = {}
    for rank in range(workers):
        source = data.open_train(config, cache_of(config))
        plan = plan_of(config, source.extent)
        steps = list(plan.steps_from(first))[:count]
        own_size = size or -(-config.batch_total // workers)
        parts = [part for step in steps for part in deal(step, own_size, rank, workers, plan.buckets)]
        for part, batch in zip(parts, source.read(parts), strict=True):
            found.setdefault(part.step, {})[part.part] = plain(batch)
    return [[batch for _, batch in sorted(parts.items())] for _, parts in sorted(found.items())]


def validation_batches(config, name=None):
    source = data.open_valid(config, cache_of(config))[name]
    return list(map(plain, source.read(deal(whole_set(source.rows), config.batch_total, 0, 1, source.extent.buckets))))


def values(batches, name="id"):
    return [value for batch in batches for value in batch[name]]


def unpadded(batches, name="tokens"):
    return [row[:length] for row, length in zip(values(batches, name), values(batches, f"{name}_length"), strict=True)]


def joined(lists):
    return [item for each in lists for item in each]
