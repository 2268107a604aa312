"""What schedulers and searchers decide, played to them without Ray."""

import itertools
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import TESTS, Project
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

import distrain
from distrain.checkpoint import store
from distrain.config.loading import load_config
from distrain.ray.tune import results
from distrain.ray.tune.scheduling import build_scheduler
from distrain.ray.tune.searching import Search
from distrain.ray.tune.space import Space
from distrain.runs.attempt import plan_of
from distrain.runs.config_file import stored_config
from distrain.runs.metadata import SweepMetadata
from distrain.runs.outcome import Outcome
from distrain.schedule.plan import Extent
from distrain.storage import Location
from distrain.sweeps.stopping import LaggedMedian
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.warmup import warmup_steps

RANGE, GRID = {"clip": {"uniform": [0, 9]}}, {"clip": {"grid": list(range(9))}}
SCHEDULERS = "torch.optim.lr_scheduler"


def config_of(folder="sweep", **settings):
    usual = {"task": "samples.py:Level", "data": {"train": "t.parquet", "valid": "t.parquet"}, "dir": str(folder)}
    usual |= {"epochs": 16, "batch_size": 1, "optimizer": {"use": "torch.optim:SGD", "lr": 0.1}}
    return load_config(usual | settings)


@dataclass(eq=False)
class Trial:
    trial_id: str


def ends(curves, warmups=None, **tune):
    """The step at which each trial ends, when they run in turn. A trial has 16 steps, each with a validation."""
    config = config_of(tune=tune)
    scheduler = build_scheduler(SweepState(config, ".", print), Space(config.tune.space), plan_of(config, Extent(1)))
    found = []
    for number, curve in enumerate(curves):
        scheduler.on_trial_add(None, trial := Trial(str(number)))
        for step in range(1, 17):
            heard = results.tune_result({}, curve(step), "min", step, step, step)
            heard |= {results.LENGTH: 16, results.WARMUP: (warmups or {}).get(number, 0)}
            if step == 16 or scheduler.on_trial_result(None, trial, heard) == scheduler.STOP:
                break
        found.append(step)
    return found


def worsening(count):
    return [lambda step, level=level: level + 1 / step for level in range(count)]


def test_a_grid_runs_to_its_end_unless_a_scheduler_is_asked_for():
    assert ends(worsening(9), space=GRID) == ends(worsening(9), space=GRID | {"ema": RANGE["clip"]}) == [16] * 9
    assert ends(worsening(5), space=GRID, scheduler="asha") == [16, 16, 16, 1, 1]
    assert ends(worsening(5), space=GRID, reduction=3) == [16, 16, 16, 1, 1]
    assert ends(worsening(3), space=GRID, scheduler="asha", grace=0.125) == [16, 2, 2]


def test_by_default_only_a_trial_that_is_far_behind_five_others_is_stopped():
    assert ends(worsening(7), space=RANGE) == [16] * 5 + [4, 4]
    slow_starter = [lambda step: 1 / step] * 8 + [lambda step: 1.9 / step if step < 12 else 0]
    assert ends(slow_starter, space=RANGE) == [16] * 9


@pytest.mark.parametrize(("mode", "expected"), [(None, [16, 1, 1]), ("max", [16, 16, 16])])
def test_a_scheduler_object_is_given_the_score_and_keeps_a_mode_of_its_own(mode, expected):
    assert ends(worsening(3), space=GRID, scheduler=ASHAScheduler("rows", mode=mode, max_t=16)) == expected


@pytest.mark.parametrize("scheduler", ["auto", "asha", "median"])
def test_no_trial_is_judged_in_its_warm_up(scheduler):
    curves = [lambda step: 1 / step] * 6 + [lambda step: 5 if step <= 9 else 0]
    assert ends(curves, {6: 9}, space=RANGE, scheduler=scheduler)[-1] == 16
    assert ends(curves, space=RANGE, scheduler=scheduler)[-1] <= 4


@given(st.lists(st.lists(st.floats(0, 9), min_size=8, max_size=8), max_size=12))
def test_the_default_never_stops_a_trial_that_is_level_with_the_best_of_the_others(curves):
    rule = LaggedMedian()
    for number, curve in enumerate(curves):
        for step, loss in enumerate(curve, 1):
            rule.stops(str(number), step, 8, loss)
    assert not any(rule.stops("x", step, 8, min(each)) for step, each in enumerate(zip(*curves, strict=True), 1))


def lr_scheduler(name, **arguments):
    return {"lr_scheduler": {"use": f"{SCHEDULERS}:{name}", **arguments}}


def staircase(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step // 5 + 1, 4) / 4)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 0),
        ({"optimizer": {"use": "torch.optim:SGD", "lr": {"cosine": [1, 0], "warmup": 0.25}}}, 40),
        ({"optimizer": {"use": "torch.optim:SGD", "groups": [{"match": "w", "lr": {"constant": 1, "warmup": 7}}]}}, 7),
        ({"params": {"beta": {"constant": 1, "warmup": 900}}}, 160),
        (lr_scheduler("OneCycleLR", max_lr=1, total_steps=160, pct_start=0.25), 39),
        (lr_scheduler("LinearLR", total_iters=3, every="epoch"), 30),
        (lr_scheduler("CosineAnnealingWarmRestarts", T_0=20), 0),
        (lr_scheduler("ReduceLROnPlateau"), 0),
        ({"lr_scheduler": {"use": staircase}}, 15),
    ],
)
def test_the_warm_up_of_a_curve_or_a_torch_scheduler_is_known(settings, steps):
    config = config_of(**settings)
    assert warmup_steps(config, plan_of(config, Extent(10))) == steps


def test_a_sweep_stored_under_another_default_goes_on_but_never_turns_into_pbt(tmp_path):
    project = shutil.copytree(TESTS / "stored/format-1-sweep", tmp_path / "project")
    folder = Location(str(project / "sweep"))
    metadata = SweepMetadata.read(folder)
    users_own = {"tune": {"space": {"optimizer.lr": {"grid": [0.5, 0.25, 1.0, 0.125]}}, "trials": 3}}
    with SweepState(*stored_config(folder, metadata, users_own), print) as sweep_state:
        assert [record.state for record in sweep_state.trials] == ["finished", "stopped", "open"]
    refusal = pytest.raises(distrain.InputError, match=r"tune\.scheduler: asha -> pbt")
    with refusal, SweepState(*stored_config(folder, metadata, ["tune.scheduler=pbt"]), print):
        pass


@pytest.fixture
def searched(tmp_path, monkeypatch):
    """Starts or continues a sweep whose trials score (clip - 3)**2 at once. Returns each trial's clip."""

    def history(sweep_state, record):
        return [results.tune_result({}, (record.point["clip"] - 3) ** 2, "min", 1, 1, 1)] * (record.state != "open")

    def run(name, search, trials, at_once=1):
        config = config_of(tmp_path / name, tune={"space": RANGE, "search": search, "trials": trials})
        with SweepState(config, str(tmp_path), print) as sweep_state:
            sweep_state.begin()
            asked = Search(sweep_state, Space(config.tune.space))
            while records := [record for _ in range(at_once) if (record := asked.propose())]:
                for record in records:
                    sweep_state.update(record, state="finished")
                    asked.conclude(record)
            return [record.point["clip"] for record in sweep_state.trials]

    monkeypatch.setattr(results, "history", history)
    monkeypatch.setattr(SweepState, "has_saved", lambda sweep_state, record: True)
    return run


def test_optuna_goes_on_as_if_it_had_never_stopped_and_no_pickle_is_written_or_read(searched, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    searched("a", "optuna", 3)
    assert not list(tmp_path.rglob("*.pkl"))
    (tmp_path / "a" / "searcher.pkl").write_bytes(pickle.dumps(Touch()))
    searched("a", "optuna", 12)
    assert searched("a", "optuna", 15) == searched("b", "optuna", 15) and not (tmp_path / "ran").exists()


def test_optuna_repeats_nothing_after_trials_that_ran_side_by_side(searched):
    searched("a", "optuna", 14, at_once=4)
    clips = [searched("a", "optuna", trials) for trials in range(15, 23)][-1]
    assert len(set(clips)) == 22 and sum(abs(clip - 3) for clip in clips[14:]) / 8 < 1.75  # at random it is 2.5


class Listed(Searcher):
    """Proposes the given values in order. `heard` has the score that it was told for each."""

    def __init__(self, values):
        super().__init__()
        self._values, self._open, self.heard = iter(values), {}, []

    def set_search_properties(self, metric, mode, config, **spec):
        self._metric, self._mode = metric, mode
        return True

    def suggest(self, trial_id):
        self._open[trial_id] = next(self._values, None)
        return Searcher.FINISHED if self._open[trial_id] is None else {"clip": self._open[trial_id]}

    def on_trial_complete(self, trial_id, result=None, error=False):
        value = self._open.pop(trial_id)
        self.heard += [] if error else [(value, result["score"])]


class Teachable(Listed):
    def add_evaluated_point(self, parameters, value, **details):
        self.heard.append((parameters["clip"], value))


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 5])), ids=str)
def test_a_searcher_of_the_users_own_hears_each_stored_trial_once_and_repeats_none(searched, order):
    assert searched("a", Listed([1, 2]), 2) == [1, 2]
    assert searched("a", again := Listed(order), 9) == [1, 2, 5]
    assert sorted(again.heard) == [(1, 4), (2, 1), (5, 4)]


def test_a_searcher_that_takes_points_is_given_those_that_it_does_not_propose_again(searched):
    searched("a", Teachable([1, 2]), 2)
    assert searched("a", again := Teachable([8, 2, 7]), 3) == [1, 2, 7]
    assert again.heard == [(1, 4), (2, 1), (7, 16)]


def test_a_trial_that_pbt_takes_back_to_an_earlier_step_keeps_its_best_checkpoint(tmp_path):
    settings = {"data": {"train": "t.parquet", "valid": "t.parquet"}, "batch_size": 1, "epochs": 4}
    tune = {"space": {"clip": {"uniform": [1, 9]}}, "scheduler": "pbt"}
    project = Project(
        tmp_path,
        task={"use": "samples.py:Marks", "marks": [7.0, 6, 1, 8]},
        **settings,
        tune=tune,
        optimizer={"use": "torch.optim:SGD", "lr": 1},
    )
    project.table(v=[1.0])
    with SweepState(load_config(project.config), str(tmp_path), print) as sweep_state:
        giver, taker = (sweep_state.add({"clip": clip}, {"clip": clip}) for clip in (2, 3))
        donor = project.train(f"dir={sweep_state.folder_of(giver)}", "epochs=1").latest
        best = project.train(f"dir={sweep_state.folder_of(taker)}").weights("best")
        sweep_state.adopt(taker, donor, giver.name)
        sweep_state.mutate(taker, {"clip": 4}, {"clip": 4})
        assert store.committed(sweep_state.folder_of(taker))[-1].step == 1
        project.train(f"dir={sweep_state.folder_of(taker)}", "epochs=2")
        sweep_state.record(taker, Outcome("finished"))
    sweep = project.open()
    assert (sweep.best.name, sweep.best.value, sweep.best.best_step, sweep.best.params) == ("001", 1, 3, {"clip": 3})
    torch.testing.assert_close(sweep.weights(), best, rtol=0, atol=0)
    assert sweep.best.run.latest.step == 2
