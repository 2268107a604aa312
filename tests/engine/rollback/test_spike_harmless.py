"""Ordinary things that a run goes through, which must not be taken for spikes."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from kit import ROOT, Project, series
from spikekit import ADAM, IN_ORDER, alarms, assert_equal, gauge, held_updates, regression, through_crashes, use

from distrain.engine.rollback.callback_edits import CallbackEdits
from distrain.errors import SpikeError

SHUFFLED = {"train": "t.parquet"}
ORDINARY = {
    "the factor rises": (16 * 32 * 3, {"epochs": 16, "accumulate": {2: 32}}),
    "the factor falls": (16 * 32 * 6, {"epochs": 31, "accumulate": {0: 32, 30: 1}}),
    "each epoch ends on one row": (16 * 12 + 1, {"epochs": 24}),
    "the rate warms up": (16 * 300, {"optimizer": ADAM | {"lr": {"cosine": [0.03, 0.01], "warmup": 200}}}),
}


@pytest.mark.parametrize("what", ORDINARY)
def test_no_step_is_lost_when(tmp_path, what):
    rows, config = ORDINARY[what]
    run = regression(tmp_path, rows, data=SHUFFLED, micro_batch_size=512, **config).train()
    assert run.step > 200 and run.skipped == 0
    assert len(run.events) <= run.step / 100 and {event["kind"] for event in run.events} <= {"alarm"}


def assert_trains_as_under_warn(project):
    guarded, warned = (project.train(f"dir={project.dir}-{how}", f"spike.action={how}") for how in ("recover", "warn"))
    assert len(alarms(warned)) > 2
    assert (guarded.status, guarded.skipped, guarded.rollbacks) == ("finished", 0, 0)
    assert_equal(guarded.weights("latest"), warned.weights("latest"))


def test_a_warm_restart_is_left_to_run_its_course(tmp_path):
    restarts = {"use": "torch.optim.lr_scheduler:CosineAnnealingWarmRestarts", "T_0": 150}
    optimizer = {"use": "torch.optim:RMSprop", "lr": 0.1}
    assert_trains_as_under_warn(
        regression(tmp_path, 64 * 200, batch_size=64, optimizer=optimizer, lr_scheduler=restarts)
    )


def test_a_new_class_is_learned_though_the_old_ones_are_forgotten(tmp_path):
    generator = np.random.default_rng(0)
    labels = np.r_[generator.integers(0, 3, 8 * 170), [3] * 8 * 20]
    x = 3 * np.eye(4)[labels] + generator.normal(1, 0.3, (len(labels), 4))
    settings = {
        "task": use("Classes"),
        "data": IN_ORDER,
        "epochs": 1,
        "batch_size": 8,
        "optimizer": ADAM | {"lr": 0.05},
    }
    assert_trains_as_under_warn(Project(tmp_path, **settings).table(x=x.tolist(), y=labels))


@pytest.mark.parametrize("by", ["ctx", "buffer", "attribute"])
@pytest.mark.parametrize("size, skipped", [(3, 0), (3000, 1)])
def test_a_term_that_is_switched_on_costs_at_most_a_step(tmp_path, size, skipped, by):
    run = gauge(tmp_path, 100, task=use("Switched", size=size, by=by)).train()
    assert (run.status, run.skipped, run.rollbacks) == ("finished", skipped, 0)
    assert held_updates(run) == run.weights()["passes"] == 100 - skipped
    assert run.events[-1]["message"].endswith("training goes on")


def test_a_snapshot_from_before_a_parameter_was_renamed_is_no_way_back(tmp_path):
    callbacks = [use("Edit", at=185, how="prune by a mask")]
    assert_trains_as_under_warn(regression(tmp_path, 64 * 199, batch_size=64, callbacks=callbacks))


@pytest.mark.parametrize("how, at", [("prune in place", 185), ("reset", 196)])
def test_what_a_callback_prunes_or_resets_stays_so(tmp_path, how, at):
    callbacks = [use("Edit", at=at, how=how)]
    assert_trains_as_under_warn(regression(tmp_path, 64 * 199, batch_size=64, callbacks=callbacks))


@pytest.mark.parametrize("is_remembered", [True, False])
def test_a_callbacks_edit_is_remembered_through_a_restart(tmp_path, monkeypatch, is_remembered):
    if not is_remembered:  # which shows that the edit would otherwise be taken for damage
        monkeypatch.setattr(CallbackEdits, "load_state_dict", lambda edits, state: None)
    callbacks = [use("Edit", at=196, how="reset"), use("Crash", at=[198])]
    project = regression(tmp_path, 64 * 199, batch_size=64, callbacks=callbacks, checkpoint={"every": 197})
    assert through_crashes(project).rollbacks == (0 if is_remembered else 1)


@pytest.mark.parametrize("reset_at, by", [(40, 2), (180, 1000)], ids=["lesser, long after", "severe, just after"])
def test_a_callbacks_edit_does_not_shield_other_damage(tmp_path, reset_at, by):
    callbacks = [use("Edit", at=reset_at, how="reset"), use("Hurt", at=[185], by=by)]
    assert regression(tmp_path, 64 * 199, batch_size=64, callbacks=callbacks).train().rollbacks == 1


@pytest.mark.slow
def test_with_several_optimizers_a_loss_may_rise_at_anothers_cost(tmp_path):
    optimizers = {name: {"use": "torch.optim:SGD", "lr": 1.0, "module": name} for name in ("first", "second")}
    pair = {"task": use("Pair"), "optimizer": None, "optimizers": optimizers}
    assert_trains_as_under_warn(gauge(tmp_path, 80, hurt=[40], by=5, **pair))


def test_a_change_of_factor_does_not_change_the_loss_that_running_mean_sees(tmp_path):
    project = gauge(tmp_path, 16, epochs=3, accumulate={0: 8, 1: 1, 2: 4}, spike={"rule": "running_mean", "rtol": 0.01})
    run = project.train()
    assert (run.updates, alarms(run)) == (2 + 16 + 4, [])


def test_fp16_overflows_lower_the_scale_and_raise_no_alarm(tmp_path):
    project = regression(tmp_path, 16 * 80, task=use("Net", times=2000.0), precision="fp16", log={"every": 1})
    run = project.train("spike.action=raise")
    scales = [scale for _, scale in series(run, "loss_scale")]
    assert run.skipped >= 8 and scales[-1] == 65536 / 2**run.skipped
    assert (run.status, run.events, project.skips()) == ("finished", [], [])


def test_fp16_gradients_that_no_scale_mends_do_raise_alarms(tmp_path):
    project = gauge(tmp_path, 60, g={range(1, 61): np.nan}, precision="fp16")
    with pytest.raises(SpikeError):
        project.train()
    assert (project.open().events[0]["step"], project.open().step) == (17, 16 + 32)


@pytest.mark.slow
def test_a_rare_class_keeps_its_recall(tmp_path):
    """Digits with 8 a hundred times rarer. `running_mean` flags its batches, and so shows what skipping them costs."""
    train, valid = (pq.read_table(ROOT / "examples" / "data" / f"digits-{name}.parquet") for name in ("train", "valid"))
    pixels, labels = np.array(train["pixels"].to_pylist(), np.float32), train["label"].to_numpy()
    eights = torch.tensor(valid["pixels"].to_pylist())[valid["label"].to_numpy() == 8] / 16
    chances = np.where(labels == 8, 0.01, 1)
    rows = np.random.default_rng(0).choice(len(labels), 64 * 1000, p=chances / chances.sum())
    settings = {"task": use("Reader"), "data": SHUFFLED, "epochs": 1, "batch_size": 64, "optimizer": ADAM, "clip": 1.0}
    project = Project(tmp_path, **settings).table(pixels=list(pixels[rows]), label=labels[rows])

    def recall(rule, action):
        run = project.train(f"dir={tmp_path / rule / action}", f"spike.rule={rule}", f"spike.action={action}")
        return (run.task().net(eights).argmax(1) == 8).float().mean().item()

    unguarded = recall("quantile", "warn")
    assert recall("quantile", "recover") >= 0.95 * unguarded > 0.3
    assert recall("running_mean", "skip") < 0.75 * unguarded < recall("running_mean", "recover")
