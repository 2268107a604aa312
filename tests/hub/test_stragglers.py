"""Who is named as slow."""

from hypothesis import given
from hypothesis import strategies as st

from distrain.hub.messages import OwnTime
from distrain.hub.stragglers import Stragglers


def watch(windows, step_seconds=1.0):
    """Each window has ten steps, and gives each worker's own seconds for one of them."""
    stragglers = Stragglers()
    for number, seconds in enumerate([windows[0], *windows]):
        times = [OwnTime(f"host{rank}", 10 * own, 10) for rank, own in enumerate(seconds)]
        stragglers.add(times, 10 * number, 10 * number * step_seconds)
    return stragglers.slow


def test_a_worker_that_is_slow_for_five_windows_is_named_until_it_has_kept_up_as_long():
    slow, even = [0.25, 0.5, 0.25], [0.25] * 3
    assert watch([slow] * 4) is None
    assert watch([slow] * 5) == watch([slow] * 5 + [even] * 4) == (1, "host1", 2.0)
    assert watch([slow] * 5 + [even] * 5) is None


def test_nobody_is_named_who_is_slow_by_turns_or_holds_nobody_up_or_is_alone():
    assert watch([[0.2, 0.6], [0.6, 0.2]] * 10) is None
    assert watch([[0.01, 0.05]] * 10) is None
    assert watch([[0.9]] * 10) is None


@given(st.lists(st.lists(st.floats(0.5, 0.64), min_size=4, max_size=4), min_size=5, max_size=12))
def test_ordinary_noise_names_nobody(windows):
    assert watch(windows) is None
