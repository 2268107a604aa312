"""The task of the stored sweep. Each update lowers w, which is the validation loss, by the learning rate."""

import os

import torch

import distrain


class Descent(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def loss(self, batch, ctx):
        if "SPOIL" in os.environ and self.w < -2.5:
            raise OSError("the share went away")
        return self.w - self.w.detach() + 1 if self.training else self.w
