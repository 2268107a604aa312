"""Two small problems of 1,000 steps, and the upsets that they suffer. Each writes its tables and returns a config."""

import ast
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn

import distrain

STEPS, NAN_AT, BURST, SHIFT_AT = 1000, 600, (950, 970), 500
_SHARED = ("clean", "NaN input", "20 bad batches", "wrecked weights", "dented weights", "level shift")
UPSETS = {"regression": (*_SHARED, "20 poor batches"), "language": _SHARED}
CONTEXT = 32


class Wreck(distrain.Callback):
    """Moves every weight by `size`, as one ruinous update would."""

    def __init__(self, at: int, size: float) -> None:
        self.at, self.size = at, size

    def on_step(self, state: distrain.State, loss: float, applied: bool) -> None:
        if state.step == self.at:
            for parameter in state.task.parameters():
                parameter.data += self.size * torch.randn_like(parameter).sign()


class Student(distrain.Task):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        return F.mse_loss(self.net(batch["x"]).squeeze(1), batch["y"])


class Transformer(distrain.Task):
    """Predicts the next character. A row's `gain` multiplies its embeddings: it is 1, or the way in for a NaN."""

    def __init__(self, width: int = 48, depth: int = 2) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        for table in (self.characters, self.places):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def loss(self, batch: Any, ctx: distrain.Context) -> torch.Tensor:
        text = batch["text"]
        hidden = self.characters(text[:, :-1]) * batch["gain"][:, None, None] + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def write_table(path: Path, **columns: np.ndarray) -> str:
    lists = {n: pa.FixedSizeListArray.from_arrays(c.ravel(), c.shape[1]) for n, c in columns.items() if c.ndim == 2}
    pq.write_table(pa.table(columns | lists), path)
    return str(path)


def _config(folder: Path, upset: str, seed: int, train: str, valid: str, wreck: float) -> dict[str, Any]:
    size = {"wrecked weights": wreck, "dented weights": wreck / 10}.get(upset)
    at = 780 + 37 * seed % 100  # a rollback costs the steps since the last snapshot, so the seeds spread over those
    return {
        "dir": str(folder / "run"),
        "data": {"train": train, "valid": valid, "shuffle": False},
        "callbacks": [{"use": Wreck, "at": at, "size": size}] if size else [],
        "seed": seed,
        "epochs": 1,
        "clip": 1.0,
        "log": {"every": 1},
        "cluster": {"workers": 0, "gpus": 0},
    }


def regression(folder: Path, upset: str, seed: int) -> dict[str, Any]:
    """A net learns a smaller one from noisy answers, and is tested on the true ones."""
    batch, generator = 64, np.random.default_rng(seed)
    inner, outer = generator.normal(size=(16, 4)) / 4, generator.normal(size=4)
    x, tests = generator.normal(size=(STEPS * batch, 16)), generator.normal(size=(4096, 16))
    noise = generator.normal(scale=0.1, size=len(x))
    if upset == "level shift":
        noise[SHIFT_AT * batch :] *= 4
    y = np.tanh(x @ inner) @ outer + noise
    if upset == "20 bad batches":
        y[BURST[0] * batch : BURST[1] * batch] = -99
    if upset == "20 poor batches":
        y[BURST[0] * batch : BURST[1] * batch] = 0
    if upset == "NaN input":
        x[NAN_AT * batch, 0] = np.nan
    train = write_table(folder / "train.parquet", x=x, y=y)
    valid = write_table(folder / "valid.parquet", x=tests, y=np.tanh(tests @ inner) @ outer)
    optimizer = {"use": "torch.optim:AdamW", "lr": {"cosine": [1e-2, 1e-3]}}
    own = {"task": {"use": Student}, "batch_size": batch, "optimizer": optimizer}
    return _config(folder, upset, seed, train, valid, wreck=3.0) | own


def write_texts(folder: Path) -> None:
    """English and code that ship with Python, under the PSF licence: its manual and docstrings, and its library."""
    paragraphs, code = [part for topic in topics.values() for part in topic.split("\n\n")], []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (said := ast.get_docstring(node)):
                paragraphs += said.split("\n\n")
            elif isinstance(node, ast.FunctionDef):
                code.append(ast.unparse(node))
    for name, parts in (("english", paragraphs), ("code", code)):
        text = " ".join(dict.fromkeys(" ".join(part.split()) for part in parts))
        (folder / name).write_bytes(text.encode("ascii", "ignore"))


def _passages(path: Path, rows: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on, and 1,024 others that are held out, the same for every seed."""
    text = np.frombuffer(path.read_bytes(), np.uint8)
    passages = np.random.default_rng(0).permutation(
        text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    )
    return np.resize(generator.permutation(passages[1024:]), (rows, CONTEXT + 1)), passages[:1024]


def language(folder: Path, upset: str, seed: int) -> dict[str, Any]:
    """The texts lie in the folder above. The level shift is from English to code, which is then the test too."""
    batch, generator = 16, np.random.default_rng(seed)
    text, tests = _passages(folder.parent / "english", STEPS * batch, generator)
    gain = np.ones(len(text))
    if upset == "level shift":
        text[SHIFT_AT * batch :], tests = _passages(folder.parent / "code", (STEPS - SHIFT_AT) * batch, generator)
    if upset == "20 bad batches":
        bad = text[BURST[0] * batch : BURST[1] * batch]
        bad[:] = generator.integers(32, 127, bad.shape)
    if upset == "NaN input":
        gain[NAN_AT * batch] = np.nan
    train = write_table(folder / "train.parquet", text=text, gain=gain)
    valid = write_table(folder / "valid.parquet", text=tests, gain=np.ones(len(tests)))
    optimizer = {"use": "torch.optim:AdamW", "lr": {"cosine": [1e-2, 1e-3], "warmup": 50}, "betas": [0.9, 0.95]}
    own = {"task": {"use": Transformer}, "batch_size": batch, "optimizer": optimizer}
    return _config(folder, upset, seed, train, valid, wreck=0.3) | own


PROBLEMS = {"regression": regression, "language": language}
