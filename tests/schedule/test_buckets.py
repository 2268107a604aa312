"""Batches by a budget, against the lengths themselves."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distrain.schedule.buckets import Histogram, form_buckets
from distrain.schedule.plan import Plan, deal
from distrain.schedule.progress import Position, counters

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=200).map(np.array)


def buckets_for(total, *lengths, passes=None):
    histograms = [Histogram(*np.unique(each, return_counts=True)) for each in lengths]
    return form_buckets(total, histograms, passes or [1] * len(lengths), seed=1)


def rows_at(buckets, lengths, epoch, start, stop):
    """If each bucket took its rows in stored order."""
    owners = buckets.bucket_of(lengths)
    streams, draws = buckets.locate(epoch, np.arange(start, stop))
    members = {stream: np.flatnonzero(owners == stream) for stream in set(streams.tolist())}
    return [members[stream][draw % len(members[stream])] for stream, draw in zip(streams, draws, strict=True)]


@given(LENGTHS, st.integers(60, 500), st.integers(1, 3), st.integers(1, 4), st.integers(1, 300))
def test_each_row_comes_once_within_both_budgets_on_any_workers(lengths, total, factor, workers, size):
    buckets = buckets_for(total, lengths)
    plan = Plan(len(lengths), total, {1: factor}, epochs=2, buckets=buckets)
    seen = {0: [], 1: []}
    for step in plan.steps_from(0):
        assert plan.step(step.index) == step
        parts = sorted(part for rank in range(workers) for part in deal(step, size, rank, workers, buckets))
        assert parts == deal(step, size, 0, 1, buckets)
        for part in parts:
            rows = rows_at(buckets, lengths, step.epoch, part.start, part.stop)
            assert len(rows) == 1 or len(rows) * lengths[rows].max() <= min(size, total)
            seen[step.epoch] += rows
        if plan.factor(step.epoch) == 1:
            assert step.rows * lengths[seen[step.epoch][-step.rows :]].max() <= total
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(len(lengths)))
    assert step.index + 1 == plan.length == buckets.batches + -(-buckets.batches // factor)


def test_the_counters_count_batches():
    buckets = buckets_for(100, np.arange(1, 51))
    plan = Plan(50, 100, {0: 2}, epochs=2, buckets=buckets)
    step = plan.step(plan.steps_in(0) + 2)
    batch = counters(plan, Position(step.index + 1, step.epoch, step.stop))["batch"]
    assert (batch["current"]["completed"], batch["total"]["completed"]) == (6, buckets.batches + 6)


@given(LENGTHS, LENGTHS, st.floats(0.2, 5))
def test_a_mixtures_sources_are_drawn_without_gaps_and_counted(one, other, passes):
    buckets = buckets_for(120, one, other, passes=[1, passes])
    streams, draws = np.concatenate([buckets.locate(epoch, np.arange(buckets.rows)) for epoch in (0, 1)], axis=1)
    for stream in set(streams.tolist()):
        assert draws[streams == stream].tolist() == list(range((streams == stream).sum()))
    for batch in range(buckets.batches + 1):
        place = buckets.edge(1, batch)
        assert buckets.drawn(1, place) == np.bincount(streams[: buckets.rows + place] % 2, minlength=2).tolist()


def test_little_is_padding_for_lengths_spread_as_in_speech():
    lengths = np.random.default_rng(0).lognormal(6.5, 0.6, 5000).clip(100, 3500).astype(int)
    buckets = buckets_for(20_000, lengths)
    steps = Plan(5000, 20_000, {}, epochs=1, buckets=buckets).steps_from(0)
    padded = sum(step.rows * lengths[rows_at(buckets, lengths, 0, step.start, step.stop)].max() for step in steps)
    assert 1 - lengths.sum() / padded < 0.1
    assert lengths.sum() / (buckets.batches * 20_000) > 0.85
