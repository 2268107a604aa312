"""Groups with their own optimizer, beside the same optimizers in a plain loop."""

import copy

import pytest
import torch
from habitkit import STEPS, Base, assert_weights, batch_at, project
from kit import series
from spikekit import regression, rollbacks, use

import distrain
from distrain.engine.optim.combined_optimizer import CombinedOptimizer

ROOTS = {"match": "inner.weight", "use": "torch.optim:RMSprop", "lr": 0.003, "momentum": 0.5}
MUON = {"match": "inner.weight", "use": "torch.optim:Muon", "lr": 0.02}
HALVING = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 2, "gamma": 0.5}


def adamw(*groups):
    return {"use": "torch.optim:AdamW", "lr": 0.01, "weight_decay": 0.3, "groups": list(groups)}


def by_hand(task):
    decayed, biases = [task.outer.weight], [task.inner.bias, task.outer.bias]
    adam = torch.optim.AdamW([{"params": decayed}, {"params": biases, "weight_decay": 0}], 0.01, weight_decay=0.3)
    return adam, torch.optim.RMSprop([task.inner.weight], 0.003, momentum=0.5)


def plain_step(task, optimizers, step, clip=torch.inf):
    task.zero_grad()
    task.loss(batch_at(step), None).backward()
    torch.nn.utils.clip_grad_norm_(task.parameters(), clip)
    for optimizer in optimizers:
        optimizer.step()


def test_they_inherit_nothing_share_a_clip_and_a_scheduler_and_resume_exactly(tmp_path):
    settings = {"optimizer": adamw(ROOTS, {"match": "*.bias", "weight_decay": 0}), "lr_scheduler": HALVING, "clip": 0.1}
    whole, broken = (project(tmp_path / name, Base, **settings) for name in "ab")
    optimizers = by_hand(task := Base())
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
    for step in range(STEPS):
        plain_step(task, optimizers, step, clip=0.1)
        for scheduler in schedulers:
            scheduler.step()
    assert_weights(run := whole.train(), task)
    broken.train("steps=3")
    torch.testing.assert_close(broken.train().weights("latest"), run.weights("latest"), rtol=0, atol=0)


class Looks(distrain.Callback):
    def on_step(self, state, loss, applied):
        optimizer = state.optimizers["optimizer"]
        assert len(optimizer.state) == 4 and set(optimizer.state[state.task.inner.weight]) == {"momentum_buffer"}
        with open(f"{state.dir}.rates", "a") as file:
            print(*(group["lr"] for group in optimizer.param_groups), file=file)


def test_each_follows_its_own_curve_as_callbacks_see_also_in_a_run_made_longer(tmp_path):
    muon = MUON | {"lr": {"constant": 0.5, "cooldown": 2}}
    made = project(tmp_path, Base, optimizer=adamw(muon), callbacks=[f"{__name__}:Looks"], steps=3)
    made.train()
    run = made.train("steps=7")
    rates = [0.5, 0.25, 0.0, 0.5, 0.5, 0.25, 0.0]
    assert (tmp_path / "out.rates").read_text().splitlines() == [f"0.01 {rate}" for rate in rates]
    assert series(run, "lr")[-1] == (7, pytest.approx(0.01))


def test_the_state_has_the_usual_shape_and_keeps_what_belongs_to_no_parameter():
    def combined(task):
        adam, roots = by_hand(task)
        return CombinedOptimizer([adam, roots, adam])

    first = combined(task := Base())
    plain_step(task, [first], 0)
    first.optimizers[1].state["k"] = 7
    saved = copy.deepcopy(first).state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[0], [1], [2, 3]]
    assert ["square_avg" in each for each in saved["state"].values()] == [False, True, False, False]
    (second := combined(twin := copy.deepcopy(task))).load_state_dict(saved)
    for optimizer, trained in ((first, task), (second, twin)):
        optimizer.param_groups[1]["lr"] = 0.1
        plain_step(trained, [optimizer], 1)
    torch.testing.assert_close(twin.state_dict(), task.state_dict(), rtol=0, atol=0)
    assert second.optimizers[1].state["k"] == 7


def test_a_rollback_restores_what_a_groups_optimizer_learned(tmp_path):
    optimizer = {"use": "torch.optim:Adam", "lr": 0.01, "groups": [{"match": "*.weight", **use("Adaptive", lr=0.01)}]}
    run = regression(tmp_path, 16 * 100, optimizer=optimizer, spike={"snapshot_every": 20}).train()
    assert (run.status, rollbacks(run)) == ("finished", [(67, 60)])


@pytest.mark.parametrize(
    ("group", "settings", "message"),
    [
        (MUON | {"match": "inner"}, {}, r"groups\.0: Muon refuses .* It cannot train inner\.bias;"),
        (MUON | {"betas": [0.9, 0.9]}, {}, r"groups\.0\.betas: Muon takes no argument called betas"),
        (MUON | {"groups": []}, {}, r"groups\.0\.groups: a group cannot have this"),
        (MUON | {"lr": {"linear": [1, 0]}}, {"lr_scheduler": HALVING}, "a curve already"),
        (
            MUON,
            {"lr_scheduler": {"use": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1, "total_steps": 6}},
            "OneCycleLR refuses .*cycle_momentum",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, group, settings, message):
    with pytest.raises(distrain.InputError, match=message):
        project(tmp_path, Base, optimizer=adamw(group), **settings).train()
