"""A run whose length or ranking is changed."""

import json

import numpy as np
import pytest
import torch
from kit import Project, series

import distrain
from distrain.console import summary

SCHEDULERS = torch.optim.lr_scheduler


def level(folder, **config):
    """Four steps to an epoch."""
    data = {"train": "t.parquet", "valid": "t.parquet"}
    settings = {"task": "samples.py:Level", "data": data, "batch_size": 1, "epochs": 2, "log": {"every": 1}}
    return Project(folder, **settings | config).table(v=[1.0] * 4)


def values(run, name):
    return [value for _, value in series(run, name)]


def test_curves_and_a_share_of_warm_up_follow_the_new_length_and_the_change_is_shown(tmp_path, capsys):
    optimizer = {"use": "torch.optim:SGD", "lr": {"linear": [0.15, 0]}}
    project = level(tmp_path, optimizer=optimizer, params={"gain": {"constant": 1, "warmup": 0.75}})
    project.train()
    run = project.train("epochs=4")
    assert values(run, "lr")[8:] == pytest.approx(np.linspace(0.15, 0, 16)[8:])
    assert values(run, "gain")[7:13] == pytest.approx([1, 9 / 12, 10 / 12, 11 / 12, 1, 1])
    said = "from step 8 on, the curves span 16 steps, not 8"
    assert said in capsys.readouterr().out and f"  {said}" in summary.details(run)


def test_a_run_made_shorter_reaches_the_end_of_its_curve(tmp_path):
    project = level(tmp_path, optimizer={"use": "torch.optim:SGD", "lr": {"linear": [0.15, 0]}})
    project.train("epochs=4", "time_limit=0.001ms")
    assert values(project.train(), "lr") == pytest.approx(np.linspace(0.15, 0, 8))


class Scheduled(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        return {"loss": self.w * 0 + ctx.step, "score": torch.tensor(ctx.params["gain"])}


def test_eval_gives_a_checkpoint_the_curve_that_it_was_validated_under(tmp_path):
    project = level(tmp_path, task="test_longer:Scheduled", params={"gain": {"linear": [0, 7]}})
    project.train()
    assert project.train("epochs=4").best.step == 4
    assert [distrain.evaluate(project.dir, which=which)["score"] for which in ("best", "latest")] == [3, 7]


@pytest.mark.parametrize(
    ("name", "horizon", "arguments", "every"),
    [
        ("CosineAnnealingLR", "T_max", {}, "update"),
        ("CosineAnnealingLR", "T_max", {"eta_min": 0.01}, "epoch"),
        ("OneCycleLR", "total_steps", {"max_lr": 0.1}, "update"),
        ("LinearLR", "total_iters", {"start_factor": 1.0, "end_factor": 0.0}, "update"),
        ("PolynomialLR", "total_iters", {}, "epoch"),
    ],
)
def test_a_scheduler_that_would_run_out_is_refused_and_the_remedy_works(tmp_path, name, horizon, arguments, every):
    steps = 4 if every == "epoch" else 1  # to each advance
    scheduler = {"use": f"torch.optim.lr_scheduler:{name}", horizon: 8 // steps, "every": every, **arguments}
    (project := level(tmp_path, lr_scheduler=scheduler)).train()
    with pytest.raises(distrain.InputError, match=(remedy := f"lr_scheduler.{horizon}={16 // steps}")):
        project.train("epochs=4")
    assert project.open().status == "finished"
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], lr=0.05, momentum=0.9), []
    plain = getattr(SCHEDULERS, name)(optimizer, **{horizon: 16 // steps}, **arguments)
    for _ in range(16 // steps):
        wanted += [optimizer.param_groups[0]["lr"]] * steps
        optimizer.step()
        plain.step()
    assert values(project.train("epochs=4", remedy), "lr")[8:] == pytest.approx(wanted[8:])


@pytest.mark.parametrize(
    "scheduler", [{"use": "LinearLR", "total_iters": 8}, {"use": "CosineAnnealingLR", "T_max": 15}], ids=str
)
def test_a_scheduler_that_lasts_is_no_obstacle(tmp_path, scheduler):
    project = level(tmp_path, lr_scheduler=scheduler | {"use": f"torch.optim.lr_scheduler:{scheduler['use']}"})
    project.train()
    assert project.train("epochs=4").step == 16


def tabled(optimizer):
    return SCHEDULERS.LambdaLR(optimizer, lambda step: ([1.0] * 9)[step])


def of_betas(optimizer):
    return SCHEDULERS.LambdaLR(optimizer, lambda step: optimizer.defaults["betas"][0] if step else 1.0)


def test_a_scheduler_of_the_users_is_refused_only_if_it_would_fail_in_the_longer_run(tmp_path):
    (project := level(tmp_path / "a", lr_scheduler="test_longer:tabled")).train()
    with pytest.raises(distrain.InputError, match="past the end of its schedule"):
        project.train("epochs=4")
    project = level(tmp_path / "b", lr_scheduler="test_longer:of_betas", optimizer="torch.optim:Adam")
    project.train()
    assert project.train("epochs=4").step == 16


def test_a_run_that_minimised_a_score_goes_on_reranked(tmp_path, capsys):
    validate = {"metric": "score", "mode": "min", "every": 1, "patience": 1}
    project = level(tmp_path, task="test_longer:Scheduled", params={"gain": {"linear": [0, 7]}}, validate=validate)
    assert (project.train().status, project.open().best.step) == ("stopped_early", 1)
    facts = json.loads((project.dir / "run.json").read_text())
    del facts["code"]  # as in a run from before the mode had to be given
    (project.dir / "run.json").write_text(json.dumps(facts))
    distrain.resume(project.dir)
    assert "add validate.mode=max" in capsys.readouterr().out
    run = project.train("validate.mode=max")
    assert (run.status, run.best.step, run.attempts[-1]["step"]) == ("finished", 8, 3)
