"""The task of the stored run. It draws no random numbers in training, as those may differ between releases of torch."""

import os

import torch

import distrain


class Blocks(distrain.Task):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(2, 5), torch.nn.Linear(5, 4), torch.nn.Linear(4, 1)])
        self.blocks[0].requires_grad_(False)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def loss(self, batch, ctx):
        first, second, last = self.blocks
        return (self.gain * last(second(first(batch["x"])).tanh()).squeeze(1) - batch["y"]).square().mean()


class Mishaps(distrain.Callback):
    """Ruins the weights just before the checkpoint of step 10. The stored run was killed in the step after that."""

    def on_step(self, state, loss, applied):
        if state.step == 10:
            state.task.gain.data += 1000
        if state.step == int(os.environ.get("KILLED_AT", -1)):
            raise BaseException("killed")
