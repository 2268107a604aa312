"""Runs to show and report on."""

import json

from kit import Project


def levels(folder, values, **config):
    """A step for each value, which is its loss."""
    settings = {"task": "samples.py:Level", "data": {"train": "t.parquet", "shuffle": False}, "batch_size": 1}
    return Project(folder, **settings | {"epochs": 1, "log": {"every": 1}} | config).table(v=list(values))


def long_run(folder, steps, epoch_steps, loss, **config):
    """A real run's folder with a made-up history: `loss(step)` at every step, and -step at each validation."""
    data = {"train": "t.parquet", "valid": "t.parquet"}
    project = levels(folder, [1.0], data=data, **config)
    every = project.train().config.validate.every or steps
    with open(project.dir / "metrics.jsonl", "w") as file:
        for step in range(1, steps + 1):
            where = {"step": step, "epoch": (step - 1) // epoch_steps}
            time = {"seconds": 1.0, "rows_per_second": 1.0, "data_seconds": 0.25, "compute_seconds": 0.5}
            print(json.dumps({"phase": "train", **where, "metrics": {"loss": loss(step)}, "time": time}), file=file)
            if step % epoch_steps == 0 or step % every == 0:
                print(json.dumps({"phase": "valid", **where, "metrics": {"loss": -step}}), file=file)
    return project
