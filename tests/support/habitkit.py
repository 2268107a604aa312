"""A small regression whose tasks have the habits of real projects, and a plain loop to compare them with."""

import torch
import torch.nn.functional as F
from kit import SGD, Project
from torch import nn

import distrain

ROWS, BATCH, STEPS = 24, 8, 6
X = torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(3))
Y = X.sum(1).cos()
LENGTHS = torch.arange(ROWS) * 7 % 5 + 1


class Base(distrain.Task):
    """Its first weights are always the same. A subclass adds parts in `build`, and acts on the hidden layer."""

    def __init__(self, how: str = ""):
        super().__init__()
        self.how = how
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(11)
            self.inner, self.outer = nn.Linear(5, 7), nn.Linear(7, 1)
            self.build()

    def build(self):
        pass

    def hidden(self, h, batch):
        return h

    def errors(self, batch):
        return (self.outer(self.hidden(self.inner(batch["x"]), batch).tanh()).squeeze(1) - batch["y"]).square()

    def loss(self, batch, ctx):
        return self.errors(batch).mean()


def project(folder, task, how="", **config):
    use = {"use": f"{task.__module__}:{task.__name__}", "how": how}
    data = {"train": "t.parquet", "valid": "t.parquet", "shuffle": False}
    settings = {"task": use, "data": data, "steps": STEPS, "batch_size": BATCH} | config
    return Project(folder, **settings).table(x=X.tolist(), y=Y.tolist(), n=LENGTHS.tolist())


def batch_at(step):
    rows = slice(step * BATCH % ROWS, step * BATCH % ROWS + BATCH)
    return {"x": X[rows].clone(), "y": Y[rows].clone(), "n": LENGTHS[rows].clone()}


def plain_loop(task, optimizer=None, steps=range(STEPS), after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(task.parameters(), lr=SGD["lr"], momentum=SGD["momentum"])
    for step in steps:
        optimizer.zero_grad()
        task.loss(batch_at(step), distrain.Context(step, 0, {})).backward()
        optimizer.step()
        after()
    return task


def assert_weights(run, task, atol=1e-5):
    torch.testing.assert_close(run.weights("latest"), dict(task.state_dict()), rtol=0, atol=atol, check_dtype=False)


def contrast(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))
