"""What can be said of a sweep without starting Ray."""

import contextlib
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import Project, fragile
from ray.tune.schedulers import PopulationBasedTraining

import distrain
from distrain.config.decoding import read_value
from distrain.config.loading import load_config
from distrain.config.schema import Place
from distrain.config.sections.tune import Tune
from distrain.launch import training
from distrain.ray.tune import sweep
from distrain.ray.tune.space import SeededSearch, Space
from distrain.runs import lease
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import trial_config

SPACE = {
    "a": {"grid": [1, 2]},
    "b": {"grid": [{0: 1}, {4: 2}, None]},
    "c": {"loguniform": [1e-4, 1e-1]},
    "d": {"integers": [1, 3]},
}


def points(seed, count, **options):
    tune = read_value(Tune, {"space": SPACE} | options, Place())
    space = Space(tune.space)
    return [space.params(SeededSearch(space, seed).suggest(str(number))) for number in range(count)]


@given(st.integers(0, 2**40))
def test_a_search_walks_the_grid_in_order_and_depends_on_its_seed_alone(seed):
    found = points(seed, 7)
    assert [(each["a"], each["b"]) for each in found[:6]] == [(a, b) for a in (1, 2) for b in SPACE["b"]["grid"]]
    assert points(seed, 3) == found[:3] != points(seed + 1, 3)
    assert all(1e-4 <= each["c"] <= 1e-1 for each in found)


def test_ranges_include_their_ends_and_loguniform_is_even_in_the_exponent():
    found = points(0, 600)
    assert {each["d"] for each in found} == {1, 2, 3}
    assert sum(math.log10(each["c"]) for each in found) / 600 == pytest.approx(-2.5, abs=0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.space={batch_sise: {grid: [1]}}", "did you mean batch_size?"),
        ("tune.space={batch_size: {integers: [0, 4]}}", "batch_size: it is 0; it must be at least 1"),
        ("tune.space={task.depht: {grid: [1]}}", "takes no argument called depht"),
        ("tune.space={data.train: {grid: [t.parquet, gone.parquet]}}", "gone.parquet"),
        ("tune={scheduler: pbt, space: {batch_size: {choice: [1, 2]}}}", "batch_size cannot change mid-run"),
        ("tune={scheduler: pbt, space: {task.norm: {choice: [false, true]}}}", "task.norm shapes the task's weights"),
        ("tune.space={task.fate: {grid: [1, .inf]}}", "grid: a sweep cannot record inf"),
        ("tune.space={task.at: {choice: [[1], [{a: .nan}]]}}", "choice: a sweep cannot record nan"),
        ("data.valid=null", "a sweep needs validation data"),
        ("cluster.workers=0", "needs at least 1"),
        ("tune=null", "a sweep needs this section"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(tmp_path, override, message):
    settings = {
        "task": {"use": "samples.py:Fragile", "notes": "."},
        "data": {"train": "t.parquet", "valid": "t.parquet"},
    }
    settings |= {"epochs": 1, "batch_size": 1, "cluster": {"workers": 1}, "tune": {"space": {"seed": {"grid": [1]}}}}
    project = Project(tmp_path, **settings).table(v=[1])
    with pytest.raises(distrain.InputError) as caught:
        distrain.tune(project.config, [override])
    assert message in str(caught.value) and not project.dir.exists()


def test_a_sweep_whose_checkpoints_are_gone_keeps_its_trials(tmp_path):
    settings = {"task": "samples.py:Level", "data": {"train": "t.parquet", "valid": "t.parquet"}, "epochs": 1}
    project = Project(tmp_path, **settings, batch_size=1, tune={"space": {"seed": {"grid": [1]}}}).table(v=[1])
    with SweepState(load_config(project.config), str(tmp_path), print) as sweep_state:
        sweep_state.update(sweep_state.add({"seed": 1}, {"seed": 1}), state="finished")
        project.train(f"dir={project.dir}/trials/000")
    shutil.rmtree(project.dir / "trials/000/checkpoints")
    with SweepState(load_config(project.config), str(tmp_path), print) as sweep_state:
        assert [record.state for record in sweep_state.trials] == ["finished"]
    assert project.open().ranking()[0].run.records


def test_a_path_given_as_an_override_is_from_the_current_folder_in_every_trial(tmp_path, monkeypatch):
    project = fragile(tmp_path / "project", tune={"space": {"seed": {"grid": [1]}}}, cluster={"workers": 1})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep, "run_sweep", run_sweep := mock.Mock())
    distrain.tune(project.config, ["task.notes=photos"])
    for config in run_sweep.call_args.args[:2]:
        assert config.task.args["notes"] == str(tmp_path / "photos")


def small_sweep(folder, space=None, **config):
    settings = {"task": "samples.py:Level", "data": {"train": "t.parquet", "valid": "v.parquet"}, "epochs": 1}
    settings |= {"batch_size": 1, "cluster": {"workers": 1, "gpus": 0}}
    project = Project(folder, **settings | config, tune={"space": space or {"seed": {"grid": [1, 2]}}})
    return project.table(v=[1]).table("v.parquet", v=[1])


def sweep_state_of(project, *overrides):
    return SweepState(load_config(project.config, overrides), str(project.folder), print)


@pytest.mark.parametrize("name", ["trials/notes.csv", "donors/notes.csv"])
def test_a_sweep_does_not_start_in_a_folder_where_it_would_destroy_the_users_files(tmp_path, name):
    project = small_sweep(tmp_path)
    (project.dir / name).parent.mkdir(parents=True)
    (project.dir / name).write_text("mine")
    with pytest.raises(distrain.InputError, match="is not distrain's"), sweep_state_of(project):
        pass
    assert (project.dir / name).read_text() == "mine"


def test_a_sweep_lets_go_of_its_folder_even_if_it_cannot_record_its_end(tmp_path):
    with pytest.raises(ValueError, match="JSON"), sweep_state_of(small_sweep(tmp_path)) as sweep_state:
        sweep_state.add({"seed": math.inf}, {"seed": math.inf})
    assert not lease.is_held(sweep_state.folder)


@pytest.mark.parametrize("scheduler", ["pbt", PopulationBasedTraining(hyperparam_mutations={"clip": [1, 2]})])
def test_pbt_is_the_same_by_name_and_as_an_object(scheduler):
    given = {"space": {"clip": {"grid": [1, 2]}}, "scheduler": scheduler, "trials": 6}
    options = read_value(Tune, given, Place())
    assert Space(options.space).max_trials(options) == 6
    with pytest.raises(distrain.InputError, match="pbt is a search of its own"):
        read_value(Tune, given | {"search": "optuna"}, Place())


def test_the_keys_that_a_pbt_object_mutates_must_be_able_to_change(tmp_path):
    scheduler = PopulationBasedTraining(hyperparam_mutations={"batch_size": [1, 2]})
    with pytest.raises(distrain.InputError, match="batch_size cannot change mid-run"):
        distrain.tune(small_sweep(tmp_path).config, {"tune.scheduler": scheduler})


@pytest.fixture
def on_no_ray(monkeypatch):
    """A sweep goes as far as starting its workers. Returns the `cluster` settings with which it asked for a Ray."""
    clusters = []
    demand = SimpleNamespace(max_workers=1, places=1, capacity=lambda: 1, expects_hosts=bool, describe=lambda: "1 CPU")
    monkeypatch.setattr(sweep, "connected", lambda cluster, *rest: contextlib.nullcontext(clusters.append(cluster)))
    monkeypatch.setattr(sweep.Demand, "at_start", lambda *given: demand)
    monkeypatch.setattr(sweep, "check_hosts", lambda *given: None)
    monkeypatch.setattr(sweep, "SupervisorPool", lambda *given: mock.MagicMock())
    monkeypatch.setattr(sweep, "_run_tune", mock.Mock(side_effect=Reached))
    return clusters


class Reached(Exception):
    pass


@pytest.mark.parametrize("workers", [[0, 1], [1, 0]])
def test_no_trial_may_have_no_workers(tmp_path, on_no_ray, workers):
    with pytest.raises(distrain.InputError, match="needs at least 1"):
        distrain.tune(small_sweep(tmp_path, {"cluster.workers": {"grid": workers}}).config)


def test_an_embedded_ray_is_sized_for_the_largest_trial(tmp_path, on_no_ray):
    space = {"cluster.workers": {"grid": [2, 3, 1]}, "cluster.cpus": {"uniform": [0.5, 2]}}
    with pytest.raises(Reached):
        distrain.tune(small_sweep(tmp_path, space).config)
    assert [(each.workers, each.cpus) for each in on_no_ray] == [(3, 2)]


def with_finished_trials(project, *trials):
    """Starts the sweep, and trains these of its trials in this process."""

    def train(dispatcher, *rest):
        sweep_state = dispatcher._sweep
        for params in trials:
            record = sweep_state.add(params, params)
            config = trial_config(sweep_state.config, sweep_state.base, params, str(sweep_state.folder_of(record)))
            training.train(replace(config, cluster=replace(config.cluster, workers=0)), sweep_state.base, None)
            sweep_state.update(record, state="finished")
        raise Reached

    with mock.patch.object(sweep, "_run_tune", train), pytest.raises(Reached):
        distrain.tune(project.config)
    return project


@pytest.mark.parametrize("trials", [[], [{"seed": 1}]])
def test_a_refused_override_leaves_a_sweep_as_it_was(tmp_path, on_no_ray, trials):
    project = with_finished_trials(small_sweep(tmp_path), *trials)
    before = [(project.dir / name).read_text() for name in ("config.yaml", "sweep.json")]
    with pytest.raises(distrain.InputError, match="only 1 trial can ever run at once"):
        distrain.resume(project.dir, ["tune.concurrent=64", "epochs=2"])
    assert [(project.dir / name).read_text() for name in ("config.yaml", "sweep.json")] == before
    with pytest.raises(Reached):
        distrain.resume(project.dir, ["epochs=2"])
    assert "epochs: 2" in (project.dir / "config.yaml").read_text()


@pytest.mark.parametrize(("table", "key"), [("t.parquet", "data.train"), ("v.parquet", "data.valid")])
def test_a_sweep_does_not_go_on_with_changed_data(tmp_path, on_no_ray, table, key):
    project = with_finished_trials(small_sweep(tmp_path), {"seed": 1}).table(table, v=[2])
    with pytest.raises(distrain.InputError, match=f"{key}: the data is not what trial 000"):
        distrain.resume(project.dir)
    with pytest.raises(Reached):
        distrain.resume(project.table(table, v=[1]).dir)


def test_a_sweep_over_tables_goes_on_until_one_that_a_trial_has_used_changes(tmp_path, on_no_ray):
    tables = ["t.parquet", "u.parquet", "w.parquet"]
    project = (
        small_sweep(tmp_path, {"data.train": {"grid": tables}}).table("u.parquet", v=[2]).table("w.parquet", v=[3])
    )
    with_finished_trials(project, *({"data.train": table} for table in tables[:2]))
    with pytest.raises(Reached):
        distrain.resume(project.table("w.parquet", v=[4]).dir)
    with pytest.raises(distrain.InputError, match=r"data\.train: the data is not what trial 001"):
        distrain.resume(project.table("u.parquet", v=[4]).dir)


def test_a_sweep_goes_on_after_an_unused_table_has_changed_and_a_used_one_has_gone(tmp_path, on_no_ray):
    project = small_sweep(tmp_path, {"data.train": {"grid": ["t.parquet", "u.parquet"]}}).table("u.parquet", v=[2])
    with_finished_trials(project, {"data.train": "u.parquet"}).table(v=[5])
    with pytest.raises(Reached):
        distrain.resume(project.dir)
    project = small_sweep(tmp_path / "b", {"data.train": {"grid": ["t.parquet", "v.parquet"]}})
    with_finished_trials(project.table("gone.parquet", v=[2]), {"data.train": "gone.parquet"})
    (project.folder / "gone.parquet").unlink()
    with pytest.raises(Reached):
        distrain.resume(project.dir)


def test_a_sweep_that_has_saved_nothing_takes_any_data(tmp_path, on_no_ray):
    with pytest.raises(Reached):
        distrain.resume(with_finished_trials(small_sweep(tmp_path)).table(v=[2]).dir)
