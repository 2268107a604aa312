"""Where a run's time went."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrain.runs.time_spent import TimeSpent

SECONDS = st.floats(0, 1e6)


@given(SECONDS, SECONDS, SECONDS, st.floats(1, 1e6), st.floats(0, 1))
def test_going_back_to_a_checkpoint_loses_no_second(training, data, saving, healing, kept):
    reached = training + data + saving
    after = TimeSpent(data=data, saving=saving, healing=healing).going_back(reached, reached * kept)
    shares = after.with_training(reached * kept)
    assert sum(shares.values()) == pytest.approx(reached + healing)
    assert (shares["training"], shares["redone"]) == pytest.approx((training * kept, reached * (1 - kept)), abs=1e-6)
