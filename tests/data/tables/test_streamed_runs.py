"""Whole runs on a streamed table."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import yaml
from tablekit import write

import distrain
from distrain.errors import InputError

TASK = """
import os, signal
from pathlib import Path
import torch, distrain

class Logging(distrain.Task):
    def __init__(self, log: Path):
        super().__init__()
        self.net, self.log = torch.nn.Linear(3, 1), log

    def loss(self, batch, ctx):
        if self.training:
            if os.environ.get("DIE_AT") == str(ctx.step):
                os.kill(os.getpid(), signal.SIGKILL)
            with open(self.log, "a") as log:
                print(ctx.step, *batch["id"].tolist(), file=log)
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()
"""


def job(folder, y):
    x = np.random.default_rng(0).normal(size=(3000, 3))
    write(folder / "t.parquet", id=np.arange(3000), x=x.tolist(), y=x.sum(axis=1) + y)
    (folder / "streamed_task.py").write_text(TASK)
    config = {
        "task": {"use": "streamed_task.py:Logging", "log": "steps"},
        "data": {"train": "t.parquet", "valid": 0.1, "memory": "60kB"},
        "optimizer": {"use": "torch.optim:SGD", "lr": 0.01},
        "dir": "out",
        "epochs": 2,
        "batch_size": 101,
        "checkpoint": {"every": 5},
        "cluster": {"workers": 0},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def steps(folder):
    return [line.split() for line in (folder / "steps").read_text().splitlines()]


@pytest.mark.processes
def test_a_killed_run_goes_on_from_its_place_and_only_on_the_same_data(tmp_path, monkeypatch):
    calm, hit = tmp_path / "calm", tmp_path / "hit"
    unbroken = distrain.train(job(calm, 0))
    with monkeypatch.context() as dying:
        dying.setenv("DIE_AT", "43")
        assert subprocess.run([sys.executable, "-m", "distrain", "train", job(hit, 0)]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"data\.train"):
        distrain.train(job(hit, 1))
    resumed = distrain.train(job(hit, 0))

    again = steps(hit)[43:]
    assert 27 <= int(again[0][0]) <= 43 and again == steps(calm)[-len(again) :]
    weights = [{name: item.tolist() for name, item in run.task().state_dict().items()} for run in (unbroken, resumed)]
    assert weights[0] == weights[1]
