"""Healthy runs whose losses jump about. Each writes its tables and returns a config."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from problems import Student, write_table
from torch import nn

import distrain

Config = dict[str, Any]
PRETRAINED = "distilbert/distilgpt2"
TOKENS = 16


def adam(lr: Any, **options: Any) -> Config:
    return {"use": "torch.optim:AdamW", "lr": lr, **options}


def restarts(period: int) -> Config:
    return {"use": "torch.optim.lr_scheduler:CosineAnnealingWarmRestarts", "T_0": period}


class Penalised(Student):
    """From step 300 on, training has a second term. `by` says what switches it on: `ctx`, a buffer or a callback."""

    passes: torch.Tensor

    def __init__(self, weight: float, by: str = "ctx") -> None:
        super().__init__()
        self.weight, self.by, self.called = weight, by, False
        self.register_buffer("passes", torch.tensor(0))

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        error = super().loss(batch, ctx)
        if not self.training:
            return error
        is_on = {"ctx": ctx.step >= 300, "buffer": self.passes.item() >= 300, "callback": self.called}[self.by]
        self.passes += 1
        return error + is_on * self.weight * (1 + self.net.get_parameter("0.bias").square().mean())


class Switch(distrain.Callback):
    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        assert isinstance(state.task, Penalised)
        state.task.called = state.step >= 300


class Classifier(distrain.Task):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        return F.cross_entropy(self.net(batch["x"]), batch["y"])


class Normal(distrain.Task):
    """A negative log-likelihood that starts near 0 and ends below it. Validation gives the squared error."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2))

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        mean, log_spread = self.net(batch["x"]).unbind(1)
        error = (mean - batch["y"]).square()
        return (error / (2 * log_spread).exp() / 2 + log_spread - 0.5).mean() if self.training else error.mean()


class Adversaries(distrain.Task):
    """A GAN for the points `x`. Validation gives the mean distance from a real point to the nearest made one."""

    def __init__(self) -> None:
        super().__init__()
        self.maker = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
        self.judge = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        made = self.maker(torch.randn_like(batch["x"]))
        if ctx.optimizer == "judge":
            return F.softplus(-self.judge(batch["x"])).mean() + F.softplus(self.judge(made.detach())).mean()
        if ctx.optimizer == "maker":
            return F.softplus(-self.judge(made)).mean()
        return torch.cdist(batch["x"], made).min(1).values.mean()


class LastBlock(distrain.Task):
    """Trains the last block of a pretrained GPT-2."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32).requires_grad_(False)
        self.model.transformer.h[-1].requires_grad_(True)

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        return self.model(batch["tokens"], labels=batch["tokens"]).loss


def _answers(folder: Path, seed: int, noise: float = 0.1, shift: float = 0.0) -> Config:
    """A teacher net's answers, and its true ones to test on. `shift` moves the inputs of the last quarter."""
    generator = np.random.default_rng(seed)
    inner, outer = generator.normal(size=(16, 4)) / 4, generator.normal(size=4)
    x, tests = generator.normal(size=(4096, 16)), generator.normal(size=(1024, 16))
    x[3072:] += shift
    tests[768:] += shift
    y = np.tanh(x @ inner) @ outer + generator.normal(scale=noise, size=len(x))
    train = write_table(folder / "train.parquet", x=x, y=y)
    return {"train": train, "valid": write_table(folder / "valid.parquet", x=tests, y=np.tanh(tests @ inner) @ outer)}


def _classes(folder: Path, seed: int, labels: np.ndarray, tested: int | None = None) -> Config:
    generator = np.random.default_rng(seed)

    def table(name: str, y: np.ndarray) -> str:
        return write_table(folder / name, x=3 * np.eye(8)[y] + generator.normal(scale=0.5, size=(len(y), 8)), y=y)

    tests = np.repeat(np.unique(labels) if tested is None else [tested], 128)
    return {"train": table("train.parquet", labels), "valid": table("valid.parquet", tests), "shuffle": False}


def _pretrained(folder: Path, seed: int, config: Callable[[Path], Config]) -> str:
    own = Path(tempfile.mkdtemp(dir=folder))
    run = distrain.train(config(own) | common(own, seed) | {"spike": {"action": "warn"}})
    assert run.latest
    return run.latest.path


def common(folder: Path, seed: int) -> Config:
    return {"dir": str(folder / "run"), "seed": seed, "cluster": {"workers": 0, "gpus": 0}, "checkpoint": {"keep": 1}}


def warm_restarts(folder: Path, seed: int, optimizer: Config, period: int) -> Config:
    own = {"task": {"use": Student}, "batch_size": 256, "steps": 800, "lr_scheduler": restarts(period)}
    return own | {"data": _answers(folder, seed), "optimizer": optimizer}


def exact_fit(folder: Path, seed: int) -> Config:
    """One batch is learned by heart, and is the test too. Adam's loss falls towards 0, and bursts up again."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(64, 16))
    y = np.tanh(x @ generator.normal(size=16) / 4)
    train = write_table(folder / "train.parquet", x=np.tile(x, (1000, 1)), y=np.tile(y, 1000))
    data = {"train": train, "valid": write_table(folder / "valid.parquet", x=x, y=y), "shuffle": False}
    own = {"task": {"use": Student}, "batch_size": 64, "epochs": 1, "optimizer": adam(1e-2, betas=[0.9, 0.99])}
    return own | {"data": data}


def separable(folder: Path, seed: int) -> Config:
    data = _classes(folder, seed, np.random.default_rng(seed).integers(0, 4, 2048))
    optimizer = adam(3e-2, betas=[0.9, 0.95], weight_decay=0.1)
    return {"task": {"use": Classifier}, "data": data, "batch_size": 64, "steps": 1000, "optimizer": optimizer}


def negative(folder: Path, seed: int) -> Config:
    data = _answers(folder, seed, noise=0.02)
    return {"task": {"use": Normal}, "data": data, "batch_size": 64, "steps": 1000, "optimizer": adam(1e-2)}


def late_class(folder: Path, seed: int) -> Config:
    """The test is of that class alone."""
    labels = np.r_[np.random.default_rng(seed).integers(0, 3, 400 * 16), [3] * 20 * 16]
    data = _classes(folder, seed, labels, tested=3)
    return {"task": {"use": Classifier}, "data": data, "batch_size": 16, "epochs": 1, "optimizer": adam(1e-2)}


def sorted_classes(folder: Path, seed: int) -> Config:
    data = _classes(folder, seed, np.repeat(np.arange(4), 150 * 16))
    return {"task": {"use": Classifier}, "data": data, "batch_size": 16, "epochs": 2, "optimizer": adam(1e-2)}


def second_term(folder: Path, seed: int, weight: float, by: str = "ctx") -> Config:
    task, optimizer = {"use": Penalised, "weight": weight, "by": by}, adam({"cosine": [1e-2, 1e-3]})
    own = {"task": task, "batch_size": 64, "steps": 600, "callbacks": [{"use": Switch}]}
    return own | {"data": _answers(folder, seed), "optimizer": optimizer}


def adversaries(folder: Path, seed: int) -> Config:
    optimizers = {name: adam(5e-3, betas=[0.5, 0.999], module=name) for name in ("judge", "maker")}
    data = _classes(folder, seed, np.random.default_rng(seed).integers(0, 4, 2048))
    return {"task": {"use": Adversaries}, "data": data, "batch_size": 64, "steps": 600, "optimizers": optimizers}


def tuned_regression(folder: Path, seed: int) -> Config:
    """It starts at its noise floor. The rate warms up far, and the last quarter of the rows is from elsewhere."""
    task = {"task": {"use": Student}, "batch_size": 16}
    first = task | {"batch_size": 128, "steps": 500, "optimizer": adam({"cosine": [2e-2, 1e-4]})}
    weights = _pretrained(folder, seed, lambda own: first | {"data": _answers(own, seed)})
    data, optimizer = _answers(folder, seed, shift=2) | {"shuffle": False}, adam({"cosine": [1e-2, 0], "warmup": 100})
    return task | {"init_from": weights, "data": data, "epochs": 2, "optimizer": optimizer}


def tuned_classifier(folder: Path, seed: int) -> Config:
    """It starts at a loss near 0, and meets a class that it has never seen."""
    first = {"task": {"use": Classifier}, "batch_size": 64, "steps": 200, "optimizer": adam(1e-2)}
    labels = np.random.default_rng(seed).integers(0, 3, 2048)
    weights = _pretrained(folder, seed, lambda own: first | {"data": _classes(own, seed + 1, labels)})
    return late_class(folder, seed) | {"init_from": weights}


def tuned_gpt2(folder: Path, seed: int) -> Config:
    """It learns 4 rows of English by heart in 60 steps, and then meets code for 20. The texts lie one folder up."""
    from transformers import AutoTokenizer

    tokenizer, generator = AutoTokenizer.from_pretrained(PRETRAINED), np.random.default_rng(seed)
    english, code = (
        np.array(
            tokenizer((folder.parent / name).read_text()[:100_000], verbose=False).input_ids[: 1000 * TOKENS]
        ).reshape(-1, TOKENS)[np.random.default_rng(0).permutation(1000)]
        for name in ("english", "code")
    )
    tests, english, code = (
        np.r_[english[:16], code[:16]],
        *(generator.permutation(each[16:]) for each in (english, code)),
    )
    train = write_table(folder / "train.parquet", tokens=np.r_[np.tile(english[:4], (30, 1)), code[:40]])
    data = {"train": train, "valid": write_table(folder / "valid.parquet", tokens=tests), "shuffle": False}
    own = {"task": {"use": LastBlock}, "batch_size": 2, "epochs": 1, "lr_scheduler": restarts(70)}
    return own | {"data": data, "optimizer": adam(1e-3)}


RUNS: dict[str, Callable[[Path, int], Config]] = {
    "warm restart, RMSprop": partial(warm_restarts, optimizer={"use": "torch.optim:RMSprop", "lr": 1e-2}, period=400),
    "warm restarts, Adam": partial(warm_restarts, optimizer=adam(0.1), period=200),
    "near zero, regression": exact_fit,
    "near zero, classes": separable,
    "negative loss": negative,
    "ordered, a late class": late_class,
    "ordered, by class": sorted_classes,
    "term of 3": partial(second_term, weight=3),
    "term of 300": partial(second_term, weight=300),
    "term of 300, by a buffer": partial(second_term, weight=300, by="buffer"),
    "term of 300, by a callback": partial(second_term, weight=300, by="callback"),
    "GAN": adversaries,
    "fine-tuned regression": tuned_regression,
    "fine-tuned classifier": tuned_classifier,
    "fine-tuned distilgpt2": tuned_gpt2,
}
