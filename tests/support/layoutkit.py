"""A small language model with many habits, and a way to train many configs in one start of the workers."""

import functools
import json
import os
import random
from pathlib import Path

import forks
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from kit import Project, wait_until
from torch import nn

import distrain

WORDS, WIDTH, ROWS, VALID_ROWS, BATCH = 23, 10, 34, 11, 16
_generator = np.random.default_rng(0)
TOKENS = [_generator.integers(1, WORDS, _generator.integers(3, 8)).tolist() for _ in range(ROWS)]


class Block(nn.Module):
    """It reads each of its inputs twice, and its output is a view."""

    def __init__(self, noisy):
        super().__init__()
        self.gate, self.value, self.recall = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out, self.rare, self.noisy = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(WIDTH)), noisy
        self.norm = nn.BatchNorm1d(WIDTH) if noisy else None

    def forward(self, h, memory, is_rare=False):
        mixed = self.gate(h).sigmoid() * self.value(h) + self.recall(memory) * memory
        if self.noisy:
            mixed = F.dropout(self.norm(mixed.transpose(1, 2)).transpose(1, 2), 0.2, self.training)
            mixed = mixed * (random.uniform(0.9, 1.1) if self.training else 1)
        return self.out(mixed * self.rare if is_rare else mixed)


class Language(distrain.Task):
    """A tied head, a parameter of no dimensions, and a loss over tokens. `how` lists further habits."""

    def __init__(self, how: str = ""):
        super().__init__()
        self.how = how.split()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(3)
            self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
            self.blocks = nn.ModuleList(Block("noisy" in self.how) for _ in range(3))
        self.head.weight, self.heat = self.embed.weight, nn.Parameter(torch.tensor(0.3))
        if "sometimes" not in self.how:
            for block in self.blocks:
                block.rare.requires_grad_(False)
        if "hooked" in self.how:
            self.blocks[1].gate.weight.register_hook(lambda gradient: gradient * 3)
        if "narrow" in self.how:
            self.bfloat16()
        if "metered" in self.how:
            import torchmetrics

            self.spread = torchmetrics.MeanSquaredError()

    def hidden(self, tokens, is_rare=False):
        h = memory = self.embed(tokens)
        for block in self.blocks:
            change = block(h, memory, is_rare)
            change *= 0.5
            h = h + change
        return h

    def next_word(self, tokens):
        return self.head(self.hidden(tokens))[:, -1].argmax(1, keepdim=True)

    def errors(self, batch):
        tokens, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        h = self.hidden(tokens, "sometimes" in self.how and 5 in batch["id"])
        logits = (self.head(h) * self.heat).float()
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none"), targets != 0, h

    def loss(self, batch, ctx):
        errors, real, _ = self.errors(batch)
        if "metered" in self.how:
            self.spread.update(errors[real].detach(), torch.zeros_like(errors[real]))
        if "hollow" in self.how:
            real = real & (batch["id"] >= 4)[:, None]
        return {"loss": distrain.Mean(errors[real].sum(), real.sum()), "first": errors[:, 0].mean()}


class Contrastive(Language):
    """With "plain", it returns what a plain loop on whole batches would."""

    def contrast(self, a, b):
        scores = a @ b.T * self.heat
        return {"loss": F.cross_entropy(scores.float(), torch.arange(len(a), device=a.device)), "best": scores.max()}

    def loss(self, batch, ctx):
        h = self.hidden(batch["tokens"][:, :2])
        if "plain" in self.how:
            return self.contrast(h[:, 0], h[:, 1])
        return distrain.Whole(self.contrast, h[:, 0], h[:, 1])


class Terms(Language):
    def loss(self, batch, ctx):
        (errors, real, h), some = self.errors(batch), batch["id"] % 5 == 0
        terms = [distrain.Mean(errors[real].sum(), real.sum()), distrain.Mean(h[some, 0].square().sum(), some.sum())]
        terms.append(h[:, 0].abs().mean())
        if "plain" in self.how:
            return {"loss": sum(term.sum / term.count for term in terms[:2] if term.count) + terms[2]}
        return {"loss": terms}


class Talkative(Language):
    """Its forward and backward passes call collectives, whose results it does not use."""

    def hidden(self, tokens, is_rare=False):
        h = super().hidden(tokens)
        if dist.is_initialized():
            dist.all_reduce(torch.ones(3))
            if h.requires_grad:
                h.register_hook(lambda gradient: dist.all_reduce(torch.ones(2)))
        return h


class TalkativeContrastive(Talkative, Contrastive):
    pass


class Writer(distrain.Callback):
    """Generates on worker 0 alone, and on the others for other lengths. It also clamps, and reads gradients."""

    def on_step(self, state, loss, applied):
        assert not applied or all(each.grad is not None for each in (state.task.embed.weight, state.task.heat))
        for parameter in state.task.parameters():
            parameter.data.clamp_(-2, 2)
        if state.rank == 0 and state.step == 2:
            self.write(state, 2)

    def on_validation(self, state, metrics):
        self.write(state, 4 - state.rank * 2)

    def write(self, state, words):
        tokens, was_training = torch.tensor([[1, 2]]), state.task.training
        state.task.eval()
        with torch.no_grad():
            for _ in range(words):
                tokens = torch.cat([tokens, state.task.next_word(tokens)], 1)
        state.task.train(was_training)
        state.write(f"{state.step}.txt", str(tokens.tolist()))


class Wrecker(distrain.Callback):
    def on_step(self, state, loss, applied):
        if state.step == 12:
            for parameter in state.task.parameters():
                parameter.data.mul_(30)


def use(kind, **arguments):
    return {"use": f"{kind.__module__}:{kind.__name__}", **arguments}


def language(folder, kind=Language, how="", **config):
    """An epoch has steps of 16, 16 and 2 rows."""
    settings = {
        "task": use(kind, how=how),
        "data": {"train": "t.parquet", "valid": "v.parquet", "shuffle": False},
        "batch_size": BATCH,
        "steps": 4,
        "clip": 0.5,
        "log": {"every": 1},
    }
    project = Project(folder, **settings | config).table(tokens=TOKENS, id=range(ROWS))
    return project.table("v.parquet", tokens=TOKENS[:VALID_ROWS], id=range(VALID_ROWS))


def batch_of(rows):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(TOKENS[row]) for row in rows], batch_first=True)
    return {"tokens": tokens, "id": torch.tensor(rows)}


def mean_of(returned):
    loss = returned["loss"]
    return loss.sum / loss.count if isinstance(loss, distrain.Mean) else loss


def plain_loop(task, steps=4):
    """Whole batches, with the default optimizer of `Project` and the clipping of `language`."""
    optimizer, losses = torch.optim.SGD(task.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        start = step % 3 * BATCH
        optimizer.zero_grad()
        loss = mean_of(task.loss(batch_of(range(start, min(start + BATCH, ROWS))), None))
        loss.backward()
        nn.utils.clip_grad_norm_(task.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return task, losses


def be_impatient():
    from distrain.engine.parallel.sharding import block_order

    block_order.PATIENCE_SECONDS = 1


def _train_each(jobs, results):
    found = {}
    for name, (config, overrides) in jobs.items():
        try:
            distrain.train(config, overrides)
            found[name] = None
        except distrain.DistrainError as error:
            found[name] = f"{type(error).__name__}: {error}"
        if os.environ["RANK"] == "0":
            Path(results).write_text(json.dumps(found))
    Path(f"{results}.{os.environ['RANK']}").touch()
    if os.environ["RANK"] == "0":  # the store ends with it, and after a refusal it has waited for nobody
        wait_until(lambda: all(Path(f"{results}.{rank}").exists() for rank in range(int(os.environ["WORLD_SIZE"]))))
    os._exit(0)


def together(ranks, jobs):
    """`jobs` has a project and its overrides by name. Returns the error of each, or None."""
    first = next(iter(jobs.values()))[0]
    results = first.folder / f"results-{ranks}.json"
    plain = {name: (project.config, list(overrides)) for name, (project, *overrides) in jobs.items()}
    started = forks.launch(first, ranks=ranks, before=functools.partial(_train_each, plain, results))
    assert set(started.wait()) == {0}, started.output
    return json.loads(results.read_text())
