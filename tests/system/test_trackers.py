"""The real clients, offline or on local files and servers."""

import os
import shutil
import socket
import sys
import threading

import psutil
import pytest
import torch
from kit import fragile, living, running, wait_until
from outputkit import levels
from pyarrow import fs
from trackerkit import (
    WandbServer,
    assert_holds,
    expected,
    from_mlflow,
    from_tensorboard,
    from_wandb_files,
    from_wandb_rows,
    mlflow_runs,
    wandb_records,
)

import distrain
from distrain.hub.hub import Hub
from distrain.launch.hub_thread import HostLink
from distrain.storage import Location
from distrain.trackers import relay
from distrain.trackers.client import LoggedValues, TrackedRun

pytestmark = pytest.mark.processes

FLOAT32 = 1e-6


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Keeps the clients to this machine. Returns MLflow's URI."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return settings["MLFLOW_TRACKING_URI"]


def level(folder, to, **config):
    return levels(folder, [4.0, 3.0, 2.0, 1.0], log={"every": 1, "to": to}, **config)


def feeders(parent):
    return running("trackers.feeder", psutil.Process(parent).children())


def test_a_killed_run_continues_each_trackers_run_with_every_point_once(tmp_path, store):
    noisy = {"use": "samples.py:Noisy", "rows": 7}
    project = fragile(
        tmp_path,
        {"at": [5], "fate": "wait", "nan_at": 1},
        data={"train": noisy | {"rows": 36}, "valid": {"near": noisy, "far": noisy | {"rows": 5}}},
        log={"every": 1, "to": ["tensorboard", "wandb", "mlflow"], "project": "walruses"},
        checkpoint={"every": 100},
        optimizer={"use": "torch.optim:AdamW", "lr": 0.02},  # a curve would change with the length
    )
    process = project.start()
    try:
        wait_until(lambda: list(tmp_path.glob("mlruns/*/*/metrics/train/loss")))
        (first,) = mlflow_runs(store, "walruses")
        wait_until(lambda: "\n".join(p.read_text() for p in tmp_path.glob("mlruns/*/*/metrics/epoch")).count("\n") == 5)
        wait_until(lambda: len(from_tensorboard(project.dir / "tensorboard").get("train/lr", ())) == 5)
        (recording,) = wait_until(lambda: list(project.dir.glob("wandb/offline-run-*/*.wandb")))
        wait_until(lambda: project.open().latest)
        orphans = feeders(process.pid)
    finally:
        process.kill()
        process.wait()
    assert len(orphans) == 3
    wait_until(lambda: not living(orphans))
    assert project.open().latest.step == 3  # the trackers have two steps more than the run keeps

    run = project.train("epochs=3")
    wanted = expected(run)
    assert {"valid/near/loss", "valid/far/loss", "train_epoch/loss"} <= wanted.keys()
    assert_holds(from_tensorboard(project.dir / "tensorboard"), wanted, FLOAT32)
    assert_holds(from_wandb_files(project.dir / "wandb"), wanted)
    (again,) = project.dir.glob("wandb/offline-run-*/*.wandb")
    assert again.name == recording.name
    assert {r.run.project for r in wandb_records(again) if r.HasField("run")} == {"walruses"}
    (only,) = mlflow_runs(store, "walruses")
    assert (only.info.run_id, only.info.run_name, only.info.status) == (first.info.run_id, "out", "FINISHED")
    assert (only.data.params["epochs"], only.data.tags["changed.epochs"]) == ("4", "3")
    assert_holds(from_mlflow(store, only), wanted)


@pytest.mark.parametrize("resumed_from", [3, 6])
def test_wandb_online_is_sent_only_what_its_server_lacks(tmp_path, monkeypatch, resumed_from):
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        project = fragile(tmp_path, {"at": ["v5"]}, log={"every": 1, "to": ["wandb"]}, checkpoint={"every": 100})
        with pytest.raises(KeyError, match="walrus"):
            project.train()
        if resumed_from == 3:  # as if a kill had come before the save
            shutil.rmtree(project.open().latest.path)
        assert (project.open().latest.step, server.rows[-1]["step"]) == (resumed_from, 6)
        assert not any("valid/loss" in row for row in server.rows if row["step"] == 6)  # cut inside a step
        run = project.train()
        server.shutdown()
    assert_holds(from_wandb_rows(server.rows), expected(run))
    assert len(server.runs) == 1


def test_lines_that_the_hub_has_yet_to_merge_at_a_crash_still_reach_the_tracker(tmp_path, monkeypatch):
    closing, receive, close = threading.Event(), Hub.receive, HostLink.close

    def receive_late(hub, report):
        if report.mark.position.step == 6:
            closing.wait(2)  # not for ever, as the commit of step 3 may be queued behind
        receive(hub, report)

    monkeypatch.setattr(Hub, "receive", receive_late)
    monkeypatch.setattr(HostLink, "close", lambda link, crashed: (closing.set(), close(link, crashed)))
    project = fragile(tmp_path, {"at": ["v5"]}, log={"every": 1, "to": ["tensorboard"]}, checkpoint={"every": 100})
    with pytest.raises(KeyError, match="walrus"):
        project.train()
    assert [step for step, _ in from_tensorboard(project.dir / "tensorboard")["train/loss"]] == [1, 2, 3, 4, 5, 6]


def test_a_tracker_added_on_resume_gets_the_earlier_history_on_an_object_store(tmp_path, s3):
    project = level(tmp_path, [], dir=f"{s3}/run")
    project.train()
    run = project.train("epochs=2", "log.to=tensorboard")
    (tmp_path / "copy").mkdir()
    fs.copy_files(f"{s3}/run/tensorboard", str(tmp_path / "copy"))
    found = from_tensorboard(tmp_path / "copy")
    assert found["train/loss"] == list(enumerate([4.0, 3.0, 2.0, 1.0] * 2, 1))
    assert_holds(found, expected(run), FLOAT32)


def test_a_run_that_diverges_is_a_failed_one_to_its_tracker(tmp_path):
    project = levels(tmp_path, [1.0] + [float("nan")] * 32, log={"every": 1, "to": ["wandb"]})
    with pytest.raises(distrain.SpikeError):
        project.train()
    (recording,) = project.dir.glob("wandb/offline-run-*/*.wandb")
    assert [record.exit.exit_code for record in wandb_records(recording) if record.HasField("exit")] == [1]


def test_a_start_afresh_is_a_new_tracker_run_only_if_the_values_differ(tmp_path):
    def attempt(*overrides):
        with pytest.raises(KeyError, match="walrus"):
            project.train(*overrides)
        (tmp_path / "met-2").unlink()
        return {file.name for file in project.dir.glob("wandb/offline-run-*/*.wandb")}

    project = fragile(tmp_path, {"at": [2]}, log={"every": 1, "to": ["wandb"]}, checkpoint={"every": 100})
    first = attempt()
    assert len(first) == 1
    assert attempt("epochs=5") == first
    assert len(attempt("seed=6")) == 2


def test_a_tracker_that_fails_catches_up_when_it_works_again(tmp_path):
    project = fragile(tmp_path, {"at": [4], "fate": "wait"}, log={"every": 1, "to": ["tensorboard"]})
    project.dir.mkdir()
    (project.dir / "tensorboard").write_text("in the way")
    process = project.start()
    try:
        wait_until(lambda: "tensorboard: training goes on" in project.log and (tmp_path / "met-4").exists())
        (project.dir / "tensorboard").unlink()
    finally:
        (tmp_path / "go").touch()
        assert process.wait() == 0, project.log
    assert project.log.count("tensorboard: ") - project.log.count("tensorboard: waiting") == 1
    assert_holds(from_tensorboard(project.dir / "tensorboard"), expected(project.open()), FLOAT32)


def test_a_tracker_that_fails_to_the_end_is_reported_and_the_same_command_brings_it_up_to_date(tmp_path, capsys):
    project = level(tmp_path, ["tensorboard"])
    project.dir.mkdir()
    (project.dir / "tensorboard").write_text("in the way")
    assert project.train().status == "finished"
    assert "tensorboard: it lacks some of the history" in capsys.readouterr().out
    (project.dir / "tensorboard").unlink()
    run = project.train()
    assert_holds(from_tensorboard(project.dir / "tensorboard"), expected(run), FLOAT32)


def test_a_server_that_never_answers_neither_stops_the_run_nor_leaves_a_process(tmp_path, monkeypatch, capsys):
    class Late(distrain.Callback):
        def on_end(self, state):
            connections.append(silent.accept()[0])

    connections = []
    monkeypatch.setattr(relay, "PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        run = distrain.train(level(tmp_path, ["mlflow"]).config, {"callbacks": [{"use": Late}]})
    connections.pop().close()
    assert (run.status, run.step) == ("finished", 4)
    assert "mlflow: gave up" in capsys.readouterr().out
    assert not feeders(os.getpid())


def test_mlflow_takes_any_metric_name_and_a_trial_is_named_after_its_sweep(tmp_path, store):
    class Odd(distrain.Task):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Linear(1, 1)

        def loss(self, batch, ctx):
            return {"loss": self.w.bias.sum(), "top@1": 1.0, "top#1": 2.0, "../up": 3.0, "é" * 300: 4.0}

    project = level(tmp_path, ["mlflow"], dir="search/trials/007")
    (tmp_path / "search").mkdir()
    (tmp_path / "search" / "sweep.json").write_text("{}")
    distrain.train(project.config, {"task": {"use": Odd}})
    (run,) = mlflow_runs(store)
    assert (run.info.run_name, run.data.tags["distrain.sweep"]) == ("search/007", "search")
    own = {"train/loss", "train/lr", "train/grad_norm", "train/batch_rows"}
    odd = [value for name, value in run.data.metrics.items() if name.startswith("train/") and name not in own]
    assert sorted(odd) == [1, 2, 3, 4]


def test_a_sqlite_store_whose_creation_was_cut_short_is_created_again(tmp_path, monkeypatch):
    from alembic import op

    from distrain.trackers import to_mlflow

    uri, first = f"sqlite:///{tmp_path}/mlflow.db", {"phase": "train", "step": 1, "epoch": 0, "metrics": {"loss": 2.0}}
    tracked = TrackedRun("mlflow", Location(str(tmp_path / "out")), {"log": {"project": None}}, first, resumed=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # or the client would set it for later tests
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(op, "add_column", lambda *arguments, **options: sys.exit())
        to_mlflow.Client(tracked)
    assert not (tmp_path / "mlflow.db").exists()
    to_mlflow.Client(tracked).send([LoggedValues(first, 0.0)])
    (run,) = mlflow_runs(uri)
    assert from_mlflow(uri, run)["train/loss"] == [(1, 2.0)]
    assert [file.name for file in tmp_path.glob("mlflow.db*")] == ["mlflow.db"]
