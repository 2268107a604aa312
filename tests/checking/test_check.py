import itertools

import numpy as np
import pytest
import torch
from forks import launch
from kit import Project
from torch import nn

import distrain

CALLS = itertools.count()


class Flawed(distrain.Task):
    def __init__(self, flaw: str = ""):
        super().__init__()
        self.flaw, self.calls, self.warm = flaw, 0, False
        self.register_buffer("centre", torch.zeros(()))
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4) if flaw == "norm" else nn.Dropout(0.3))

    def loss(self, batch, ctx):
        x, y = batch["x"] + torch.randn_like(batch["x"]), batch["y"]
        x = x - (x.mean(0) if self.flaw == "mixing" else self.centre)
        errors = (self.net(x)[:, : y.shape[1]] - y)[torch.arange(y.shape[1]) < batch["y_length"][:, None]].square()
        self.calls += self.flaw == "counter"
        errors = errors * (1 + self.calls + self.warm + (next(CALLS) * ctx.step if self.flaw == "global" else 0))
        self.warm = self.warm or (self.flaw == "flag" and ctx.step == 0 and self.training)
        if self.flaw == "writing":
            self.net[0].bias.data.copy_(-x.mean().expand(4))
        if self.flaw == "buffer":
            self.centre.lerp_(x.mean(), 0.5)
        if self.flaw == "offset":
            return distrain.Mean(errors.sum() + 5, len(errors))
        if self.flaw == "plain":
            return errors.mean()
        return distrain.Mean(errors.sum(), len(x) ** 2 if self.flaw == "count" else len(errors))


def flawed(folder, flaw):
    generator = np.random.default_rng(0)
    y = [generator.normal(size=generator.integers(1, 5)).tolist() for _ in range(40)]
    task = {"use": "test_check:Flawed", "flaw": flaw}
    project = Project(folder, task=task, data={"train": "t.parquet"}, epochs=100, batch_size=64, cluster={"workers": 8})
    return project.table(x=generator.normal(size=(40, 3)).tolist(), y=y)


@pytest.mark.parametrize(
    ("flaw", "promise", "cause"),
    [
        ("plain", "Split", "a mean over tokens"),
        ("count", "Split", "`count` is not the number"),
        ("norm", "Split", "net.1 is a BatchNorm"),
        ("mixing", "Split", "rows affect one another"),
        ("offset", "Split", "change the loss"),
        ("counter", "Split", "each forward pass changes calls"),
        ("buffer", "Split", "changes the buffer centre"),
        ("writing", "Split", "writes to the parameter net.0.bias"),
        ("flag", "Resume", "warm changes but is not in state_dict"),
        ("global", "Resume", "a global variable"),
    ],
)
@pytest.mark.slow
def test_each_flaw_breaks_its_own_promise_and_is_named(tmp_path, flaw, promise, cause):
    [broken] = [finding for finding in distrain.check(flawed(tmp_path, flaw).config) if not finding.kept]
    assert broken.promise == promise and cause in broken.detail


@pytest.mark.parametrize(("flaw", "status"), [("", 0), ("plain", 1)])
@pytest.mark.processes
def test_dropout_and_noise_are_no_flaw_and_the_status_tells(tmp_path, flaw, status):
    project = flawed(tmp_path, flaw)
    started = launch(project, words=["check", str(project.config)])
    assert started.wait() == [status] and "Resume: kept" in started.output and not project.dir.exists()


def augment(batch, library: str):
    batch["x"] += (
        torch.randn_like(batch["x"]) if library == "torch" else torch.tensor(np.random.rand(len(batch["x"]), 3))
    )
    return batch


@pytest.mark.parametrize(
    ("library", "flaw", "kept", "tried"),
    [("torch", "", True, True), ("torch", "plain", False, True), ("numpy", "", True, True)],
)
@pytest.mark.slow
def test_a_random_transform_is_named_and_is_no_flaw_of_the_task(tmp_path, library, flaw, kept, tried):
    given = {"data.transform": {"use": augment, "library": library}}
    split, _ = distrain.check(flawed(tmp_path, flaw).config, given)
    assert (split.kept, split.tried, "a mean over tokens" in split.detail) == (kept, tried, not kept)
    assert "data.transform draws random numbers" in split.detail


def test_a_batch_need_not_be_one_that_can_be_copied(tmp_path):
    given = {"data.transform": {"use": lambda batch: batch | {"names": batch.keys()}}}
    assert all(finding.kept and finding.tried for finding in distrain.check(flawed(tmp_path, "").config, given))


class Around(distrain.Task):
    def __init__(self, net, seen):
        super().__init__()
        self.net, self.seen = net, seen

    def loss(self, batch, ctx):
        self.seen.append("a batch")
        return self.net(batch["x"]).square().mean()


@pytest.mark.parametrize("given", ["as an argument", "in a closure"])
def test_objects_that_are_given_come_back_as_they_were(tmp_path, given):
    net, seen = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 1)).eval(), []
    before, generator = {name: value.clone() for name, value in net.state_dict().items()}, torch.get_rng_state()
    task = {"use": Around, "net": net, "seen": seen} if given == "as an argument" else lambda: Around(net, seen)
    findings = distrain.check(flawed(tmp_path, "").config, {"task": task, "freeze": ["net.0"]})
    assert [(finding.kept, finding.tried) for finding in findings] == [(True, True)] * 2
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(each.requires_grad and each.grad is None for each in net.parameters())
    assert not seen and not net[1].training and torch.equal(generator, torch.get_rng_state())
