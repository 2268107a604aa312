"""A GAN: a critic and an artist take turns on each batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

import distrain


def network(inputs, width, outputs):
    hidden = [nn.Linear(inputs + 10, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(distrain.Task):
    def __init__(self, width: int = 128):
        super().__init__()
        self.artist, self.critic = network(16, width, 64), network(64, width, 1)
        self.auroc = BinaryAUROC()  # how well the critic tells held-out digits from drawn ones; 0.5 is not at all

    def sample(self, label):
        return self.artist(
            torch.cat([torch.randn(len(label), 16, device=label.device), F.one_hot(label, 10)], 1)
        ).tanh()

    def score(self, pixels, label):
        return self.critic(torch.cat([pixels, F.one_hot(label, 10)], 1)).squeeze(1)

    def loss(self, batch, ctx):
        label = batch["label"]
        fake = self.score(self.sample(label), label)
        if ctx.optimizer == "artist":
            return F.softplus(-fake).mean()
        real = self.score(batch["pixels"] / 8 - 1, label)
        if not self.training:
            self.auroc.update(torch.cat([real, fake]).sigmoid(), torch.cat([label >= 0, label < 0]).long())
        return F.softplus(-real).mean() + F.softplus(fake).mean()
