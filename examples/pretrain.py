"""Pretrain a small byte-level transformer on a packed mixture of real text: Python's manual, and its library's code."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import distrain

END = 0  # the token after each document


def manual():
    """A list of dicts is a Dataset. With files of your own, give their path as `from` instead."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return [{"text": text} for text in dict.fromkeys(paragraphs)]


def library():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    definitions = (part for file in files for part in re.split(r"\n\n+(?=def |class )", file.read_text("utf-8")))
    return [{"text": text} for text in dict.fromkeys(definitions)]


def tokenize(batch, shortest: int = 1):
    """For `data.map`: it runs once, and may leave rows out."""
    return {"tokens": [[*text.encode(), END] for text in batch["text"] if len(text) >= shortest]}


class Transformer(distrain.Task):
    def __init__(self, length: int, width: int = 128, depth: int = 2, heads: int = 4):
        super().__init__()
        self.tokens, self.positions, self.heads = nn.Embedding(256, width), nn.Embedding(length, width), heads
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens, positions):
        # A token sees back to where its position was 0, so documents that share a row stay apart.
        places = torch.arange(tokens.shape[1], device=tokens.device)
        distance = places[:, None] - places
        is_hidden = (distance < 0) | (distance > positions[:, :, None])
        hidden = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            hidden = block(hidden, is_hidden.repeat_interleave(self.heads, dim=0))
        return self.head(hidden)

    def loss(self, batch, ctx):
        tokens, positions = batch["tokens"], batch["tokens_position"]
        is_real = torch.arange(tokens.shape[1], device=tokens.device) < batch["tokens_length"][:, None]
        is_target = (is_real & (positions > 0))[:, 1:]  # nothing comes before a document's first token
        losses = F.cross_entropy(self(tokens, positions)[:, :-1].mT, tokens[:, 1:], reduction="none")
        loss = distrain.Mean(sum=(losses * is_target).sum(), count=is_target.sum())
        return {"loss": loss, "tokens": distrain.Sum(batch["tokens_length"])}
