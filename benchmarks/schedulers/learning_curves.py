"""Validation curves of small models under random settings, each trained to its end in a plain loop."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn

from distrain.schedule.curves import Curve

DIGITS = Path(__file__).resolve().parents[2] / "examples" / "data"
VALIDATIONS, STEPS, BATCH = 16, 320, 64
PROBLEMS = ("digits, cosine", "digits, searched warm-up", "regression, constant", "regression, cosine")

Rows = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Trained:
    """`warmup` is a share of the run."""

    losses: list[float]
    warmup: float


def _digits(part: str) -> Rows:
    pixels, labels = (column.to_pylist() for column in pq.read_table(DIGITS / f"digits-{part}.parquet").columns)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def _regression(seed: int) -> Rows:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2048, 8, generator=generator)
    y = torch.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    return x, y + 0.05 * torch.randn(y.shape, generator=generator)


def train(problem: str, count: int) -> list[Trained]:
    is_digits = problem.startswith("digits")
    (x, y), valid = (_digits("train"), _digits("valid")) if is_digits else (_regression(0), _regression(1))
    loss, outputs = (F.cross_entropy, 10) if is_digits else (F.mse_loss, 1)
    draws, found = np.random.default_rng(PROBLEMS.index(problem)), []
    for _ in range(count):
        rate, decay = 10 ** draws.uniform(-4, -0.5), 10 ** draws.uniform(-3, -0.5)
        width = int(draws.choice([16, 48, 128]))
        warmup = draws.uniform(0, 0.4) if "warm-up" in problem else 0
        curve = Curve("cosine", rate, rate if "constant" in problem else 0, warmup)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(x.shape[1], width), nn.GELU(), nn.Linear(width, outputs))
        optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True), []
        for step, rows in enumerate(torch.randint(len(x), (STEPS, BATCH))):
            optimizer.param_groups[0]["lr"] = curve.at(step, STEPS)
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            if (step + 1) % (STEPS // VALIDATIONS) == 0:
                with torch.no_grad():
                    losses.append(loss(model(valid[0]), valid[1]).item())
        found.append(Trained(losses, warmup))
    return found
