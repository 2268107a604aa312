"""A stop, a checkpoint, a validation or the run's end that comes between damage and its rollback."""

import contextlib
import math

import pytest
from kit import assert_same_run, series
from spikekit import IN_ORDER, gauge, held_updates, rollbacks, through_crashes, until_crash, use

from distrain.checkpoint.store import Checkpoint
from distrain.errors import SpikeError

OFTEN = {"snapshot_every": 20}
VALIDATED = IN_ORDER | {"valid": "v.parquet"}


def until_preempted(project):
    with contextlib.suppress(SystemExit, KeyboardInterrupt):
        project.train()
    assert project.open().status == "interrupted"
    return project.open()


@pytest.mark.parametrize("by", [1000, math.nan])
@pytest.mark.parametrize("signal_at", [64, 65], ids=["before any alarm", "after the first"])
def test_a_signal_after_grave_damage_saves_sound_weights(tmp_path, signal_at, by):
    project = gauge(tmp_path, 80, hurt=[65], by=by, preempt=[signal_at], spike=OFTEN)
    stopped = until_preempted(project)
    assert (rollbacks(stopped), stopped.weights("latest")["harm"]) == ([(signal_at + 1, 60)], 0)
    run = project.train()
    assert (run.status, held_updates(run), run.weights()["harm"]) == ("finished", 60 + 80 - (signal_at + 1), 0)


@pytest.mark.parametrize("trouble", [{"hurt": [65], "by": 2}, {"v": {range(66, 76): 900}}], ids=["a dent", "bad data"])
def test_a_signal_in_a_streak_that_may_yet_pass_resumes_exactly(tmp_path, trouble):
    calm = gauge(tmp_path / "calm", 80, **trouble, spike=OFTEN).train()
    hit = gauge(tmp_path / "hit", 80, **trouble, preempt=[68], spike=OFTEN)
    until_preempted(hit)
    assert_same_run(calm, hit.train())


@pytest.mark.parametrize("by, saved", [(1000, 65), (1000, 66), (math.nan, 65), (2, 70)])
@pytest.mark.slow
def test_a_kill_after_the_first_checkpoint_of_damaged_weights_resumes_exactly(tmp_path, by, saved):
    calm = gauge(tmp_path / "calm", 80, hurt=[65], by=by, spike=OFTEN).train()
    hit = gauge(tmp_path / "hit", 80, hurt=[65], by=by, crash=[saved + 1], spike=OFTEN, checkpoint={"every": saved})
    assert_same_run(calm, through_crashes(hit))
    assert calm.rollbacks == 1 and calm.weights()["harm"] == 0


def test_a_relapse_after_a_restart_finds_the_older_snapshot(tmp_path):
    project = gauge(tmp_path, 90, hurt=[65, 80], crash=[71], spike=OFTEN, checkpoint={"every": 70})
    assert rollbacks(through_crashes(project)) == [(67, 60), (82, 32)]


@pytest.mark.parametrize("by", [1000, math.nan])
@pytest.mark.parametrize("at", [69, 70])
def test_damage_from_the_last_updates_is_taken_back(tmp_path, at, by):
    run = gauge(tmp_path, 70, hurt=[at], by=by, spike=OFTEN).train()
    assert (run.status, rollbacks(run), held_updates(run), run.weights()["harm"]) == ("finished", [(70, 60)], 60, 0)


@pytest.mark.parametrize("at, by", [(70, 1000), (69, 1000), (66, 2)])
def test_a_validation_does_not_score_damaged_weights_or_spend_patience_on_them(tmp_path, at, by):
    project = gauge(tmp_path, 80, hurt=[at], by=by, data=VALIDATED, validate={"every": 35}, spike=OFTEN)
    run = project.table("v.parquet", v=[1.0], g=[1.0]).train()
    assert (series(run, phase="valid"), rollbacks(run)) == ([(35, 1), (70, 1), (80, 1)], [(70, 60)])


@pytest.mark.parametrize("at, by", [(45, 1000), (60, 1000), (60, math.nan)])
def test_a_run_with_no_way_back_from_grave_damage_does_not_finish(tmp_path, monkeypatch, at, by):
    monkeypatch.setattr("distrain.checkpoint.staging.free_bytes", lambda: 0)
    project = gauge(tmp_path, 60, hurt=[at], by=by)
    for _ in range(2):
        with pytest.raises(SpikeError, match="the weights are damaged, and no earlier state is left"):
            project.train()
    assert (project.open().status, project.open().reason) == ("failed", "diverged")


def test_checkpoints_of_weights_that_could_not_be_mended_do_not_count_as_good(tmp_path, monkeypatch):
    monkeypatch.setattr("distrain.engine.rollback.rollback.free_bytes", lambda: 0)
    project = gauge(tmp_path, 100, hurt=[45], checkpoint={"every": 10, "keep": 1})
    with pytest.raises(SpikeError, match="last good checkpoint is of step 40"):
        project.train()
    assert [each.step for each in project.open().checkpoints] == [40, 100]


def test_a_healthy_run_pays_no_forward_pass_and_no_larger_checkpoint(tmp_path):
    log = tmp_path / "steps"
    settings = {"data": VALIDATED, "validate": {"every": 7}, "checkpoint": {"every": 5, "keep": 99}}
    project = gauge(tmp_path, 70, task=use("Logged", log=str(log)), preempt=[40], **settings)
    until_preempted(project.table("v.parquet", v=[1.0], g=[1.0]))
    run = project.train()
    assert log.read_text().split() == [str(step) for step in range(70)]
    assert not any(each.load("training")["recovery"]["way_back"] for each in run.checkpoints)


def test_weights_that_move_unusually_far_and_do_no_worse_are_probed_with_no_trace(tmp_path):
    plain = {"v": {range(20, 31): 5}, "g": {range(25, 31): 100}, "data": VALIDATED, "validate": {"every": 27}}
    task = use("Logged", log=str(tmp_path / "steps"))
    project = gauge(tmp_path, 30, task=task, **plain).table("v.parquet", v=[1.0], g=[1.0])
    guarded = project.train()
    assert (tmp_path / "steps").read_text().split().count("29") == 2
    assert_same_run(guarded, project.train(f"dir={tmp_path / 'warned'}", "spike.action=warn"))


def test_a_checkpoint_with_no_record_of_the_start_or_a_known_batch_still_rolls_back(tmp_path, monkeypatch):
    project = gauge(tmp_path, 80, hurt=[60], crash=[61], checkpoint={"every": 10})
    until_crash(project)
    load = Checkpoint.open

    def load_less(*arguments, **options):
        state = load(*arguments, **options)
        if "recovery" in state:
            for name in ("baseline", "known", "rise", "wrecked_above"):
                del state["turns"][""]["guard"][name]
            del state["recovery"]["movement"], state["recovery"]["way_back"]
        return state

    monkeypatch.setattr(Checkpoint, "open", load_less)
    assert rollbacks(project.train()) == [(62, 50)]
