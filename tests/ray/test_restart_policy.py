"""When workers are replaced, when they are restarted and when a run ends, decided with no Ray."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrain.errors import RunFailed
from distrain.ray.workers.restart_policy import End, Exit, GroupStatus, Restart, RestartPolicy, Verdict, fill_ranks
from distrain.runs.outcome import Outcome

FINISHED, INTERRUPTED = Outcome("finished"), Outcome("interrupted")


def begun(max_failures=2):
    policy = RestartPolicy(max_failures)
    policy.begin()
    return policy


def lose(policy, saved=False, halted=False, replaceable=True):
    action = policy.after_loss("worker 1 died", saved=saved, halted=halted, replaceable=replaceable)
    policy.begin()
    return action


@pytest.mark.processes
def test_the_policy_needs_neither_ray_nor_torch():
    code = "import sys; sys.modules.update(ray=None, torch=None); import distrain.ray.workers.restart_policy"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (GroupStatus(2), Verdict.RUNNING),
        (GroupStatus(2, all_started=False), Verdict.RUNNING),
        (GroupStatus(2, halting=True), Verdict.RUNNING),
        (GroupStatus(2, halting=True, all_started=False), Verdict.CANCELLED),
        (GroupStatus(2, {0: Exit.RETURNED}), Verdict.RUNNING),
        (GroupStatus(2, {1: Exit.RETURNED, 0: Exit.RETURNED}), Verdict.RETURNED),
        (GroupStatus(2, hung=True), Verdict.LOST),
        (GroupStatus(2, broken=True), Verdict.LOST),
        (GroupStatus(2, {0: Exit.LOST_PEER}), Verdict.LOST),
        (GroupStatus(2, {1: Exit.DEVICE_FAULT}), Verdict.LOST),
        (GroupStatus(2, {0: Exit.RETURNED, 1: Exit.LOST_PEER}), Verdict.LOST),
        (GroupStatus(2, {1: Exit.LOST_PEER, 0: Exit.RAISED}), Verdict.LOST),
        (GroupStatus(2, {0: Exit.RAISED}), Verdict.RAISED),
        (GroupStatus(2, {1: Exit.RAISED, 0: Exit.LOST_PEER}, broken=True), Verdict.RAISED),
    ],
)
def test_an_attempt_ends_by_the_first_thing_that_went_wrong(status, verdict):
    assert begun().on_status(status, now=0) is verdict


def test_after_an_exception_worker_0_has_three_seconds_to_finish_a_checkpoint():
    policy, status = begun(), GroupStatus(2, {1: Exit.RAISED}, hung=True)
    assert [policy.on_status(status, now) for now in (0, 3, 3.1)] == [Verdict.RUNNING, Verdict.RUNNING, Verdict.RAISED]


@given(st.lists(st.sampled_from(Exit), max_size=4), st.booleans(), st.booleans())
def test_an_attempt_in_trouble_never_runs_on_and_never_counts_as_returned(exits, hung, broken):
    policy, status = (
        begun(),
        GroupStatus(4, dict(zip((3, 2, 1, 0), exits, strict=False)), True, False, hung, broken),
    )
    policy.on_status(status, now=0)
    in_trouble = hung or broken or any(each is not Exit.RETURNED for each in exits)
    assert (policy.on_status(status, now=60) in (Verdict.LOST, Verdict.RAISED)) == in_trouble


def test_an_exception_is_not_retried_and_only_healthy_workers_are_kept():
    failed = Outcome("failed", "KeyError")
    assert begun().after_outcome(failed, healthy=False) == End(failed, keep_workers=False)
    assert begun().after_outcome(FINISHED, healthy=True) == End(FINISHED, keep_workers=True)
    assert begun().after_outcome(INTERRUPTED, healthy=True) == End(INTERRUPTED, keep_workers=True)


@pytest.mark.parametrize("replaceable", [True, False])
def test_lost_workers_restart_in_place_if_they_can(replaceable):
    policy = begun()
    warning = "worker 1 died; restarting from the last checkpoint (failure 1 of 2 allowed)"
    assert lose(policy, replaceable=replaceable) == Restart(in_place=replaceable, warning=warning)
    assert policy.restart_reason == "worker 1 died"


def test_a_spent_budget_fails_the_run_with_the_cause_and_the_count():
    policy = begun(max_failures=1)
    lose(policy)
    end = lose(policy)
    assert (end.outcome.status, end.outcome.reason, end.outcome.error) == ("failed", "worker 1 died", RunFailed)
    assert "2 failures in a row with no progress" in end.outcome.message and not end.keep_workers


def test_a_loss_during_a_halt_is_an_interruption_even_with_no_failure_allowed():
    assert lose(begun(max_failures=0), halted=True) == End(INTERRUPTED, keep_workers=False)


@given(st.integers(0, 4), st.text("LSD", max_size=20))
def test_a_run_fails_just_when_too_many_losses_come_in_a_row(max_failures, story):
    """L is a loss, S a loss after a new checkpoint, and D a restart for a drain."""
    policy = begun(max_failures=max_failures)
    for length, event in enumerate(story, 1):
        if event == "D":
            policy.on_drain(["a"])
            action = policy.after_outcome(INTERRUPTED, healthy=True)
            policy.begin()
        else:
            action = lose(policy, saved=event == "S")
        spent = story[:length].endswith(("L" * (max_failures + 1), "S" + "L" * max_failures))
        assert isinstance(action, End) == spent
        if spent:
            break


def test_a_drain_moves_the_run_to_a_new_group_and_is_no_failure():
    policy = begun(max_failures=0)
    policy.on_drain({"b", "a"})
    assert policy.after_outcome(INTERRUPTED, healthy=True) == Restart(in_place=False)
    policy.begin()
    assert (policy.restart_reason, policy.planned_restart) == ("a, b had notice to drain", "")


def test_a_run_that_ends_before_it_has_moved_is_over_and_leaves_the_draining_host():
    policy = begun()
    policy.on_drain(["a"])
    assert policy.after_outcome(FINISHED, healthy=True) == End(FINISHED, keep_workers=False)


def test_a_run_that_grows_from_a_checkpoint_keeps_its_workers_and_is_no_failure():
    policy = begun(max_failures=0)
    policy.on_room(3)
    assert policy.after_outcome(INTERRUPTED, healthy=True) == Restart(in_place=True)
    assert policy.restart_reason == "there is now room for 3 workers"


@given(st.integers(0, 3), st.lists(st.booleans(), min_size=1, max_size=12))
def test_healing_is_given_up_just_when_too_many_breaks_come_with_no_step_between(max_failures, has_stepped):
    policy, step, in_a_row = begun(max_failures), 0, 0
    for stepped in has_stepped:
        step, in_a_row = step + stepped, 1 if stepped else in_a_row + 1
        assert policy.may_heal(step) == (in_a_row <= max_failures)


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.integers(0, 6), st.integers(1, 6))
def test_survivors_keep_their_order_and_where_all_are_replaced_their_ranks(lives, ready, fewest):
    present = [rank if alive else None for rank, alive in enumerate(lives)]
    members = fill_ranks(present, ["new"] * ready, fewest)
    size = min(sum(lives) + ready, len(lives))
    if size < fewest:
        assert members is None
        return
    assert len(members) == size
    assert [each for each in members if each != "new"] == [each for each in present if each is not None]
    assert size < len(lives) or all(each in (rank, "new") for rank, each in enumerate(members))
