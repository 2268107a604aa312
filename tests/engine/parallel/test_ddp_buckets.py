"""The all-reduce overlaps the backward pass as under plain DDP, and a resumed run adds up in the same order."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from forks import finish
from kit import Project
from torch import nn

import distrain


class OutOfOrder(distrain.Task):
    """Registers its first layer last. Each of the others fills DDP's first bucket."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600))
        self.first = nn.Linear(3, 600)
        self.underway = []
        self.register_buffer("gradients_seen", torch.zeros(()))
        self.first.bias.register_hook(self.count_gradient)
        self.first.bias.register_post_accumulate_grad_hook(self.count_gradient)

    def count_gradient(self, _):
        self.gradients_seen += 1

    def forward(self, x):
        began, hidden = collectives(), self.first(x)
        hidden.register_hook(lambda _: self.underway.append(collectives() - began))
        return self.blocks(hidden).square().mean()

    def loss(self, batch, ctx):
        return self(batch["x"])


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


class BesidePlainDdp(distrain.Callback):
    """Notes how many all-reduces had begun when the last step's backward pass reached the first layer."""

    def __init__(self, note: Path):
        self.note = note

    def on_step(self, state, loss, applied):
        if not hasattr(self, "plain"):
            self.plain = nn.parallel.DistributedDataParallel(OutOfOrder())
        self.plain(torch.ones(2, 3)).backward()
        if os.environ["RANK"] == "0":
            self.note.write_text(json.dumps([state.task.underway[-1], self.plain.module.underway[-1]]))


def out_of_order(folder, rows, **config):
    settings = {"task": "test_ddp_buckets:OutOfOrder", "data": {"train": "t.parquet"}, "batch_size": 6, "epochs": 3}
    return Project(folder, **settings | config).table(x=np.random.default_rng(0).normal(size=(rows, 3)).tolist())


@pytest.mark.processes
def test_buckets_are_reduced_during_the_backward_pass_however_the_layers_were_registered(tmp_path):
    project = out_of_order(tmp_path, 6, callbacks=[{"use": "test_ddp_buckets:BesidePlainDdp", "note": "note"}])
    finish(project, ranks=2)
    own, plain = json.loads((tmp_path / "note").read_text())
    assert own == plain > 0


@pytest.mark.parametrize("micro_batch_size", [1, 3], ids=["accumulating", "an idle worker"])
@pytest.mark.processes
def test_three_workers_resume_bit_for_bit_with_several_buckets(tmp_path, micro_batch_size):
    calm, broken = (out_of_order(tmp_path / name, 6, micro_batch_size=micro_batch_size) for name in "ab")
    for epochs in (1, 2):
        finish(broken, f"epochs={epochs}", ranks=3)
    weights = [finish(project, ranks=3).weights("latest") for project in (calm, broken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert weights[0].pop("gradients_seen") == 2 * 3 * (2 if micro_batch_size == 1 else 1)  # hooks, steps, passes
    alone = finish(out_of_order(tmp_path / "alone", 6), ranks=1).weights("latest")
    del alone["gradients_seen"]
    torch.testing.assert_close(weights[0], alone, rtol=0, atol=1e-6)
