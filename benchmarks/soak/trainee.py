"""The run that is soaked. Its steps are so short that a fault mostly finds the workers in distrain's own code."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distrain

Batch = list[torch.Tensor]


def rows(count: int) -> torch.utils.data.TensorDataset:
    features = torch.randn(count, 32, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(features, features[:, :4].prod(1).tanh())


class Regression(distrain.Task):
    """1.2 MB of weights, which are two of DDP's buckets, with dropout and buffers."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Linear(32, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 560), nn.ReLU()]
        self.net = nn.Sequential(*hidden, nn.Linear(560, 1))

    def loss(self, batch: Batch, ctx: distrain.Context) -> dict[str, torch.Tensor]:
        errors = self.net(batch[0]).squeeze(1) - batch[1]
        return {"loss": errors.square().mean(), "worst": errors.abs().max()}


class Gate(distrain.Callback):
    """Tells of its progress, and holds the run back at the step in the file `limit`, so that it outlasts the faults."""

    def __init__(self, notes: str) -> None:
        self.notes, self.losses = Path(notes), 0.0

    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        self.losses += loss
        if state.rank == state.workers - 1:
            write_at_once(self.notes / "step", state.step)
        while state.step > int((self.notes / "limit").read_text()):
            time.sleep(0.02)

    def on_validation(self, state: distrain.State, metrics: Any) -> dict[str, float]:
        return {"sum_of_losses": self.losses}  # so that the history shows whether this state was kept

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]


def write_at_once(file: Path, number: int) -> None:
    file.with_suffix(".new").write_text(str(number))
    os.replace(file.with_suffix(".new"), file)
