"""What is said of a sweep's trials. No Ray is started."""

from unittest.mock import Mock

import pytest
from outputkit import levels
from trackerkit import from_tensorboard

import distrain
from distrain import trackers
from distrain.config.loading import load_config
from distrain.console.progress import Console
from distrain.console.sweep_progress import SweepProgress
from distrain.runs.metadata import TrialRecord
from distrain.runs.outcome import Outcome
from distrain.runs.owner import OwnedRun
from distrain.schedule.plan import Extent
from distrain.sweeps.sweep_state import SweepState

DATA = {"train": "t.parquet", "valid": "t.parquet"}


def test_a_resumed_trials_best_includes_what_came_before(tmp_path, capsys):
    project = levels(tmp_path, [2.0, 3.0], data=DATA)
    project.train()
    config, entry = load_config(project.config, ["epochs=2"]), TrialRecord("000", {}, {})
    board = SweepProgress(Console(), config.validate)
    with OwnedRun(config, str(tmp_path), print) as run:
        run.meet_data(Extent(2), {})
        with board.watcher(entry).showing(run.attempt(1, 1), "cpu"):
            board.ended(entry, Outcome("finished"))
    assert "trial 000 finished at step 2/4, best loss 2.5" in capsys.readouterr().out


def sweep_of_one_trial(folder):
    """The trial has finished, and was trained in this process."""
    project = levels(folder, [2.0, 3.0], data=DATA, cluster={"workers": 1}, tune={"space": {"seed": {"grid": [0]}}})
    with SweepState(load_config(project.config), str(folder), print) as sweep_state:
        sweep_state.update(sweep_state.add({"seed": 0}, {"seed": 0}), state="finished")
        project.train(f"dir={project.dir}/trials/000", "cluster.workers=0")
    return project


@pytest.mark.processes
def test_a_finished_trial_reaches_a_tracker_that_is_added_later(tmp_path):
    project = sweep_of_one_trial(tmp_path)
    assert distrain.resume(project.dir, ["log.to=[tensorboard]"]).status == "finished"
    assert from_tensorboard(project.dir / "trials/000/tensorboard")["train/loss"] == [(1, 2.0), (2, 3.0)]


def test_a_finished_sweep_stays_so_whatever_becomes_of_its_trackers(tmp_path, monkeypatch, capsys):
    project = sweep_of_one_trial(tmp_path)
    monkeypatch.setattr(trackers, "catch_up", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        distrain.resume(project.dir, ["log.to=[tensorboard]"])
    assert project.open().status == "finished"
    (project.dir / "trials/000/config.yaml").unlink()
    assert distrain.resume(project.dir).status == "finished"
    assert "trial 000: not sent to the trackers" in "".join(capsys.readouterr())


def test_every_trial_has_the_same_fields_and_its_whole_error(tmp_path):
    project = sweep_of_one_trial(tmp_path)
    with SweepState(load_config(project.config), str(tmp_path), print) as sweep_state:
        sweep_state.add({"seed": 1}, {"seed": 1})
        sweep_state.update(sweep_state.add({"seed": 2}, {"seed": 2}), state="failed", error="Headline\nand the story")
    finished, pending, failed = project.open().summary()["trials"]
    assert finished.keys() == pending.keys() == failed.keys()
    assert (pending["status"], pending["metric"], pending["error"]) == ("pending", "loss", None)
    assert (failed["reason"], failed["error"]) == ("Headline", "Headline\nand the story")
