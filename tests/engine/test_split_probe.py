"""The first step's probe refuses a loss that the split would change, lets all else train, and leaves no trace."""

import functools
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forks import finish, launch
from habitkit import Base, X, Y, contrast, project
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import distrain
from distrain.engine.split_probe.comparison import sizes_of_parts
from distrain.engine.split_probe.passes import SKETCH, _sketch

SPLIT = {"accumulate": 2, "steps": 2}  # two micro-batches in one process, with micro_batch_size unset


class Varied(Base):
    """`how` lists the loss, and then any harmless things that come with it."""

    def build(self):
        self.kind, *self.extras = self.how.split("+")
        if {"BatchNorm", "no statistics"} & set(self.extras):
            self.norm = nn.BatchNorm1d(7, track_running_stats="BatchNorm" in self.extras)
        self.twin = nn.Linear(5, 7).requires_grad_(False)
        self.twin.load_state_dict(self.inner.state_dict())
        self.register_buffer("centre", torch.zeros(7))
        self.register_buffer("first", None)
        self.rng = np.random.default_rng() if "own generator" in self.extras else None
        if "bf16" in self.extras:
            self.bfloat16()

    def hidden(self, h, batch):
        for extra in self.extras:
            h = self.through(extra, h)
        return h

    def through(self, extra, h):
        if extra in ("BatchNorm", "no statistics"):
            return self.norm(h)
        if extra == "set from the first batch":
            self.first = h.detach().mean(0) if self.first is None else self.first
            return h - self.first
        if extra == "reentrant" and self.training:
            return checkpoint(torch.tanh, h, use_reentrant=True)
        if extra == "cached output":
            self.last = h.detach()
        if not self.training:
            return h - self.centre
        if extra in ("running centre", "handwritten BatchNorm"):
            self.centre.lerp_(h.detach().mean(0), 0.5)
            return h - (self.centre.clone() if extra == "running centre" else h.mean(0))
        noise = {
            "dropout": lambda: F.dropout(h, 0.5),
            "attention dropout": lambda: F.scaled_dot_product_attention(*[h[:, :, None]] * 3, dropout_p=0.5)[..., 0],
            "gaussian": lambda: h + torch.randn_like(h),
            "numpy": lambda: h + torch.tensor(np.random.rand(*h.shape), dtype=h.dtype),
            "python": lambda: h * torch.tensor([[random.random()] for _ in h]),
            "own generator": lambda: h + torch.tensor(self.rng.random(h.shape), dtype=h.dtype),
            "mixup": lambda: h.lerp(h.flip(0), float(np.random.beta(1, 1))),
            "a random half": lambda: h.index_fill(0, torch.randperm(len(h))[: len(h) // 2], 0),
            "functional BatchNorm": lambda: F.batch_norm(h, None, None, training=True),
        }
        return noise[extra]() if extra in noise else h

    def loss(self, batch, ctx):
        batch = batch | {"x": batch["x"].to(self.inner.weight.dtype)}
        errors, n = self.errors(batch).float(), batch["n"]
        if self.kind == "at its optimum":  # its gradient is nothing but rounding
            return (self.inner(batch["x"]) - self.twin(batch["x"].flip(0)).flip(0) * 3 / 3).square().mean()
        if self.kind == "contrastive":
            return contrast(self.hidden(self.inner(batch["x"]), batch), self.twin(batch["x"])) + errors.mean()
        if self.kind == "contrastive in training":
            noisy = self.inner(batch["x"] + torch.rand_like(batch["x"]))
            return errors.mean() + (contrast(noisy, self.twin(batch["x"])) if self.training else 0)
        if self.kind in ("masked tokens", "weighted masked tokens"):
            masked = torch.rand(len(n), 30) < 0.5
            total, count = (errors[:, None] * masked).sum(), masked.sum()
            return total / count if self.kind == "masked tokens" else distrain.Mean(total, count)
        losses = {
            "noisy sum": lambda: (errors + torch.tensor(np.random.rand(len(n))).float() / 99).sum(),
            "rows": lambda: errors.mean(),
            "weighted tokens": lambda: distrain.Mean((errors * n).sum(), n.sum()),
            "miscounted tokens": lambda: distrain.Mean((errors * n).sum() / n.sum() * (n + 1).sum(), (n + 1).sum()),
            "tokens": lambda: (errors * n).sum() / n.sum(),
            "sum": lambda: errors.sum(),
            "root": lambda: errors.mean().sqrt(),
            "padding": lambda: errors.mean() / n.max(),
            "micro-batches": lambda: distrain.Mean(errors.mean(), 1),
            "none in a part": lambda: errors[n == 5].mean(),
        }
        return losses[self.kind]()


def notes(run):
    return [event["message"] for event in run.events if event["kind"] == "split"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("tokens", "mean over tokens"),
        ("tokens+dropout+BatchNorm", "mean over tokens"),
        ("tokens+numpy", "mean over tokens"),
        ("tokens+running centre", "mean over tokens"),
        ("tokens+set from the first batch", "mean over tokens"),
        ("tokens+reentrant", "mean over tokens"),
        ("tokens+cached output", "mean over tokens"),
        ("tokens+bf16", "mean over tokens"),
        ("sum", "or a sum"),
        ("none in a part", "a part has none"),
        ("micro-batches", "`count` is not the number"),
        ("contrastive", "rows affect one another"),
        ("contrastive+BatchNorm+gaussian", "rows affect one another"),
        ("contrastive in training", "rows affect one another"),
        ("masked tokens", "mean over tokens"),
        ("noisy sum", "change the"),
        ("miscounted tokens", "`count` is not the number"),
        ("root", "change the"),
        ("padding", "change the"),
    ],
)
@pytest.mark.slow
def test_a_loss_that_the_split_changes_is_refused_unless_the_split_is_set(tmp_path, how, cause):
    job = project(tmp_path, Varied, how, **SPLIT)
    with pytest.raises(distrain.InputError, match=f"(?s){cause}.*micro_batch_size"):
        job.train()
    assert not job.dir.exists()
    job.train("micro_batch_size=8", "steps=1")
    [note] = notes(job.train())
    assert cause in note


HARMLESS = {
    "dropout": "random numbers",
    "attention dropout": "random numbers",
    "gaussian": "random numbers",
    "numpy": "random numbers",
    "python": "random numbers",
    "own generator": "random numbers",
    "mixup": "random numbers",
    "a random half": "random numbers",
    "BatchNorm": "norm is a BatchNorm",
    "no statistics": "norm is a BatchNorm",
    "functional BatchNorm": "statistics",
    "handwritten BatchNorm": "statistics",
    "running centre": "statistics",
    "set from the first batch": "buffer first",
}


@pytest.mark.parametrize("extra", HARMLESS)
@pytest.mark.slow
def test_noise_and_statistics_train_with_one_note_and_the_probe_leaves_no_trace(tmp_path, extra, monkeypatch):
    probed, other = (project(tmp_path / name, Varied, f"rows+{extra}", **SPLIT) for name in "ab")
    [note] = notes(run := probed.train())
    assert HARMLESS[extra] in note and "micro_batch_size: 8 repeats this run" in note
    monkeypatch.setattr("distrain.engine.loop.probe_first_step", lambda *arguments: note)
    assert_same_run(run, other.train())


@pytest.mark.parametrize("how", ["rows", "weighted tokens", "rows+bf16", "rows+cached output", "at its optimum"])
def test_a_sound_loss_trains_without_a_word(tmp_path, how):
    assert not project(tmp_path, Varied, how, **SPLIT).train().events


def test_noise_is_not_mentioned_once_the_split_is_set_and_a_whole_step_is_not_probed(tmp_path):
    assert not project(tmp_path / "a", Varied, "rows+dropout", micro_batch_size=3).train().events
    assert not project(tmp_path / "b", Varied, "contrastive").train().events


def test_a_step_that_is_split_only_in_a_later_epoch_is_probed_at_the_start(tmp_path):
    with pytest.raises(distrain.InputError, match="mean over tokens"):
        project(tmp_path, Varied, "tokens", accumulate={1: 2}).train()


def jitter(batch, library: str):
    shape = batch["x"].shape
    return batch | {
        "x": batch["x"] + (torch.randn(shape) if library == "torch" else torch.tensor(np.random.rand(*shape))).float()
    }


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_random_transform_is_noise_and_hides_no_wrong_loss(tmp_path, library):
    transform = f"data.transform={{use: 'test_split_probe:jitter', library: {library}}}"
    [note] = notes(project(tmp_path / "a", Varied, "rows", **SPLIT).train(transform))
    assert "data.transform draws random numbers" in note
    with pytest.raises(distrain.InputError, match="mean over tokens"):
        project(tmp_path / "b", Varied, "tokens", **SPLIT).train(transform)


CALLS = []


class Stateful(Base):
    counted = 0

    def build(self):
        self.table, self.log, self.array = nn.Embedding(6, 7, max_norm=0.3), {"rows": []}, np.zeros(1)

    def hidden(self, h, batch):
        CALLS.append(len(h))
        type(self).counted += 1
        self.log["rows"].append(len(h))
        self.array += 1
        if not hasattr(self, "begun"):
            self.begun = True
            self.outer.bias.data = self.outer.bias.data + h.detach().mean()
        assert len(CALLS) == type(self).counted == len(self.log["rows"]) == self.array[0]
        return h + self.table(batch["n"]) + len(CALLS) / 10


def test_whatever_the_forward_pass_changes_is_put_back(tmp_path, monkeypatch):
    def train(name):
        CALLS.clear()
        Stateful.counted = 0
        return project(tmp_path / name, Stateful, **SPLIT).train("data.valid=null", "micro_batch_size=8").weights()

    probed = train("a")
    assert CALLS == [8, 8, 8]
    monkeypatch.setattr("distrain.engine.loop.probe_first_step", lambda *arguments: None)
    torch.testing.assert_close(probed, train("b"), rtol=0, atol=0)


@functools.cache
def projection():
    return torch.randn(7, 7, generator=torch.Generator().manual_seed(0))


class Merging(nn.Linear):
    """Adds its adapter to its weight in eval mode, as loralib's layers do."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -0.5 if mode else 0.5
            self.merged = not mode
        return super().train(mode)


class Hidden(Base):
    """Keeps state where a walk through Python's attributes does not find it."""

    def build(self):
        self.scripted = torch.jit.script(nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)))
        self.merging, self.hooked = Merging(7, 7).requires_grad_(False), False

    def hidden(self, h, batch):
        if not self.hooked:
            self.inner.weight.register_hook(lambda gradient: gradient / 2)
            self.hooked = True
        return self.merging(self.scripted(h)) @ projection()


def test_scripted_modules_caches_hooks_and_merged_weights_are_put_back_too(tmp_path, monkeypatch):
    def train(name):
        projection.cache_clear()
        return project(tmp_path / name, Hidden, **SPLIT).train("data.valid=null", "micro_batch_size=8").weights()

    probed = train("a")
    monkeypatch.setattr("distrain.engine.loop.probe_first_step", lambda *arguments: None)
    torch.testing.assert_close(probed, train("b"), rtol=0, atol=0)


def test_a_random_mask_with_its_true_count_is_only_noise(tmp_path):
    [note] = notes(project(tmp_path, Varied, "weighted masked tokens", **SPLIT).train())
    assert note.startswith("the result follows the split of a step, as the task draws random numbers")


class Awkward(Base):
    def loss(self, batch, ctx):
        if self.how == "fixed size":
            batch["x"].view(4, 5)
        if self.how == "communicates":
            dist.all_reduce(torch.ones(1))
        while self.how == "draws until" and not 0.6 < torch.rand(()) < 0.9:
            pass
        return super().loss(batch, ctx)


@pytest.mark.parametrize("how", ["fixed size", "communicates", "draws until"])
@pytest.mark.processes
def test_a_task_that_cannot_be_probed_trains_and_is_told_so(tmp_path, how):
    [note] = notes(finish(project(tmp_path, Awkward, how), ranks=2))
    assert "could not be told" in note and "micro_batch_size: 4" in note


@pytest.mark.processes
def test_all_workers_refuse_and_one_says_why(tmp_path):
    started = launch(project(tmp_path, Varied, "tokens"), ranks=2)
    assert started.wait() == [2, 2] and "distrain.Mean" in started.output and "Traceback" not in started.output


@pytest.mark.cuda
def test_the_probe_works_on_a_gpu(tmp_path):
    with pytest.raises(distrain.InputError, match="mean over tokens"):
        project(tmp_path / "a", Varied, "tokens+dropout+BatchNorm", **SPLIT).train("cluster.gpus=1")
    [note] = notes(project(tmp_path / "b", Varied, "rows+dropout", **SPLIT).train("cluster.gpus=1"))
    assert "the task draws random numbers" in note


@given(st.integers(2, 16))
def test_parts_cover_the_rows_unequally_and_avoid_single_rows(rows):
    sizes = sizes_of_parts(rows)
    assert sum(sizes) == rows and (rows < 4 or min(sizes) > 1) and (rows in (2, 4) or len(set(sizes)) > 1)


@given(st.integers(1, 6 * SKETCH), st.integers(0, 99))
def test_a_sketch_is_linear_and_about_keeps_the_length(size, seed):
    a, b = torch.randn(2, size, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(_sketch(a + 2 * b), _sketch(a) + 2 * _sketch(b))
    assert 0.9 < _sketch(a).norm() / a.norm() < 1.1


class Language(distrain.Task):
    """A small transformer in bf16 throughout, on rows of 12 to 20 tokens."""

    def __init__(self, how: str):
        super().__init__()
        self.how, self.tokens = how, nn.Embedding(50, 32)
        self.net = nn.Sequential(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), nn.Linear(32, 50))
        self.bfloat16()

    def loss(self, batch, ctx):
        text = (batch["x"].repeat(1, 4) * torch.arange(7, 27)).long() % 50
        labels = text.roll(1, 1).masked_fill(torch.arange(20) > 9 + 2 * batch["n"][:, None], -100)
        mean, n = F.cross_entropy(self.net(self.tokens(text)).transpose(1, 2), labels), (labels >= 0).sum()
        return distrain.Mean(mean.float() * n, n) if self.how == "weighted" else mean


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_in_bf16_a_small_error_of_weights_is_told_from_rounding(tmp_path, seed):
    project(tmp_path / "a", Language, "weighted", seed=seed, **SPLIT).train()
    with pytest.raises(distrain.InputError, match="mean over tokens"):
        project(tmp_path / "b", Language, seed=seed, **SPLIT).train()


def own_share():
    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    return rows[int(os.environ["RANK"]) :: 2]


@pytest.mark.processes
def test_workers_that_make_other_rows_of_the_same_indices_are_refused(tmp_path):
    started = launch(project(tmp_path, Base), "data.train=test_split_probe:own_share", ranks=2)
    assert started.wait() == [2, 2] and "picks its own share by rank" in started.output
