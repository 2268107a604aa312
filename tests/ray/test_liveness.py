"""Which silences cost a worker its place."""

from hypothesis import given
from hypothesis import strategies as st

from distrain.ray.workers.liveness import Finding, Silence


def first_verdict(host_takes, is_running):
    """Over ten minutes, with a host that answers after so many seconds, or never. Gives the verdict and its time."""
    silence, due = Silence(0.0), None
    for now in (tick / 4 for tick in range(2400)):
        if due is not None and now >= due:
            silence.on_answer(is_running, now)
            due = None
        finding = silence.judge(now)
        if finding is Finding.ASK_HOST:
            due = None if host_takes is None else now + host_takes
        elif finding is not Finding.NOTHING:
            return finding, now
    return None


@given(st.floats(0, 9))
def test_a_worker_that_runs_may_be_silent_for_any_time(host_takes):
    assert first_verdict(host_takes, is_running=True) is None


@given(st.floats(0, 9))
def test_a_stopped_worker_is_frozen_after_14_seconds(host_takes):
    assert first_verdict(host_takes, is_running=False) == (Finding.FROZEN, 14)


def test_a_host_that_does_not_answer_is_found_as_soon():
    assert first_verdict(None, is_running=True) == (Finding.HOST_IS_SILENT, 14)
