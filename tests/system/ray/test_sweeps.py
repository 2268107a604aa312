"""Sweeps on real Ray. Most share one, as in a program that has called ray.init itself."""

import os
import shutil
import signal
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import ray
from forks import finish
from kit import TESTS, Project, assert_same_run, cli, fragile, series, succeeded, wait_until
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, MedianStoppingRule
from safetensors.torch import load_file

import distrain
from distrain.ray.cluster import embedded

pytestmark = pytest.mark.ray


def bowl(folder, xs=(), workers=2, epochs=4, **options):
    """Two steps an epoch."""
    tune = {"space": {"task.x": {"grid": list(xs)}}, "scheduler": "none", "concurrent": 1} | options
    settings = {"task": {"use": "bowls.py:Bowl", "notes": "."}, "data": {"train": "t.parquet", "valid": "v.parquet"}}
    settings |= {
        "epochs": epochs,
        "batch_size": 2,
        "checkpoint": {"every": 1},
        "cluster": {"workers": workers, "gpus": 0},
    }
    project = Project(folder, **settings, tune=tune)
    shutil.copy(TESTS / "support" / "bowls.py", folder)
    return project.table(v=[0] * 4).table("v.parquet", v=[-1, 3, -2])


def calls(project):
    path = project.folder / "calls"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def by_x(sweep):
    return {trial.params["task.x"]: trial for trial in sweep.ranking()}


def test_a_killed_sweep_goes_on_mid_trial_and_asha_remembers_its_rungs(tmp_path):
    project = bowl(tmp_path, [3, 4, 5, 9], scheduler="asha", grace=0.25, trials=3)
    (tmp_path / "5-at-1").write_text("wait")
    driver = project.start("task.rise=0.05", verb="tune")
    try:
        wait_until(lambda: ["5", "1"] in [call[:2] for call in calls(project)] or driver.poll() is not None)
        wait_until(lambda: driver.poll() is not None or by_x(project.open())[5].run.latest)
        assert project.open().status == "running", project.log
    finally:
        os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()
    (tmp_path / "5-at-1").unlink()
    assert project.open().status == "interrupted"
    said = succeeded(cli("resume", project.dir, "tune.trials=4", cwd="/")).stdout
    sweep = project.open()
    ends = {x: (trial.status, trial.run.step) for x, trial in by_x(sweep).items()}
    assert ends == {3: ("finished", 8), 4: ("stopped_early", 2), 5: ("stopped_early", 2), 9: ("stopped_early", 2)}
    counts = Counter(tuple(call[:2]) for call in calls(project) if call[1] != "0")  # the first step is probed too
    redone = [call for call, count in counts.items() if count > 2]
    assert redone == [("5", "1")]
    best = sweep.best
    assert (best.params, best.best_step, best.value) == ({"task.x": 3}, 4, pytest.approx(1 / 4 + 0.15))
    assert [each.step for each in sweep.best.run.checkpoints] == [4, 8] and "trials/000/checkpoints/step-4" in said
    succeeded(cli("export", project.dir, tmp_path / "best"))
    assert load_file(tmp_path / "best")["w"] == sweep.best.run.weights("best")["w"] != sweep.weights("latest")["w"]


class TestOnOneRay:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def four_cpus(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(embedded, "cores", lambda: 1)
            with embedded.running(4):
                yield

    @pytest.fixture(autouse=True)
    def nothing_stays_reserved(self):
        yield
        wait_until(lambda: ray.available_resources().get("CPU") == 4, 60)
        wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}, 60)

    def test_what_can_never_fit_is_refused_with_what_there_is(self, tmp_path):
        with pytest.raises(distrain.InputError, match=r"8 workers: 8 CPU in all; the cluster has 4 CPU on 1 host"):
            distrain.tune(bowl(tmp_path, [1], workers=8).config)
        with pytest.raises(distrain.InputError, match="only 2 trials can ever run at once"):
            distrain.tune(bowl(tmp_path, [1, 2, 3], concurrent=3).config)
        assert not (tmp_path / "out").exists()

    def test_a_wait_for_room_says_what_for_and_ends(self, tmp_path, capsys):
        with pytest.raises(distrain.RunFailed, match=r"gave up after 7\.0s \(cluster\.wait\)"):
            fragile(tmp_path).train("cluster.workers=1", "cluster.resources={walrus: 1}", "cluster.wait=7s")
        assert "waiting up to 7.0s for room for 1 worker: 1 CPU, 1 walrus in all" in capsys.readouterr().out

    def test_failures_sink_nothing_and_only_those_worth_it_are_retried(self, tmp_path):
        project = bowl(tmp_path, [99, 1, 5, 3], workers=1, epochs=17)
        (tmp_path / "1-at-3").write_text("kill")
        (tmp_path / "3-at-5").write_text("raise")
        trials = by_x(distrain.tune(project.config))
        assert {x: trial.status for x, trial in trials.items()} == {
            99: "failed",
            1: "finished",
            5: "finished",
            3: "failed",
        }
        assert trials[99].reason == "diverged" and "the share went away" in trials[3].run.error
        assert "died" in trials[1].run.attempts[1]["reason"]
        assert [step for step, _ in series(trials[1].run, phase="valid")] == list(range(2, 35, 2))
        (tmp_path / "3-at-5").unlink()
        before = len(calls(project))
        sweep = distrain.resume(project.dir)
        assert [call[:2] for call in calls(project)[before:]] == [["3", str(step)] for step in range(5, 34)]
        assert (sweep.status, sweep.best.params, by_x(sweep)[99].status) == ("finished", {"task.x": 3}, "failed")

    def test_a_trial_on_used_workers_equals_its_own_config_trained_alone(self, tmp_path):
        space = {"accumulate": {"grid": [1, {1: 3}]}, "optimizer.lr.cosine.1": {"loguniform": [1e-4, 1e-2]}}
        options = {"space": space, "scheduler": "none", "trials": 4, "concurrent": 1}
        project = fragile(tmp_path, tune=options, cluster={"workers": 2, "gpus": 0})
        sweep = distrain.tune(project.config)
        assert sweep.trials["step"].to_pylist() == [12, 6, 12, 6]
        words = ["train", f"{project.dir}/trials/003/config.yaml", f"dir={project.dir}-alone", "cluster.workers=0"]
        project.dir = Path(f"{project.dir}-alone")
        assert_same_run(distrain.open(f"{sweep.dir}/trials/003"), finish(project, ranks=2, words=words))

    def test_a_trial_heals_in_place_and_the_next_has_the_same_workers(self, tmp_path):
        project = bowl(tmp_path, [1, 3])
        # A worker that is lost while it writes the best checkpoint sends the trial back instead.
        (tmp_path / "1-at-3").write_text("kill after out/trials/000/checkpoints/step-2/manifest.json")
        trials = by_x(distrain.tune(project.config, ["checkpoint.every=100"]))
        assert [[each.get("in_place") for each in trials[x].run.attempts] for x in (1, 3)] == [[None, True], [None]]
        assert series(trials[1].run, phase="valid") == [(step, pytest.approx(4 + 1 / step)) for step in (2, 4, 6, 8)]
        assert len({call[2] for call in calls(project)} - {str(os.getpid())}) == 3

    def test_trials_share_a_mapped_mixture_and_are_judged_across_budgets(self, tmp_path):
        (tmp_path / "code.py").write_text("def scale(batch, by): return {**batch, 'v': [by * v for v in batch['v']]}")
        mix = {name: {"from": f"{name}.parquet", "weight": 1} for name in "ab"}
        data = {"train": {"mix": mix}, "valid": "a.parquet", "map": {"use": "code.py:scale", "by": 1}}
        space = {"data.map.by": {"grid": [1, 5]}, "batch_size.total": {"grid": [20, 40]}}
        search = {"space": space, "scheduler": "asha", "grace": 0.25, "concurrent": 1}
        settings = {"batch_size": {"total": 20, "of": "n"}, "cluster": {"workers": 2, "gpus": 0}, "tune": search}
        project = Project(tmp_path, task="samples.py:Level", data=data, epochs=4, **settings)
        project.table("a.parquet", v=[1, 3] * 10, n=[2, 9] * 10).table("b.parquet", v=[7] * 6, n=range(1, 7))
        trials = distrain.tune(project.config).ranking()
        assert [(trial.params["data.map.by"], trial.value) for trial in trials] == [(1, 2), (1, 2), (5, 10), (5, 10)]
        assert [trial.run.epoch for trial in trials] == [3, 3, 0, 0]
        assert len([path for path in (project.dir / "prepared").iterdir() if path.is_dir()]) == 3 * 2  # sets x factors

    def test_optuna_on_two_groups_at_once_with_nothing_leaking_and_more_trials_later(self, tmp_path):
        options = {"space": {"task.x": {"uniform": [0, 9]}}, "search": "optuna", "trials": 10, "concurrent": None}
        project = bowl(tmp_path, **options, epochs=2)
        (tmp_path / "meet").write_text("4")  # the first trial's second step waits for the second trial
        sweep = distrain.tune(project.config)
        assert len({call[2] for call in calls(project)}) == 4
        firsts = {(call[0], call[2]): tuple(call[3:5]) for call in reversed(calls(project))}  # by trial and process
        assert set(firsts.values()) == {("1", "torch.float32")}
        assert all(trial.value == pytest.approx((x - 3) ** 2 + 1 / 4, abs=1e-5) for x, trial in by_x(sweep).items())
        times = {x: [float(call[5]) for call in calls(project) if call[0] == f"{x:g}"] for x in by_x(sweep)}
        assert any(a[1] > b[0] for a, b in pairwise(sorted((min(each), max(each)) for each in times.values())))
        more = distrain.tune(project.config, ["tune.trials=22", "tune.concurrent=1", "cluster.workers=1"])
        xs = more.trials["task.x"].to_pylist()
        assert xs[:10] == sweep.trials["task.x"].to_pylist() and len(set(xs)) == 22
        assert sum(abs(x - 3) for x in xs[10:]) / 12 < 1.75  # at random it is 2.5

    def test_pbt_goes_on_from_the_donors_weights_at_the_mutated_rate(self, tmp_path):
        space = {"optimizer.lr": {"uniform": [0.01, 1.0]}}
        project = bowl(tmp_path, workers=1, space=space, scheduler="pbt", trials=3, interval=0.25)
        sweep = distrain.tune(
            project.config, ["task=" + f"{tmp_path}/bowls.py:Slope", "optimizer.momentum=0", "log.every=1"]
        )
        runs = {trial.name: trial.run for trial in sweep.ranking()}
        assert {(run.status, run.step) for run in runs.values()} == {("finished", 8)}
        adoptions = [(run, event) for run in runs.values() for event in run.events if event["kind"] == "adoption"]
        assert adoptions and not (project.dir / "donors").exists()
        for run, event in adoptions:
            step, donor = event["step"], runs[event["message"].split()[-1]]
            before, rate = dict(series(run, "before")), dict(series(run, "lr"))
            assert before[step + 1] == dict(series(donor, phase="valid"))[step] < before[step] - rate[step]
            new = [change["new"] for change in run.changes if change["step"] == step][-1]
            assert before[step + 1] - before[step + 2] == pytest.approx(new) and new != rate[step]
            assert [step for step, _ in series(run)] == list(range(1, 9))

    def test_tunes_own_objects_fresh_workers_and_the_budget(self, tmp_path):
        median = MedianStoppingRule("rows", grace_period=4, min_samples_required=1)
        given = {
            "tune.space": {"task.x": tune.grid_search([3, 8]), "seed": tune.randint(0, 9)},
            "tune.scheduler": median,
        }
        project = bowl(tmp_path, [0], workers=1, trials=2, fresh_workers=True)
        assert distrain.tune(project.config, given | {"tune.budget": "0.001ms"}).trials.num_rows == 0
        trials = by_x(distrain.tune(project.config, given))
        assert (trials[3].status, trials[8].status) == ("finished", "stopped_early")
        assert len({call[2] for call in calls(project)}) == 2
        with pytest.raises(distrain.InputError, match="with it again"):
            distrain.resume(project.dir)

    def test_hyperband_pauses_and_stops_trials_and_groups_give_way_to_a_larger_one(self, tmp_path):
        halving = HyperBandScheduler("training_iteration", max_t=3, reduction_factor=3)
        project = bowl(tmp_path / "a", [9, 3, 5, 7, 8], workers=1, epochs=3)
        trials = by_x(distrain.tune(project.config, {"tune.scheduler": halving}))
        assert trials[3].status == "finished" and (trials[7].status, trials[7].run.step) == ("stopped_early", 2)
        project = bowl(tmp_path / "b", workers=1, epochs=1, space={"cluster.cpus": {"grid": [2, 4]}}, concurrent=2)
        assert distrain.tune(project.config).trials["status"].to_pylist() == ["finished"] * 2

    def test_a_sweep_stored_in_format_1_retries_its_failed_trial_and_grows(self, tmp_path):
        project = shutil.copytree(TESTS / "stored/format-1-sweep", tmp_path / "project")
        trials = distrain.resume(project / "sweep", ["tune.trials=4"]).trials
        assert trials["status"].to_pylist() == ["finished", "stopped_early", "finished", "stopped_early"]
        assert trials["value"].to_pylist() == [-2, -0.25, -4, -0.125]

    def test_failures_in_a_row_with_no_checkpoint_end_a_run(self, tmp_path):
        project = fragile(tmp_path, {"at": [0, 1], "fate": "kill"}, checkpoint={"every": 100})
        with pytest.raises(distrain.RunFailed, match="2 failures in a row"):
            project.train("cluster.workers=1", "cluster.max_failures=1")
        assert project.open().status == "failed"

    def test_eval_on_ray_workers_equals_the_validation(self, tmp_path):
        run = fragile(tmp_path).train()
        assert distrain.evaluate(run.dir, ["cluster.workers=2"]) == {"loss": pytest.approx(run.best.value, rel=1e-6)}
