"""A mixture's arithmetic, against counting."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distrain.schedule.mixture import Mixture
from distrain.schedule.plan import Plan, Share

WEIGHTS = st.lists(st.integers(1, 40).map(lambda tenths: tenths / 10), min_size=1, max_size=6)


def plan_for(weights, rows, batch_size, accumulate=None, drop_last=False, epochs=4):
    shares = tuple(Share(str(number), 1, weight) for number, weight in enumerate(weights))
    return Plan(rows, batch_size, accumulate or {}, drop_last, epochs, shares=shares)


@given(WEIGHTS, st.integers(20, 300), st.integers(1, 20), st.sampled_from([{}, {0: 3}, {1: 2, 3: 5}]), st.booleans())
def test_every_step_is_in_proportion_and_each_source_is_drawn_without_gaps(weights, rows, size, accumulate, drop_last):
    plan, shares = plan_for(weights, rows, size, accumulate, drop_last), np.divide(weights, sum(weights))
    mixture, so_far = Mixture(plan), np.zeros(len(weights), int)
    sizes = {step.rows for step in plan.steps_from(0)}
    for step in plan.steps_from(0):
        sources, draws = mixture.locate(step.epoch, np.arange(step.start, step.stop))
        counts = np.bincount(sources, minlength=len(weights))
        assert np.all(abs(counts - shares * step.rows) < 1)
        for source, count in enumerate(counts):
            assert draws[sources == source].tolist() == list(range(so_far[source], so_far[source] + count))
        so_far += counts
        assert mixture.drawn(step.epoch, step.stop) == so_far.tolist()
        assert np.all(abs(so_far - shares * so_far.sum()) <= len(sizes))


def test_there_is_no_drift_after_a_billion_steps():
    drawn = Mixture(plan_for([0.67, 0.15, 0.045, 0.135], 8 * 10**6, 8, epochs=2000)).drawn(1000, 0)
    assert drawn == [5_360_000_000, 1_200_000_000, 360_000_000, 1_080_000_000]


def test_a_micro_batch_is_mixed_too():
    sources, _ = Mixture(plan_for([1, 3], 64, 16)).locate(0, np.arange(16))
    assert [piece.tolist().count(0) for piece in np.split(sources, 4)] == [1, 1, 1, 1]
