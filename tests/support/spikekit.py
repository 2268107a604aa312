"""Projects for the spike tests, and the guard fed by hand."""

from pathlib import Path

import numpy as np
import pytest
import torch
from kit import Project

from distrain.config.sections.spike import Spike
from distrain.spikes.guard import Guard
from distrain.spikes.readings import Reading

TASKS = Path(__file__).with_name("spike_tasks.py")
ADAM = {"use": "torch.optim:Adam", "lr": 0.01}
IN_ORDER = {"train": "t.parquet", "shuffle": False}


def use(name, **arguments):
    return {"use": f"{TASKS}:{name}", **arguments}


def reading(loss, norm=1.0, rows=1, rate=0.1):
    return Reading(loss, norm, rows, [loss], [1.0], rate)


def verdicts(readings, **options):
    guard = Guard(Spike(**options))
    return [guard.judge(step, each) for step, each in enumerate(readings)]


def column(length, unusual=()):
    """Ones, but for `unusual`, which maps a place or a range of them, counted from 1, to a value."""
    values = np.ones(length)
    for where, value in dict(unusual).items():
        values[np.array(where) - 1] = value
    return values


def gauge(folder, rows, v=(), g=(), hurt=(), by=1000.0, crash=(), preempt=(), witness=(), **config):
    """By default one row a step, so the keys of `v` and `g` are steps."""
    settings = {
        "task": use("Gauge"),
        "data": IN_ORDER,
        "epochs": 1,
        "batch_size": 1,
        "optimizer": {"use": "torch.optim:SGD", "lr": 1.0},
        "callbacks": [
            use("Hurt", at=list(hurt), by=by),
            use("Crash", at=list(crash)),
            use("Preempt", at=list(preempt)),
            use("Witness", at=list(witness)),
        ],
    }
    return Project(folder, **settings | config).table(v=column(rows, v), g=column(rows, g))


def regression(folder, rows, spoil=None, **config):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, 4))
    y = np.tanh(x @ [1, -1, 0.5, 0]) + generator.normal(scale=0.1, size=rows)
    if spoil:
        spoil(x, y)
    settings = {"task": use("Net"), "data": IN_ORDER, "epochs": 1, "batch_size": 16, "optimizer": ADAM}
    return Project(folder, **settings | config).table(x=x.tolist(), y=y)


def until_crash(project):
    with pytest.raises(BaseException, match=r"^crash$"):
        project.train()


def through_crashes(project, crashes=1):
    for _ in range(crashes):
        until_crash(project)
    return project.train()


def held_updates(run):
    return -run.weights("latest")["w"].item()


def alarms(run):
    return [event for event in run.events if event["kind"] == "alarm"]


def rollbacks(run):
    return [(event["step"], event["to"]) for event in run.events if event["kind"] == "rollback"]


def skipped_steps(project):
    return [skip["step"] for skip in project.skips()]


def witnessed(project, step, rank=0):
    return torch.load(f"{project.dir}.{step}.{rank}.pt")


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
