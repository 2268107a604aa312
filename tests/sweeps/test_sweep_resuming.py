"""A sweep that is started again with other secrets, code, lengths or overrides. Its trials train in this process."""

import io
import json
import stat
import zipfile
from dataclasses import replace

import pytest
from kit import Project

import distrain
from distrain.config.loading import load_config
from distrain.console.trial_table import outcome
from distrain.launch import training
from distrain.ray.cluster import logs
from distrain.ray.jobs.bundle import bundle
from distrain.ray.tune.searching import Search
from distrain.ray.tune.space import Space
from distrain.report import gallery, write_report
from distrain.storage import Location
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import trial_config

OLD, NEW, SEARCHED = "made-up-old-1234", "made-up-new-5678", "made-up-searched-90"
TASK = """
from samples import Level

class Served(Level):
    def __init__(self, api_key: str = "", url: str = "", password: int = 0):
        super().__init__()
        self.api_key = api_key
"""


def trained(folder, space, **task):
    settings = {"data": {"train": "t.parquet", "valid": "t.parquet"}, "epochs": 1, "batch_size": 1}
    settings |= {"task": {"use": "served.py:Served", **task}, "cluster": {"workers": 1, "gpus": 0}}
    project = Project(folder, **settings, tune={"space": space}).table(v=[1.0])
    (folder / "served.py").write_text(TASK)
    config = load_config(project.config)
    with SweepState(config, str(folder), print) as sweep_state:
        search = Search(sweep_state, space := Space(config.tune.space))
        while record := search.propose():
            trial = trial_config(
                config, sweep_state.base, space.params(record.point), str(sweep_state.folder_of(record))
            )
            training.train(replace(trial, cluster=replace(trial.cluster, workers=0)), sweep_state.base, None)
            sweep_state.update(record, state="finished")
    return project


def test_a_sweeps_secrets_are_only_in_files_of_its_owners_and_may_be_rotated(tmp_path, capsys, monkeypatch):
    urls = [f"postgres://me:{SEARCHED}@{host}/db" for host in ("a", "b")]
    project = trained(tmp_path, {"task.url": {"grid": urls}}, api_key=OLD)
    sweep = distrain.tune(project.config, [f"task.api_key={NEW}"])
    assert sweep.status == "finished" and sweep.task().api_key == NEW
    assert sweep.best.run.config.task.args["url"] == urls[0]
    assert sweep.trials["task.url"].to_pylist() == ["postgres://***@a/db", "postgres://***@b/db"]
    monkeypatch.setattr(gallery, "MAX_DETAILED", 0)
    write_report(sweep)
    with logs.diverted(Location(sweep.dir) / "ray.log") as write:
        write(f"a worker printed {NEW}")
    shown = "".join(capsys.readouterr()) + json.dumps(sweep.summary()) + repr(load_config(project.config))
    assert "task.api_key: the secret has changed" in shown
    files = [file for file in project.dir.rglob("*") if file.is_file()]
    public = b"".join(file.read_bytes() for file in files if file.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
    assert b"a worker printed" in public
    assert not [secret for secret in (OLD, NEW, SEARCHED) if secret in shown or secret.encode() in public]


@pytest.mark.parametrize(
    ("key", "values"),
    [("url", [f"postgres://me:{SEARCHED}@{host}/db" for host in "ab"]), ("password", [90817263, 90817264])],
)
def test_secrets_that_sweep_json_holds_in_full_leave_it_at_the_next_start(tmp_path, key, values):
    project = trained(tmp_path, {f"task.{key}": {"grid": values}})
    metadata = json.loads((project.dir / "sweep.json").read_text())
    for record, value in zip(metadata["trials"], values, strict=True):
        plain = {f"task.{key}": value}
        record |= {"params": plain, "point": plain, "earlier": [[0, plain]]}
    (project.dir / "sweep.json").write_text(json.dumps(metadata))
    for _ in range(2):
        sweep = distrain.resume(project.dir)
        stored = (project.dir / "sweep.json").read_text()
        assert SEARCHED not in stored and "9081726" not in stored
        assert [record["point"] for record in json.loads(stored)["trials"]] == [{f"task.{key}": at} for at in (0, 1)]
        assert [trial.run.config.task.args[key] for trial in sweep.ranking()] == values


def test_show_says_what_changed_and_which_trials_came_before(tmp_path):
    project = trained(tmp_path, {"seed": {"grid": [1, 2]}})
    distrain.resume(project.dir, ["tune.grace=0.5"])
    (tmp_path / "served.py").write_text(f"{TASK}        self.mended = True\n")
    assert [line for line in outcome(distrain.tune(project.config)) if line.startswith("  changed")] == [
        "  changed tune.grace: unset -> 0.5, after trials 000, 001 began",
        "  changed tune.grace: 0.5 -> unset, after trials 000, 001 began",
        "  changed the code in served.py, after trials 000, 001 began",
    ]


def test_trials_that_ran_other_code_are_named_at_each_start_and_recorded_once(tmp_path, capsys):
    project = trained(tmp_path, {"seed": {"grid": [1, 2]}})
    assert distrain.tune(project.config).changes == [] and "edited" not in "".join(capsys.readouterr())
    (tmp_path / "served.py").write_text(f"{TASK}        self.mended = True\n")
    for _ in range(2):
        [change] = distrain.resume(project.dir).changes
        assert "served.py has been edited since trials 000, 001 ran" in "".join(capsys.readouterr())
    assert (change["key"], change["file"], change["trials"]) == ("code", "served.py", ["000", "001"])


def test_longer_trials_are_reopened_and_the_change_is_said_and_recorded(tmp_path):
    project, said = trained(tmp_path, {"seed": {"grid": [1, 2]}}), []
    with SweepState(load_config(project.config), str(tmp_path), print) as sweep_state:
        sweep_state.update(sweep_state.trials[1], state="stopped")
    with SweepState(load_config(project.config, ["epochs=3"]), str(tmp_path), said.append) as sweep_state:
        sweep_state.begin()
        assert [record.state for record in sweep_state.trials] == ["open", "stopped"]
    assert said == ["from here on, epochs: 1 -> 3", "what the scheduler has stopped stays so: trial 001"]
    assert project.open().changes == [{"key": "epochs", "old": 1, "new": 3, "trials": ["000", "001"]}]


def searching(folder):
    space = {"optimizer.lr": {"grid": [1, 2]}, "data.train": {"grid": ["t.parquet"]}}
    data = {"train": "/elsewhere/t.parquet", "valid": "t.parquet"}
    return Project(folder, task="samples.py:Level", data=data, epochs=1, batch_size=1, tune={"space": space})


@pytest.mark.parametrize("start", [distrain.tune, bundle])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.5", "add tune.space.optimizer.lr=null"),
        ("optimizer.lr.warmup=5", "the sweep searches optimizer.lr"),
        ("tune.interval=0.5", "no effect unless tune.scheduler is pbt"),
    ],
)
def test_an_override_that_a_sweep_would_ignore_is_refused(tmp_path, start, override, message):
    with pytest.raises(distrain.InputError, match=message):
        start(str(searching(tmp_path).config), [override])


def test_a_searched_key_can_be_fixed_and_submit_adds_no_override_of_one(tmp_path):
    project, overrides = searching(tmp_path), ["optimizer.lr=0.5", "tune.space.optimizer.lr=null"]
    config = load_config(project.config, overrides)
    assert list(config.tune.space) == ["data.train"] and config.optimizer.maker.args["lr"] == 0.5
    work = bundle(str(project.config), overrides)
    assert "optimizer.lr=0.5" in work.command and "data.train" not in work.command
    assert "overrides.json" not in zipfile.ZipFile(io.BytesIO(work.archive)).namelist()


def test_starting_afresh_removes_nothing_from_the_trials_folders(tmp_path):
    config = load_config(searching(tmp_path).config)
    with SweepState(config, str(tmp_path), print) as sweep_state:
        (sweep_state.folder_of(sweep_state.add({}, {})) / "notes.txt").write(b"mine")
    with SweepState(config, str(tmp_path), print) as sweep_state:
        sweep_state.begin()
    assert (tmp_path / "out/trials/000/notes.txt").read_text() == "mine"
