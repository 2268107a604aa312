"""The rungs of `recover`. Snapshots are of steps 8, 32, 100, 150, ... or, if OFTEN, of 8, 32, 60, 80, ..."""

import math
import threading

import pytest
from kit import assert_same_run
from spikekit import (
    ADAM,
    IN_ORDER,
    alarms,
    assert_equal,
    gauge,
    held_updates,
    regression,
    rollbacks,
    skipped_steps,
    through_crashes,
    until_crash,
    use,
    witnessed,
)

from distrain.checkpoint.writer import CheckpointWriter
from distrain.engine.loop import TrainingLoop
from distrain.engine.parallel.strategy import Votes
from distrain.engine.rollback.rollback import Rollback
from distrain.errors import SpikeError
from distrain.launch.hub_thread import HostLink
from distrain.storage import Location

NAN = math.nan
OFTEN = {"snapshot_every": 20}


def test_a_lone_alarm_updates_with_the_gradient_clipped_to_its_limit(tmp_path):
    run = gauge(tmp_path, 50, g={40: 1000}).train()
    assert (run.updates, held_updates(run)) == (50, pytest.approx(49 + 2))


def test_a_burst_of_bad_data_is_probed_and_skipped_with_no_rollback(tmp_path):
    project = gauge(tmp_path, 80, v={range(41, 61): 900})
    run = project.train()
    assert skipped_steps(project) == list(range(42, 61))
    probes = [(event["step"], event["damaged"]) for event in run.events if event["kind"] == "probe"]
    assert probes == [(42, False), (48, False), (56, False)]
    assert (run.rollbacks, held_updates(run), run.weights()["passes"]) == (0, 61, 61)


@pytest.mark.parametrize("by", [100, NAN])
@pytest.mark.parametrize("rule, at", [("quantile", 87), ("running_mean", 93)])
def test_damaged_weights_go_back_to_the_newest_snapshot_and_the_cursor_stays(tmp_path, rule, at, by):
    run = gauge(tmp_path, 100, hurt=[85], by=by, spike=OFTEN | {"rule": rule, "warmup": 32}).train()
    assert (rollbacks(run), run.rollbacks, run.step) == ([(at, 80)], 1, 100)
    assert (held_updates(run), run.weights()["harm"]) == (80 + 100 - at, 0)


def test_lesser_damage_that_comes_at_once_is_rolled_back_when_eight_steps_have_not_healed_it(tmp_path):
    run = gauge(tmp_path, 100, hurt=[85], by=2, spike=OFTEN).train()
    assert (rollbacks(run), run.skipped, held_updates(run), run.weights()["harm"]) == ([(93, 80)], 0, 80 + 7, 0)


def test_lesser_damage_that_builds_up_is_given_32_steps_to_heal(tmp_path):
    run = gauge(tmp_path, 125, hurt=range(85, 91), by=0.2, spike=OFTEN).train()
    assert (rollbacks(run), run.skipped, run.weights()["harm"]) == ([(117, 80)], 0, 0)


def test_lesser_damage_that_comes_back_is_the_runs_own_course(tmp_path):
    run = gauge(tmp_path, 170, hurt=[85, 100], by=2, spike=OFTEN).train()
    assert (run.status, rollbacks(run), run.skipped, run.weights()["harm"]) == ("finished", [(93, 80)], 0, 2)


def test_lesser_damage_never_ends_a_run(tmp_path):
    run = gauge(tmp_path, 190, hurt=[45, 110, 175], by=2, spike=OFTEN).train()
    assert (run.status, run.rollbacks, run.weights()["harm"]) == ("finished", 3, 0)


@pytest.mark.parametrize("by, at", [(1000, 16), (NAN, 17)])
def test_grave_damage_in_the_warmup_is_rolled_back(tmp_path, by, at):
    run = gauge(tmp_path, 40, hurt=[15], by=by).train()
    assert (rollbacks(run), held_updates(run), run.weights()["harm"]) == ([(at, 8)], 8 + 40 - at, 0)


@pytest.mark.parametrize("skips", [{"v": {range(5, 9): NAN}}, {"g": {range(1, 5): NAN}, "precision": "fp16"}])
def test_steps_skipped_in_the_warmup_do_not_blind_the_probe(tmp_path, skips):
    run = gauge(tmp_path, 80, hurt=[60], **skips).train()
    assert (rollbacks(run), run.weights()["harm"]) == ([(62, 32)], 0)


def test_a_rule_that_wants_a_high_loss_rolls_back_from_a_low_one(tmp_path):
    run = gauge(tmp_path, 40, hurt=[25], by=-100, spike=OFTEN | {"rule": "running_mean", "mode": "max"}).train()
    assert rollbacks(run) == [(33, 20)]


def test_a_rollback_restores_adams_moments_and_keeps_the_schedule_of_now(tmp_path):
    callbacks = [use("Hurt", at=[65]), use("Witness", at=[60, 67])]
    halving = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 63, "gamma": 0.5}
    project = regression(tmp_path, 16 * 75, callbacks=callbacks, spike=OFTEN, lr_scheduler=halving, log={"every": 1})
    run = project.train()
    assert rollbacks(run) == [(67, 60)]
    assert_equal(witnessed(project, 67), witnessed(project, 60))
    assert run.records[73]["metrics"]["lr"] == ADAM["lr"] / 2


def test_a_rollback_restores_the_loss_scale_that_damaged_weights_drove_down(tmp_path):
    project = regression(tmp_path, 16 * 100, callbacks=[use("Hurt", at=[65], by=1e4)], precision="fp16", spike=OFTEN)
    run = project.train("log.every=1")
    [(at, to)], scales = rollbacks(run), run.history["loss_scale"].to_pylist()
    assert scales[at - 1] < scales[to] / 100 and scales[at] == scales[to]


@pytest.mark.parametrize("data", [{"loaders": 1}, {"memory": "8KB"}], ids=["loaders", "streamed"])
def test_a_probe_does_not_disturb_the_rows_that_are_being_read(tmp_path, data):
    rows = {"v": {range(201, 241): 900}, "g": {row: 1 + row / 1000 for row in range(1, 401)}, "batch_size": 4}
    plain, other = gauge(tmp_path / "a", 400, **rows), gauge(tmp_path / "b", 400, **rows, data=IN_ORDER | data)
    assert_same_run(plain.train(), other.train())
    assert "probe" in [event["kind"] for event in other.open().events]


@pytest.mark.parametrize("again, back_to", [(113, 60), (136, 60), (137, 80)])
def test_damage_that_shows_again_within_50_steps_goes_back_to_the_older_snapshot(tmp_path, again, back_to):
    run = gauge(tmp_path, 160, hurt=[85, again], spike=OFTEN).train()
    assert rollbacks(run) == [(87, 80), (again + 2, back_to)]
    assert held_updates(run) == back_to + 160 - (again + 2)


def test_snapshots_are_taken_again_once_the_restored_weights_have_lasted(tmp_path):
    assert rollbacks(gauge(tmp_path, 175, hurt=[85, 165], spike=OFTEN).train()) == [(87, 80), (167, 160)]


def test_a_lasting_rise_becomes_the_new_level(tmp_path):
    project = gauge(tmp_path, 100, v={range(41, 101): 900})
    run = project.train()
    assert skipped_steps(project) == list(range(42, 72))
    last = alarms(run)[-1]
    assert (last["step"], last["action"], held_updates(run)) == (72, "level", 70)


def test_the_third_rollback_ends_the_run_and_names_the_last_good_checkpoint(tmp_path):
    project = gauge(tmp_path, 200, hurt=[65, 85, 105], checkpoint={"every": 10, "keep": 1})
    with pytest.raises(SpikeError, match="3 rollbacks in 1,000 steps") as raised:
        project.train()
    assert "step 106: loss 1001 is past its limit of 310 (worst loss on worker 0; row 105)" in str(raised.value)
    assert "last good checkpoint is of step 60" in str(raised.value)
    run = project.open()
    assert (run.status, run.reason, run.rollbacks, run.weights()["harm"]) == ("failed", "diverged", 3, 0)
    assert [each.step for each in run.checkpoints] == [60, 106]


def test_with_snapshots_off_nothing_is_rolled_back(tmp_path):
    project = gauge(tmp_path, 100, hurt=[45], by=NAN, spike={"snapshot_every": 0}, checkpoint={"every": 10, "keep": 1})
    with pytest.raises(SpikeError, match=r"(?s)32 steps in a row.*last good checkpoint is of step 40"):
        project.train()
    run = project.open()
    assert (run.rollbacks, [each.step for each in run.checkpoints]) == (0, [40, 77])


def test_a_run_that_ends_in_a_streak_does_not_end_on_damaged_weights(tmp_path):
    run = gauge(tmp_path, 70, hurt=[67], by=2, spike=OFTEN).train()
    assert (run.status, rollbacks(run), held_updates(run), run.weights()["harm"]) == ("finished", [(70, 60)], 60, 0)


def test_weights_that_only_the_second_optimizer_finds_damaged_are_no_snapshot(tmp_path):
    optimizers = {name: {"use": "torch.optim:SGD", "lr": 1.0, "module": name} for name in ("first", "second")}
    project = gauge(tmp_path, 78, hurt=[60], task=use("Pair"), optimizer=None, optimizers=optimizers, spike=OFTEN)
    run = project.train()
    weights = run.weights()
    assert rollbacks(run) == [(62, 32)]
    assert (weights["first.w"], weights["second.w"], weights["second.harm"]) == (-48, -48, 0)


def test_a_run_whose_time_is_up_in_a_streak_does_not_end_on_damaged_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_vote", lambda loop: Votes(time_up=loop._position.step >= 64))
    run = gauge(tmp_path, 100, hurt=[61], by=2, spike=OFTEN).train()
    assert (run.status, rollbacks(run), run.weights()["harm"]) == ("finished", [(65, 60)], 0)


def test_a_rollback_restores_what_an_optimizer_learned_in_its_groups(tmp_path):
    run = regression(tmp_path, 16 * 100, optimizer=use("Adaptive", lr=0.01), spike=OFTEN).train()
    assert (run.status, rollbacks(run)) == ("finished", [(67, 60)])


def test_several_optimizers_share_one_budget_of_rollbacks(tmp_path):
    optimizers = {name: {"use": "torch.optim:SGD", "lr": 1.0, "module": name} for name in ("first", "second")}
    callbacks = [use("HurtInTurn", at=[65, 85, 105])]
    project = gauge(tmp_path, 120, task=use("Pair"), optimizer=None, optimizers=optimizers, callbacks=callbacks)
    with pytest.raises(SpikeError, match="3 rollbacks"):
        project.train("spike.snapshot_every=20")
    assert rollbacks(project.open()) == [(67, 60), (87, 32), (107, 32)]


@pytest.mark.parametrize("crash", [57, 62], ids=["in the streak", "after the rollback"])
def test_checkpoints_of_damaged_weights_do_not_push_out_the_last_good_one(tmp_path, crash):
    project = gauge(tmp_path, 80, hurt=[51], by=2, crash=[crash], checkpoint={"every": 2, "keep": 1})
    until_crash(project)
    kept = project.open().checkpoints
    assert [each.step for each in kept] == [50, (crash - 1) // 2 * 2]
    assert kept[0].load("weights")["harm"] == 0


def test_a_healthy_run_ends_with_no_more_checkpoints_than_it_keeps(tmp_path):
    assert [each.step for each in gauge(tmp_path, 40, checkpoint={"every": 10, "keep": 1}).train().checkpoints] == [40]


def test_after_a_restart_a_checkpoint_stands_in_for_the_snapshots(tmp_path):
    project = gauge(tmp_path, 80, hurt=[55], crash=[53], checkpoint={"every": 10, "keep": 1})
    run = through_crashes(project)
    assert (rollbacks(run), held_updates(run), run.weights()["harm"]) == ([(57, 50)], 50 + 23, 0)


def test_a_rollback_waits_for_a_stand_in_that_is_still_being_written(tmp_path, monkeypatch):
    project = gauge(tmp_path, 80, hurt=[55], crash=[45], checkpoint={"every": 25})
    until_crash(project)
    wanted, write, close = threading.Event(), CheckpointWriter._write, CheckpointWriter.close

    def write_late(writer, saved, parts):
        writing.append(saved.name)
        wanted.wait()
        write(writer, saved, parts)

    writing = []
    monkeypatch.setattr(CheckpointWriter, "_write", write_late)
    monkeypatch.setattr(CheckpointWriter, "close", lambda writer: (writing and wanted.set(), close(writer)))
    monkeypatch.setattr(Rollback, "wants_snapshot", lambda rollback, step: False)
    assert rollbacks(project.train()) == [(57, 50)]


def test_a_rollback_waits_for_a_stand_in_that_the_hub_has_yet_to_commit(tmp_path, monkeypatch):
    project = gauge(tmp_path, 80, hurt=[55], crash=[45], checkpoint={"every": 25})
    until_crash(project)
    held, saved, exists = [], HostLink.saved, Location.exists

    def commit_once_missed(location):
        found = exists(location)
        if held and location.name == "manifest.json":
            saved(*held.pop())
        return found

    monkeypatch.setattr(
        HostLink, "saved", lambda *call: held.append(call) if call[1].name == "step-50" else saved(*call)
    )
    monkeypatch.setattr(Location, "exists", commit_once_missed)
    monkeypatch.setattr(Rollback, "wants_snapshot", lambda rollback, step: False)
    assert rollbacks(project.train()) == [(57, 50)]


def test_a_stand_in_that_is_damaged_on_storage_gives_way_to_the_one_before(tmp_path, monkeypatch):
    project = gauge(tmp_path, 80, hurt=[61], crash=[61], checkpoint={"every": 10})
    until_crash(project)
    roll_back = Rollback.roll_back

    def tear_first(*arguments, **options):
        (project.dir / "checkpoints/step-60/weights.worker-0.safetensors").write_bytes(b"torn")
        return roll_back(*arguments, **options)

    monkeypatch.setattr(Rollback, "roll_back", tear_first)
    assert rollbacks(project.train()) == [(63, 50)]


@pytest.mark.parametrize("every, crashes", [(44, [46]), (7, [44, 51, 66, 99, 125])], ids=["one checkpoint", "many"])
@pytest.mark.slow
def test_streaks_counters_and_history_come_through_restarts_unchanged(tmp_path, every, crashes):
    """A burst, a NaN, a new level, and a rollback to a snapshot that is newer than the last restart."""
    upsets = {"v": {range(41, 56): 900, 60: NAN, range(90, 171): 3}, "hurt": [155], "spike": OFTEN}
    calm = gauge(tmp_path / "calm", 170, **upsets)
    hit = gauge(tmp_path / "hit", 170, **upsets, crash=crashes, checkpoint={"every": every})
    assert_same_run(calm.train(), through_crashes(hit, len(crashes)))
    assert calm.skips() == hit.skips() and hit.open().rollbacks == 1


def test_the_rollback_budget_survives_a_restart(tmp_path):
    project = gauge(tmp_path, 200, hurt=[45, 65, 105], crash=[95], checkpoint={"every": 10})
    with pytest.raises(SpikeError, match="3 rollbacks"):
        through_crashes(project)
    assert (project.open().step, project.open().rollbacks) == (107, 3)
