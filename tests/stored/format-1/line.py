"""The task of the stored run. It draws no random numbers in training, as those may differ between releases of torch."""

import torch

import distrain


class Line(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    def loss(self, batch, ctx):
        return (self.net(batch["x"]).sum(1) * ctx.params["gain"] - batch["y"]).square().mean()


class Count(distrain.Callback):
    steps = 0

    def on_step(self, state, loss, applied):
        self.steps += 1
        assert self.steps == state.step

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
