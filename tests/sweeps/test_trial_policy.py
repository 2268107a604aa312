"""Which validations a scheduler hears, and what its commands do, when workers crash and redo some."""

import math

from hypothesis import given
from hypothesis import strategies as st

from distrain.hub.messages import Decision
from distrain.ray.tune.trial_session import TrialSession
from distrain.ray.workers.hub_actor import PendingValidation
from distrain.sweeps.trial_policy import Action, Command, TrialPolicy

LENGTH = 9


def begun(last_reported=None, stop_at=None):
    policy = TrialPolicy(stop_at)
    policy.begin(LENGTH, last_reported)
    return policy


def actions(policy, *steps):
    return [policy.on_validation(step, stops_early=False) for step in steps]


def test_a_trial_that_crashes_while_it_waits_comes_back_to_the_same_question():
    assert actions(begun(2), 4, 4, 2, 4) == [Action.REPORT_AND_WAIT, Action.WAIT, Action.CONTINUE, Action.WAIT]


def test_a_trial_that_ends_anyway_waits_for_no_command():
    assert actions(begun(), LENGTH) == [begun().on_validation(2, stops_early=True)] == [Action.REPORT_AT_END]


def test_a_stop_from_an_earlier_start_is_carried_out_at_its_step():
    assert actions(begun(stop_at=4), 2, 4) == [Action.CONTINUE, Action.STOP]


@given(st.integers(0, LENGTH - 1), st.integers(1, LENGTH), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9))))
def test_whatever_crashes_the_scheduler_hears_each_new_step_once_and_its_stop_holds(known, stop_at, crashes):
    """A crash is the step at which it comes, and how many steps it loses."""
    policy, heard, step = begun(known or None), [], 0
    while True:
        step += 1
        [action] = actions(policy, step)
        if action in (Action.REPORT_AND_WAIT, Action.REPORT_AT_END):
            heard.append(step)
        stops = action is Action.STOP
        if action is Action.REPORT_AND_WAIT:
            stops = step >= stop_at
            policy.on_command(Command.STOP if stops else Command.CONTINUE)
        if crashes and crashes[0][0] == step:
            step = max(step - 1 - crashes.pop(0)[1], 0)
        elif stops or step == LENGTH:
            break
    assert step == max(stop_at, known + 1) and heard == list(range(known + 1, step + 1))


def session_with(command, mode="min"):
    session = TrialSession(mode)
    session.begin([], LENGTH, warmup=0)
    session.send(command)
    return session


def test_tune_hears_each_validation_once_and_nan_as_a_very_bad_score():
    session = session_with(Command.CONTINUE, "max")
    validation = PendingValidation(0, 2, 8, Decision({"f1": math.nan}, math.nan))
    assert [session.on_validation(validation, halted=False).stop for _ in range(2)] == ["", ""]
    heard = session.results.get_nowait()
    assert heard["score"] < -1e9 and heard["rows"] == 8 and session.results.empty()


def test_a_stop_outlasts_a_crash_before_the_checkpoint():
    session = session_with(Command.STOP)
    validations = [PendingValidation(0, step, step, Decision({}, 1.0)) for step in (4, 2, 4)]
    assert [bool(session.on_validation(each, halted=False).stop) for each in validations] == [True, False, True]


def test_a_pause_halts_the_workers_and_no_stop_can_reach_them_after_it():
    session = session_with(Command.PAUSE)
    decision = session.on_validation(PendingValidation(0, 4, 4, Decision({}, 1.0)), halted=False)
    assert (decision.halt, decision.stop, session.stoppable_at) == (True, "", None)
