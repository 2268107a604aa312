"""Learning rates, scheduled parameters, groups, averages and several optimizers."""

import pytest
import torch
from forks import finish
from kit import Project, series, vectors
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import distrain

HALVING = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 1, "gamma": 0.5}
PROGRESS = vectors("progress")
EVENTS = ("epoch", "batch", "optimizer_step", "scheduler")


def level(folder, rows=1, **config):
    data = {"train": "t.parquet", "valid": "t.parquet", "shuffle": False}
    settings = {"task": "samples.py:Level", "data": data, "batch_size": 1, "log": {"every": 1}}
    return Project(folder, **settings | {"optimizer": {"use": "torch.optim:SGD", "lr": 0.8}} | config).table(
        v=[1] * rows
    )


def rates(run):
    return [rate for _, rate in series(run, "lr")]


def test_a_scheduler_advances_once_per_update_and_a_curve_ends_with_the_run(tmp_path):
    settings = {"rows": 8, "epochs": 3, "accumulate": {1: 2, 2: 4}}
    run = level(tmp_path / "a", lr_scheduler=HALVING, **settings).train()
    assert rates(run) == [0.8 / 2**n for n in range(14)]
    assert run.progress["scheduler"]["total"]["completed"] == 14
    run = level(tmp_path / "b", **settings).train("optimizer.lr={linear: [13, 0]}")
    assert rates(run) == pytest.approx(range(13, -1, -1))
    assert run.weights("latest")["w"].item() == pytest.approx(-sum(range(14)))


def test_a_scheduler_does_not_advance_on_a_skipped_step(tmp_path):
    run = level(tmp_path, epochs=1, lr_scheduler=HALVING).table(v=[1, float("nan"), 1]).train()
    assert rates(run) == [0.8, 0.4, 0.4]


def test_a_scheduler_can_follow_epochs_or_the_validation_score(tmp_path):
    run = level(tmp_path / "a", rows=2, epochs=2, lr_scheduler=HALVING | {"every": "epoch"}).train()
    assert rates(run) == [0.8, 0.8, 0.4, 0.4]
    plateau = {"use": "torch.optim.lr_scheduler:ReduceLROnPlateau", "patience": 1, "factor": 0.5}
    assert rates(level(tmp_path / "b", epochs=5, lr_scheduler=plateau).train()) == [0.8, 0.8, 0.8, 0.4, 0.4]


class Echo(distrain.Task):
    def __init__(self, fail_at=None):
        super().__init__()
        self.w, self.fail_at, self.calls = nn.Parameter(torch.zeros(())), fail_at, {}

    def loss(self, batch, ctx):
        self.calls[ctx.epoch] = self.calls.get(ctx.epoch, -1) + 1
        if [ctx.epoch, self.calls[ctx.epoch]] == self.fail_at:
            raise ZeroDivisionError
        return {"loss": self.w, "seen": ctx.params.get("forcing"), "mode": self.training, "at": ctx.step}


def test_params_follow_their_curves_and_take_their_eval_values(tmp_path):
    project = level(
        tmp_path, rows=3, epochs=1, params={"forcing": {"linear": [1, 0.5], "eval": 0}}, validate={"every": 2}
    )
    run = distrain.train(project.config, {"task": Echo})
    assert series(run, "seen") == series(run, "forcing") == [(1, 1), (2, 0.75), (3, 0.5)]
    assert series(run, "seen", "valid") == series(run, "mode", "valid") == [(2, 0), (3, 0)]
    assert (series(run, "mode"), series(run, "at")) == ([(1, 1), (2, 1), (3, 1)], [(1, 0), (2, 1), (3, 2)])


def counted(folder, case, **overrides):
    given = case["config"]
    scheduler = given["scheduler"] and HALVING | {"every": given["scheduler"].replace("step", "update")}
    settings = {"epochs": given["epochs"], "steps": given["max_steps"], "accumulate": given["accumulate"]}
    project = level(folder, given["batches_per_epoch"], lr_scheduler=scheduler, **settings)
    distrain.train(project.config, {"task": {"use": Echo}, "data.valid": None} | overrides)
    return project.open().progress


@pytest.mark.parametrize("case", PROGRESS["runs"] + PROGRESS["resumed"])
def test_counters_are_lightnings(tmp_path, case):
    if "resume_after_epochs" in case:
        counted(tmp_path, case, epochs=case["resume_after_epochs"])
    expected = {event: case["counters"][event] for event in EVENTS}
    if "defect" in case:  # the epoch that was cut short stays open
        open_epoch = expected["epoch"]["total"] | {"processed": 3, "completed": 3}
        expected["epoch"] = {"total": open_epoch, "current": open_epoch}
    assert counted(tmp_path, case) == expected


@pytest.mark.parametrize("case", PROGRESS["failed"])
def test_counters_show_the_batch_that_raised_and_then_count_it_as_an_attempt(tmp_path, case):
    with pytest.raises(ZeroDivisionError):
        counted(tmp_path, case, **{"task.fail_at": case["fail_at"]})
    expected = {event: case["counters"][event] for event in EVENTS}
    for stages in expected["optimizer_step"].values():  # the forward pass is not inside the optimizer's step here
        stages["ready"] = stages["completed"]
    assert distrain.open(tmp_path / "out").progress == expected


class Pair(distrain.Task):
    def __init__(self):
        super().__init__()
        self.maker, self.critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 1))

    def loss(self, batch, ctx):
        real = batch["x"]
        fake = self.critic(self.maker(real.flip(1)))
        if ctx.optimizer == "maker":
            return (fake - 1).square().mean()
        return (self.critic(real) - 1).square().mean() + fake.square().mean()


def pair(folder, **config):
    x, task = torch.randn(10, 2, generator=torch.Generator().manual_seed(0)), Pair()
    settings = {"task": "test_schedules:Pair", "data": {"train": "t.parquet", "shuffle": False}, "batch_size": 4}
    project = Project(folder, **settings, epochs=2, init_from="first.safetensors", **config).table(x=x.tolist())
    save_file(task.state_dict(), folder / "first.safetensors")
    return project, task, [{"x": part} for part in x.split(4)] * 2


def step(task, optimizer, batch, turn=None):
    task.zero_grad()
    task.loss(batch, distrain.Context(0, 0, {}, turn)).backward()
    optimizer.step()


@pytest.mark.parametrize("ranks", [0, 3])
@pytest.mark.processes
def test_several_optimizers_take_turns_as_in_plain_pytorch(tmp_path, ranks):
    sgd = {"use": "torch.optim:SGD", "lr": 0.1, "momentum": 0.5}
    turns = {name: sgd | {"module": name} for name in ("critic", "maker")}
    project, task, batches = pair(tmp_path, optimizer=None, optimizers=turns)
    optimizers = {name: torch.optim.SGD(getattr(task, name).parameters(), lr=0.1, momentum=0.5) for name in turns}
    for batch in batches:
        for name, optimizer in optimizers.items():
            step(task, optimizer, batch, name)
    run = finish(project, ranks=ranks)
    torch.testing.assert_close(run.weights(), task.state_dict(), rtol=0, atol=1e-5)
    assert {"critic/loss", "maker/loss", "maker/grad_norm"} <= set(run.history.column_names)
    assert run.progress["optimizer_step/maker"]["total"]["completed"] == 6


def test_groups_freezing_and_the_average_match_plain_pytorch(tmp_path):
    groups = [{"match": ["*.bias", "critic.1"], "weight_decay": 0}, {"match": "critic.2", "lr": 0.001}]
    optimizer = {"use": "torch.optim:AdamW", "lr": 0.05, "weight_decay": 0.5, "groups": groups}
    project, task, batches = pair(tmp_path, optimizer=optimizer, freeze=["maker"], ema=0.5)
    first, norm, last = task.critic
    by_hand = [{"params": [first.weight]}, {"params": [last.weight], "lr": 0.001}]
    by_hand.append({"params": [first.bias, last.bias, *norm.parameters()], "weight_decay": 0})
    adam, states = torch.optim.AdamW(by_hand, lr=0.05, weight_decay=0.5), []
    for batch in batches:
        step(task, adam, batch)
        states.append({name: value.clone() for name, value in task.state_dict().items()})
    weights = [2**n for n in range(6)]
    expected = {name: sum(w * s[name] for w, s in zip(weights, states, strict=True)) / 63 for name in states[0]}
    project.train("epochs=1")
    torch.testing.assert_close(project.train().weights(), expected, rtol=0, atol=1e-5)


class Impatient(torch.optim.lr_scheduler.ReduceLROnPlateau):
    def __init__(self, optimizer):
        super().__init__(optimizer, patience=0)


@pytest.mark.parametrize(
    "plateau",
    [
        {"use": "torch.optim.lr_scheduler:ReduceLROnPlateau", "patience": 0},
        {"use": "test_schedules:Impatient", "every": "validation"},
    ],
)
def test_plateau_follows_the_validations_mode(tmp_path, plateau):
    project = level(tmp_path, epochs=4, lr_scheduler=plateau, validate={"mode": "max", "metric": "at"})
    assert rates(distrain.train(project.config, {"task": Echo})) == [0.8] * 4


def test_a_plateau_of_ones_own_is_refused_where_it_would_get_no_score(tmp_path):
    with pytest.raises(distrain.InputError, match=r"lr_scheduler\.every: Impatient needs a score"):
        level(tmp_path, epochs=1, lr_scheduler="test_schedules:Impatient").train()


class Tied(distrain.Task):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(1, 1) for _ in range(3))
        self.last.weight = self.first.weight

    def loss(self, batch, ctx):
        hidden = self.first(batch["v"].float()[:, None]).requires_grad_()
        return self.last(checkpoint(self.middle, hidden, use_reentrant=True)).square().mean()


def test_a_tied_weight_freezes_under_either_name_and_a_checkpointed_module_trains(tmp_path):
    project = level(tmp_path, epochs=1, freeze=["last"])
    turns = {name: {"use": "torch.optim:SGD", "lr": 0.1, "module": name} for name in ("first", "middle")}
    given = {"task": Tied, "optimizer": None, "optimizers": turns, "data.valid": None}
    after = distrain.train(project.config, given).weights()
    still = {f"optimizers.{name}.lr": 0 for name in turns} | {"dir": tmp_path / "still"}
    before = distrain.train(project.config, given | still).weights()
    assert {name for name in after if after[name] != before[name]} == {"first.bias", "middle.weight", "middle.bias"}
