"""The guard on plain numbers."""

import csv
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import TESTS, vectors
from spikekit import reading, verdicts

from distrain.config.sections.spike import Spike
from distrain.engine.optim.loss_scale import LossScale
from distrain.spikes.guard import Guard
from distrain.spikes.readings import Reading

CASES = vectors("spike")["cases"]
CALM = [reading(1.0)] * 40


def actions(readings, **options):
    return [verdict.action for verdict in verdicts(readings, **options)]


def curve(name):
    with open(TESTS / "curves" / f"{name}.csv") as file:
        rows = list(csv.DictReader(file))
    found = verdicts([reading(float(row["loss"]), float(row["grad_norm"])) for row in rows])
    return {int(row["step"]): verdict for row, verdict in zip(rows, found, strict=True) if verdict.action != "update"}


def numpy_limit(history, margin):
    q50, q90, q97 = np.quantile(history[-128:], [0.5, 0.9, 0.975])
    if min(history[-128:]) < 0:
        return max(q50 + 5 * (q90 - q50), q97 + (margin - 1) * abs(q97))
    return max(q50 * (q90 / q50) ** 3.5, margin * q97)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_running_mean_flags_what_lightning_does_less_its_defects(case):
    found = actions([reading(float(v)) for v in case["values"]], rule="running_mean", action="raise", **case["options"])
    assert [i for i, action in enumerate(found) if action == "raise"] == case.get("spikes_corrected", case["spikes"])


@given(
    seed=st.integers(0, 2**32),
    length=st.integers(32, 300),
    spread=st.floats(0.001, 2),
    shift=st.sampled_from([0, 0, -1, -30]),
    signal=st.sampled_from(["loss", "grad_norm"]),
)
def test_an_alarm_begins_just_past_the_limit_that_numpys_quantiles_give(seed, length, spread, shift, signal):
    losses, norms = np.random.default_rng(seed).lognormal(0, spread, (2, length)) + np.array([[shift], [0]])
    limit = numpy_limit(losses, 1.15) if signal == "loss" else numpy_limit(norms, 2)

    def judged(value):
        last = reading(value, 0.0) if signal == "loss" else reading(losses.min(), value)
        return verdicts([*map(reading, losses.tolist(), norms.tolist()), last], warmup=length)[-1]

    assert judged(limit - abs(limit) * 1e-9).action in ("update", "drift")
    alarm = judged(limit + abs(limit) * 1e-9).alarm
    assert (alarm.signal, alarm.limit) == (signal, pytest.approx(limit, rel=1e-10))


@pytest.mark.parametrize("options, calm", [({}, 32), ({"warmup": 5}, 5), ({"warmup": 500}, 500)])
def test_no_value_short_of_severe_is_an_alarm_until_the_warmup_is_over(options, calm):
    assert actions([*[reading(1.0)] * (calm - 1), reading(9.0)], **options)[-1] == "update"
    assert actions([*[reading(1.0)] * calm, reading(9.0)], **options)[-1] == "warn"


def test_a_median_of_zero_leaves_only_finiteness_to_check():
    assert actions([*[reading(0.0, 0.0)] * 40, reading(9.0, 9.0), reading(math.inf)])[40:] == ["update", "skip"]


def test_only_the_first_value_of_a_streak_enters_the_history():
    burst = [*map(reading, [50.0, 60.0, math.nan, 70.0, 80.0])]
    limit = verdicts([*CALM[:32], *burst, reading(1.0), reading(1e3)])[-1].alarm.limit
    assert limit == pytest.approx(numpy_limit([1.0] * 33 + [50.0], 1.15))


def test_the_ladder_clips_then_skips_then_probes_then_takes_the_new_level():
    expected = ["clip", "probe", *["skip"] * 5, *["probe", *["skip"] * 7] * 3, "level", *["update"] * 8]
    assert actions(CALM + [reading(500.0)] * 40)[40:] == expected


def test_under_running_mean_every_alarm_climbs_the_ladder():
    expected = ["clip", *["skip"] * 6, "probe", *["skip"] * 23, "level", *["update"] * 8]
    assert actions(CALM + [reading(5.0)] * 40, rule="running_mean")[40:] == expected


@pytest.mark.parametrize(
    "start, level, mild, severe",
    [
        (100.0, 0.01, 900.0, 1100.0),
        (1.0, 1e-9, 25.0, 40.0),
        (0.01, 0.01, 20.0, 40.0),
        (1e-6, 1e-8, 1e-3, 1e-2),
        (0.0, 1.0, 25.0, 40.0),
        (0.0, -50.0, 300.0, 500.0),
        (-100.0, -100.0, 700.0, 900.0),
    ],
    ids=["large", "near zero", "fine-tuning", "tiny", "from 0 up", "from 0 down", "negative"],
)
def test_only_a_loss_far_worse_than_any_that_training_explains_is_skipped(start, level, mild, severe):
    history = [reading(start)] * 8 + [reading(level)] * 140
    assert actions(history + [reading(mild)] * 10)[-10:] == ["warn"] * 10
    assert actions(history + [reading(severe)] * 3)[-3:] == ["clip", "probe", "skip"]


def test_one_bad_batch_among_the_first_does_not_set_the_scale():
    assert actions([reading(1e6), *CALM * 4, *[reading(500.0)] * 3])[-1] == "skip"


def test_after_a_rise_of_the_learning_rate_a_loss_may_go_ten_times_as_far():
    restarted = [*CALM, reading(1.0, rate=1.0)]
    assert set(actions(restarted + [reading(200.0, 1e4, rate=1.0)] * 20)[-20:]) == {"warn"}
    assert actions(restarted + [reading(400.0, rate=1.0)] * 3)[-1] == "skip"


def test_a_gradient_is_clipped_only_if_it_is_outsize_for_its_loss():
    assert actions([*CALM, reading(20.0, 50.0)])[-1] == "warn"
    assert actions([*CALM, reading(1.2, 50.0), reading(1.0, 50.0)])[-2:] == ["clip"] * 2


def test_a_stored_guard_that_knows_no_start_goes_by_its_history():
    first, second = Guard(Spike()), Guard(Spike())
    for step, each in enumerate(CALM):
        first.judge(step, each)
    kept = ("rule", "history", "drift", "streak", "finite_alarms", "non_finite", "rollbacks")
    second.load_state_dict({name: first.state_dict()[name] for name in kept})
    found = [second.judge(step, reading(loss)).action for step, loss in enumerate([5.0, 5.0, 500.0], start=40)]
    assert found == ["warn", "warn", "skip"]


@pytest.mark.parametrize("action", ["recover", "skip", "warn", "raise"])
@pytest.mark.parametrize("rule", ["quantile", "running_mean"])
def test_no_action_applies_a_non_finite_update_or_skips_for_ever(rule, action):
    broken = verdicts(CALM + [reading(math.nan), reading(1.0, math.inf)] * 16, rule=rule, action=action)[40:]
    assert not any(verdict.applies for verdict in broken)
    assert [verdict.action == "stop" for verdict in broken] == [False] * 31 + [True]
    assert actions(CALM + [reading(5.0)] * 34, rule=rule, action=action)[-3:] == ["level", "update", "update"]


def test_alternating_high_and_non_finite_losses_still_reach_the_new_level():
    assert "level" in actions(CALM + [reading(5.0), reading(math.nan)] * 32)


def test_one_workers_vote_is_enough_and_a_worker_with_no_rows_abstains():
    guard = Guard(Spike(rule="running_mean", action="skip"), workers=3)
    for step in range(5):
        assert guard.judge(step, Reading(34.0, 1.0, 3, [1.0, 100.0, 1.0], [1, 1, 1])).applies
    assert guard.judge(5, Reading(1.0, 1.0, 1, [1.0, 0.0, 0.0], [1, 0, 0])).applies
    verdict = guard.judge(6, Reading(35.0, 1.0, 3, [1.0, 100.0, 4.0], [1, 1, 1]))
    assert (verdict.action, verdict.alarm) == ("skip", ("loss", 4.0, 3.0, 2))


@pytest.mark.parametrize("mode, sign", [("min", 1), ("max", -1)])
def test_of_several_workers_that_vote_the_one_with_the_worst_loss_is_named(mode, sign):
    guard = Guard(Spike(rule="running_mean", mode=mode), workers=3)
    guard.judge(0, Reading(1.0, 1.0, 3, [1.0, 1.0, 1.0], [1, 1, 1]))
    alarm = guard.judge(1, Reading(sign * 40.0, 1.0, 3, [sign * 10.0, sign * 90.0, sign * 20.0], [1, 1, 1])).alarm
    assert (alarm.worker, alarm.value) == (1, sign * 90.0)


def test_after_a_resize_every_worker_has_the_first_ones_history():
    options = Spike(rule="running_mean", action="skip")
    before, after = Guard(options, workers=2), Guard(options, workers=3)
    before.judge(0, Reading(50.5, 1.0, 2, [1.0, 100.0], [1, 1]))
    after.load_state_dict(before.state_dict())
    assert after.judge(1, Reading(2.0, 1.0, 3, [1.0, 4.0, 1.0], [1, 1, 1])).alarm == ("loss", 4.0, 3.0, 1)


@given(seed=st.integers(0, 2**32), cut=st.integers(0, 399), rule=st.sampled_from(["quantile", "running_mean"]))
def test_a_guard_restored_at_any_step_gives_the_verdicts_of_an_unbroken_one(seed, cut, rule):
    generator = np.random.default_rng(seed)
    levels = np.repeat(generator.choice([1, 1, 1, 1.3, 9, 900, math.nan], 20), 20)
    losses, norms = (levels * generator.lognormal(0, 0.1, (2, 400))).tolist()
    rows, rates = generator.choice([8, 8, 8, 1], 400), np.repeat(generator.choice([0.1, 1], 10), 40)
    readings = list(map(reading, losses, norms, rows.tolist(), rates.tolist()))
    first, second = Guard(Spike(rule=rule)), Guard(Spike(rule=rule))
    found = [first.judge(step, readings[step]) for step in range(cut)]
    second.load_state_dict(first.state_dict())
    found += [second.judge(step, readings[step]) for step in range(cut, 400)]
    assert repr(found) == repr(verdicts(readings, rule=rule))  # as text, since NaN is not equal to itself


def test_rollbacks_leave_the_budget_after_a_thousand_steps():
    guard = Guard(Spike())
    assert [guard.count_rollback(step) for step in (100, 600, 1100, 1599)] == [False, False, False, True]


def test_the_healthy_curve_loses_no_step_and_draws_no_warning():
    assert {verdict.action for verdict in curve("gpt2_llmc").values()} <= {"warn", "clip"}


def test_spikes_in_the_norm_that_leave_the_loss_unharmed_lose_no_step_and_the_worst_is_clipped():
    found = curve("gpt2_gradspikes")
    assert all(verdict.applies for verdict in found.values())
    spikes = [found[step] for step in (10822, 10868, 10959)]
    assert [spike.alarm.signal for spike in spikes] == ["grad_norm"] * 3
    assert [step for step, verdict in found.items() if verdict.action == "clip"] == [10822]


def test_bumps_that_heal_themselves_cost_no_step_and_draw_no_probe_or_warning():
    found = curve("gpt2large_spikes").values()
    assert found and all(verdict.action in ("warn", "clip") and not verdict.doubt for verdict in found)


def test_the_unstable_curve_draws_a_warning_of_slow_divergence():
    warnings = [step for step, verdict in curve("gpt2large_unstable").items() if verdict.action == "drift"]
    assert warnings and 400 < warnings[0] < 1000


@pytest.mark.parametrize("level", [1.0, -1.0])
def test_a_loss_that_creeps_up_warns_once_and_skips_nothing(level):
    found = actions([reading(level + max(step - 200, 0) / 2000) for step in range(1500)])
    assert sorted(set(found)) == ["drift", "update"] and found.count("drift") == 1
    assert 700 < found.index("drift") <= 700 + 16 + 32  # a quarter up at 700; the median lags, and checks are spaced


def test_the_loss_scale_follows_torchs_scaler():
    theirs, ours, weight = torch.amp.GradScaler("cpu"), LossScale(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    theirs.scale(weight)
    for step in range(2020):
        norm = math.inf if step in (0, 1, 7, 2015) else 1.0
        weight.grad = torch.tensor([norm])
        theirs.step(optimizer)
        theirs.update()
        assert (ours.overflowed(1.0, norm, 1.0), ours.scale) == (norm == math.inf, theirs.get_scale())
