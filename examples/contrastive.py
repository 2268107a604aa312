"""Learns to match the top half of a digit with its own bottom half, as CLIP matches pictures with their captions."""

import torch
import torch.nn.functional as F
from torch import nn

import distrain


def tower(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 32))


class Halves(distrain.Task):
    def __init__(self, width: int = 256):
        super().__init__()
        self.top, self.bottom = tower(width), tower(width)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def loss(self, batch, ctx):
        top, bottom = (batch["pixels"] / 16).chunk(2, dim=1)
        return distrain.Whole(self.contrast, self.top(top), self.bottom(bottom))

    def contrast(self, top, bottom):
        """Gets all the step's rows, whichever workers computed them, so each row has all others as negatives."""
        scores = F.normalize(top) @ F.normalize(bottom).T * self.log_scale.exp()
        own = torch.arange(len(scores), device=scores.device)
        loss = (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
        return {"loss": loss, "recall": (scores.argmax(1) == own).float().mean()}
