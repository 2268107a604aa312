"""The models whose steps are timed, and their made-up rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import distrain

WARM_UP = 50  # steps that are not timed; distrain's default log.every

Batch = dict[str, torch.Tensor]


class Model(distrain.Task):
    """The peers call `forward`."""

    def loss(self, batch: Batch, ctx: distrain.Context) -> torch.Tensor:
        return self(batch)


class Mlp(Model):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(self.net(batch["x"]), batch["y"])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.mix = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(hidden).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Transformer(Model):
    """GPT-2's architecture."""

    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.word, self.place = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        nn.init.normal_(self.word.weight, std=0.02)

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden = self.blocks(self.word(batch["x"][:, :-1]) + self.place)
        return F.cross_entropy(F.linear(hidden, self.word.weight).flatten(0, 1), batch["x"][:, 1:].flatten())


class Case(NamedTuple):
    """`rows` are in each micro-batch, and `accumulate` of those in each worker's step. `steps` are timed."""

    model: type[Model]
    shape: dict[str, int]
    rows: int
    accumulate: int
    steps: int
    device: str = "cpu"
    warm_up: int = WARM_UP

    def build(self) -> Model:
        return self.model(**self.shape).to(self.device)

    def table(self, workers: int) -> Batch:
        rows = (self.warm_up + self.steps) * self.rows * self.accumulate * workers
        generator = torch.Generator().manual_seed(0)
        if self.shape:
            return {"x": torch.randint(self.shape["words"], (rows, self.shape["length"] + 1), generator=generator)}
        return {"x": torch.randn(rows, 64, generator=generator), "y": torch.randint(10, (rows,), generator=generator)}

    def batches(self, rank: int, workers: int) -> list[Batch]:
        """Cut and on the device beforehand: loading costs the peers nothing."""
        shares = {name: column[rank::workers].contiguous() for name, column in self.table(workers).items()}
        pieces = (share.to(self.device).split(self.rows) for share in shares.values())
        return [dict(zip(shares, parts, strict=True)) for parts in zip(*pieces, strict=True)]


SMALL = {"words": 512, "length": 32, "width": 128, "layers": 2}
CASES = {
    "mlp-1": Case(Mlp, {}, 32, 1, 300),
    "mlp-4": Case(Mlp, {}, 32, 4, 150),
    "transformer-1": Case(Transformer, SMALL, 4, 1, 100),
    "transformer-4": Case(Transformer, SMALL, 4, 4, 50),
}
