"""Tasks and loading code for the tests of `predict`."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn

import distrain

CLASSES = {"cat": 0.0, "dog": 1.0}


class Guess(distrain.Task):
    """It notes the rows that it predicts, and meets the fate in the file `fate` at the row that this names."""

    def __init__(self, notes: str):
        super().__init__()
        self.net, self.notes = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5), nn.Linear(3, 1)), Path(notes)

    def loss(self, batch, ctx):
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def predict(self, batch, ctx):
        ids = batch["id"].tolist()
        fate, row = (self.notes / "fate").read_text().split() if (self.notes / "fate").exists() else ("", -1)
        if int(row) in ids:
            (self.notes / "fate").unlink()
            if fate == "raise":
                raise ValueError("a bad row")
            os.kill(os.getpid(), getattr(signal, fate))
        with open(self.notes / "predicted", "a") as file:
            print(*ids, file=file)
        guess = self.net(batch["x"])
        late = [None if each < 30 else [each] for each in ids]
        return {"id": ids, "guess": guess[:, 0], "drawn": torch.rand(len(ids), 2), "late": late}


class Echo(distrain.Task):
    """It predicts its batch, or else what `gives` says."""

    def __init__(self, gives: str = "dict(batch)"):
        super().__init__()
        self.w, self.gives = nn.Parameter(torch.ones(())), gives

    def loss(self, batch, ctx):
        return self.w.square()

    def predict(self, batch, ctx):
        return eval(self.gives, {"batch": batch, "torch": torch})


class Stored:
    def __init__(self, file: str):
        self.file = file

    def __len__(self):
        return len(np.load(self.file))

    def __getitem__(self, row):
        return {"id": row, "x": np.load(self.file)[row]}


def encode(columns):
    return {
        "tokens": [[ord(letter) for letter in text] for text in columns["text"]],
        "noise": torch.rand(len(columns["text"])),
        "y": [CLASSES[name] for name in columns["label"]],
        "whole": [f"{text} {name}" for text, name in zip(columns["text"], columns["label"], strict=True)],
    }


def scale(batch):
    return {"tokens": batch["tokens"] * 2, "y": batch["y"] - 0.5}


def with_gaps():
    return [None if row in (1, 4, 5, 6, 7) else {"id": row} for row in range(10)]
