"""What each action does to a run, and what the run says of it."""

import json
import math

import numpy as np
import pytest
from kit import vectors
from spikekit import IN_ORDER, alarms, assert_equal, gauge, held_updates, regression, skipped_steps, use, witnessed

from distrain.cli.commands import show
from distrain.errors import InputError, SpikeError

NAN = math.nan
RAISING = ("defaults", "flagged values leave the reference alone", "non-finite, finite_only", "negative mean")


@pytest.mark.parametrize("action, updates", [("warn", 49), ("skip", 47), ("recover", 48)])
def test_each_action_applies_only_the_updates_that_it_should(tmp_path, action, updates):
    run = gauge(tmp_path, 50, v={(40, 41): 900, 45: NAN}, spike={"action": action}).train()
    assert (held_updates(run), run.updates, run.skipped) == (updates, updates, 50 - updates)
    assert [event["step"] for event in alarms(run)] == [40, 41, 45]


@pytest.mark.parametrize("action, spoil", [("skip", 1e3), ("recover", NAN)])
def test_a_skipped_step_leaves_weights_buffers_and_adam_as_they_were(tmp_path, action, spoil):
    watch = [use("Witness", at=[40, 41, 42])]
    project = regression(tmp_path, 16 * 42, lambda x, y: (x[640].fill(spoil), y[640:641].fill(spoil)), callbacks=watch)
    run = project.train("task.norm=true", f"spike.action={action}")
    before, skipped, after = (witnessed(project, step) for step in (40, 41, 42))
    assert_equal(skipped, before)
    assert after["moments"][0]["step"] == after["weights"]["net.1.num_batches_tracked"] == run.updates == 41


def test_gradients_that_are_never_finite_end_the_run_and_are_named(tmp_path):
    project = gauge(tmp_path, 100, g={range(1, 101): NAN})
    with pytest.raises(SpikeError, match="32 steps in a row") as raised:
        project.train()
    assert "step 32: gradient norm is not finite (worst loss on worker 0; row 31)" in str(raised.value)
    run = project.open()
    assert (run.status, run.reason, run.step, run.updates, held_updates(run)) == ("failed", "diverged", 32, 0, 0)


def test_raise_saves_with_the_step_skipped_and_a_resume_goes_on_after_it(tmp_path):
    project = gauge(tmp_path, 60, v={50: 9}, spike={"action": "raise"})
    with pytest.raises(SpikeError, match=r"step 50: loss 9 is past its limit of 1\.15"):
        project.train()
    run = project.open()
    assert (run.status, run.latest.step, held_updates(run)) == ("failed", 50, 49)
    run = project.train()
    assert (run.status, run.step, run.skipped, held_updates(run)) == ("finished", 60, 1, 59)
    assert [(skip["step"], skip["epoch"], skip["rows"]) for skip in project.skips()] == [(49, 0, [48]), (50, 0, [49])]


@pytest.mark.parametrize(
    "case", [c for c in vectors("spike")["cases"] if c["name"] in RAISING], ids=lambda c: c["name"]
)
def test_the_skip_file_grows_over_resumes_as_lightnings_does(tmp_path, case):
    values = dict(enumerate(map(float, case["values"]), start=1))
    project = gauge(
        tmp_path, len(values), v=values, spike={"rule": "running_mean", "action": "raise"} | case["options"]
    )
    for spike in case["spikes"]:
        with pytest.raises(SpikeError, match=f"step {spike + 1}:"):
            project.train()
    assert project.train().status == "finished"
    assert [step - 1 for step in skipped_steps(project)] == case["skip"]


def test_a_spike_at_the_first_step_records_no_step_before_it(tmp_path):
    project = gauge(tmp_path, 3, v={1: NAN}, spike={"action": "raise"})
    with pytest.raises(SpikeError):
        project.train()
    assert skipped_steps(project) == [1]


def test_without_finite_only_a_nan_is_skipped_and_does_not_end_the_run(tmp_path):
    run = gauge(
        tmp_path, 6, v={3: NAN}, spike={"rule": "running_mean", "action": "raise", "finite_only": False}
    ).train()
    assert (run.status, held_updates(run), [event["kind"] for event in run.events]) == ("finished", 5, ["quiet_skip"])


@pytest.mark.parametrize(
    "given, written", [("bare.json", "bare.json"), ("a/b/c.json", "a/b/c.json"), ("a/b", "a/b/skip_batches.json")]
)
def test_exclude_batches_path_gets_a_copy_of_the_skip_file(tmp_path, given, written):
    project = gauge(tmp_path, 5, v={3: NAN}, spike={"exclude_batches_path": given})
    project.train()
    assert json.loads((tmp_path / written).read_text()) == project.skips()
    assert skipped_steps(project) == [3]


def test_a_run_may_not_overwrite_the_list_that_it_excludes(tmp_path):
    (tmp_path / "skip_batches.json").write_text('[{"rows": [2]}]')
    project = gauge(tmp_path, 5, data=IN_ORDER | {"exclude": "skip_batches.json"}, spike={"exclude_batches_path": "."})
    with pytest.raises(InputError, match=r"data\.exclude.*would overwrite"):
        project.train()
    assert (tmp_path / "skip_batches.json").read_text() == '[{"rows": [2]}]'


def test_another_run_that_excludes_the_skipped_rows_meets_no_spike(tmp_path):
    project = gauge(tmp_path, 100, v={(14, 77): NAN}, batch_size=4, data={"train": "t.parquet"})
    first = project.train()
    rows = {row for skip in project.skips() for row in skip["rows"]}
    assert first.skipped == 2 and {13, 76} < rows and len(rows) == 8
    second = project.train(f"dir={tmp_path / 'second'}", "seed=1", f"data.exclude={project.dir / 'skip_batches.json'}")
    assert (second.step, second.skipped, second.events) == (23, 0, [])


def test_an_option_of_the_other_rule_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"spike\.rtol.*running_mean"):
        gauge(tmp_path, 5, spike={"rtol": 3}).train()


def test_the_console_and_show_explain_each_event(tmp_path, capsys):
    project = gauge(tmp_path, 4 * 70, g={range(157, 161): 50}, v={range(177, 181): NAN}, hurt=[55], batch_size=4)
    project.train()
    console = capsys.readouterr().out
    show(str(project.dir))
    shown = capsys.readouterr().out
    assert "step 40: gradient norm 50 is past its limit of 2 (worst loss on worker 0; rows 156 to 159): upd" in console
    assert "step 45: loss is not finite (worst loss on worker 0; rows 176 to 179): skipped" in console
    for said in (console, shown):
        assert "step 57: loss 1001 is past its limit of 1.15 (worst loss on worker 0; rows 224 to 227): skipped" in said
        assert "step 57: 2 alarms in a row, and a known batch fails too: the weights are damaged; rolled back" in said
        assert "68 updates, 2 skipped, 1 rollback" in said


def test_slow_divergence_is_warned_of_and_changes_nothing(tmp_path, capsys):
    run = gauge(tmp_path, 450, v=dict(enumerate(1 + np.arange(320) / 800, start=131))).train()
    assert [event["kind"] for event in run.events] == ["drift"] and held_updates(run) == 450
    assert "may be diverging slowly: over the last 32 steps, the median loss" in capsys.readouterr().out
