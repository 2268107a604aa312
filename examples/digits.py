"""A small network that reads 8 x 8 handwritten digits."""

import torch.nn.functional as F
from torch import nn

import distrain


class Digits(distrain.Task):
    def __init__(self, width: int = 256, dropout: float = 0.2):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10))

    def forward(self, pixels):
        return self.net(pixels / 16)

    def loss(self, batch, ctx):
        logits, labels = self(batch["pixels"]), batch["label"]
        return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}
