"""A diffusion model that draws the digit it is asked for."""

import torch
from torch import nn

import distrain

LEVELS = 50
ANY_DIGIT = 10


class Diffusion(distrain.Task):
    def __init__(self, width: int = 256):
        super().__init__()
        self.label, self.level = nn.Embedding(11, 32), nn.Embedding(LEVELS, 32)
        layers = [nn.Linear(128, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 64)]
        self.net = nn.Sequential(*layers)
        angles = torch.linspace(0, torch.pi / 2, LEVELS + 1)[1:, None]
        self.register_buffer("signal", angles.cos(), persistent=False)
        self.register_buffer("noise", angles.sin(), persistent=False)

    def forward(self, noisy, level, label):
        """The clean picture, as far as it can be told."""
        return self.net(torch.cat([noisy, self.level(level), self.label(label)], dim=1))

    def loss(self, batch, ctx):
        clean, label = batch["pixels"] / 8 - 1, batch["label"]
        level = torch.randint_like(label, LEVELS)
        noisy = self.signal[level] * clean + self.noise[level] * torch.randn_like(clean)
        hidden = torch.rand_like(clean[:, 0]) < ctx.params["hide_label"]
        return (self(noisy, level, label.masked_fill(hidden, ANY_DIGIT)) - clean).square().mean()

    def sample(self, label):
        picture = torch.randn(len(label), 64, device=label.device)
        for level in reversed(range(1, LEVELS)):
            clean = self(picture, torch.full_like(label, level), label).clamp(-1, 1)
            noise = (picture - self.signal[level] * clean) / self.noise[level]
            picture = self.signal[level - 1] * clean + self.noise[level - 1] * noise
        return clean
