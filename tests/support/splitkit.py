"""A task with unequal counts in its rows, and the same training in plain PyTorch."""

import math

import numpy as np
import torch
from kit import SGD, Project
from safetensors.torch import save_file

IN_ORDER = {"train": "t.parquet", "shuffle": False}


def ragged(folder, rows=29, **config):
    generator = np.random.default_rng(1)
    x, y = generator.normal(size=(rows, 3)), [generator.normal(size=generator.integers(1, 5)) for _ in range(rows)]
    settings = {
        "task": "samples.py:Ragged",
        "data": IN_ORDER | {"valid": "t.parquet"},
        "init_from": "first.safetensors",
    }
    project = Project(folder, **settings | {"epochs": 3, "batch_size": 4, "accumulate": {1: 3, 2: 2}} | config)
    net = torch.nn.Linear(3, 4)
    save_file({f"net.{name}": value for name, value in net.state_dict().items()}, folder / "first.safetensors")

    def loss(picked):
        errors = [net(torch.tensor(x[i]).float())[: len(y[i])] - torch.tensor(y[i]).float() for i in picked]
        return torch.cat(errors).square().mean()

    return project.table(x=x.tolist(), y=[list(each) for each in y]), net, loss


def plain_pytorch(net, loss, rows=29, sizes=(4, 12, 8), clip=math.inf):
    optimizer, norms = torch.optim.SGD(net.parameters(), lr=SGD["lr"], momentum=SGD["momentum"]), []
    for size in sizes:
        for start in range(0, rows, size):
            optimizer.zero_grad()
            loss(range(start, min(start + size, rows))).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), clip).item())
            optimizer.step()
    return {f"net.{name}": value for name, value in net.state_dict().items()}, norms
