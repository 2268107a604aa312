"""Habits of ordinary PyTorch code that FSDP by itself gets wrong."""

import copy
import io

import torch
import torch.nn.functional as F
from layoutkit import WIDTH, WORDS, Language
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import distrain


class Positions(nn.Module):
    """Its output lies in its weight's memory."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, WIDTH), requires_grad=False)

    def forward(self, length):
        return self.table[:length]


class Flattening(nn.LSTM):
    """It moves its weights, as it would on a GPU."""

    def flatten_parameters(self):
        for each in self.parameters():
            each.data = each.data.clone()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = Flattening(WIDTH, WIDTH, batch_first=True)

    def forward(self, h):
        self.lstm.flatten_parameters()
        return self.lstm(h)[0]


class Dense(nn.Module):
    """It adds to a list that it is given, and keeps a loss that it computes after its output."""

    def __init__(self, normed):
        super().__init__()
        self.layer = normed(nn.Linear(WIDTH, WIDTH))

    def forward(self, features):
        out = self.layer(features[-1]).tanh() * features[0] + features[-1].sin() * features[0]
        features.append(out * 0.5)
        self.penalty = (features[0] * self.layer.bias)[:, 0].square().mean()
        return {"out": out}


class Medley(distrain.Task):
    def __init__(self, how: str = ""):
        super().__init__()
        self.embed, self.top = nn.Embedding(WORDS, WIDTH), Recurrent()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 1)
        self.first = nn.ModuleList([Positions(), Recurrent(), nn.Linear(WIDTH, WIDTH)])
        self.dense = nn.ModuleList(map(Dense, [parametrizations.weight_norm, nn.utils.spectral_norm]))
        self.score = torch.compile(lambda h, table: h @ table.T, backend="eager", dynamic=True)

    def loss(self, batch, ctx):
        tokens, (positions, recurrent, linear) = batch["tokens"], self.first
        h = self.encoder(self.embed(tokens) + positions(tokens.shape[1]), src_key_padding_mask=tokens == 0)
        h = recurrent(recurrent(h)) * recurrent(h.flip(2))
        features = [checkpoint(linear, h, use_reentrant=self.training)]
        h = sum(block(features)["out"] for block in self.dense) + features[-1]
        scores = self.score(self.top(h)[:, 0], self.embed.weight)
        return F.cross_entropy(scores, tokens[:, 1]) + sum(block.penalty for block in self.dense)


def dropping(batch):
    """The first two rows go, and so do others here and there."""
    kept = ~torch.isin(batch["id"], torch.tensor([0, 1, 6, 7, 9, 32]))
    return {name: each[kept] for name, each in batch.items()} if kept.any() else None


class KeepsFirst(distrain.Callback):
    """Clamps, keeps the weights of step 1 and later goes back to them. It runs the model after each."""

    @torch.inference_mode()
    def on_start(self, state):
        state.task.first[2](torch.ones(WIDTH))

    def on_step(self, state, loss, applied):
        task = state.task
        task.embed.weight.data = task.embed.weight.data.clamp(-1, 1)
        task.first[2].weight.data *= 0.5
        if state.step == 1:
            self.kept = copy.deepcopy(task.state_dict())
        if state.step == 2:
            task.load_state_dict(self.kept)
        state.write(f"{state.step}.txt", str(task.first[2](task.embed(torch.tensor([1]))).tolist()))


class Meddler(distrain.Callback):
    def __init__(self, how: str):
        self.how = how

    def on_start(self, state):
        block, h = state.task.blocks[0], torch.ones(1, 1, WIDTH, requires_grad=True)
        if self.how == "assigns":
            block.gate.weight.data = block.gate.weight.data.clamp(-0.1, 0.1)
        if self.how == "copies":
            torch.optim.swa_utils.AveragedModel(state.task)
        if self.how == "prunes":
            prune.identity(state.task.embed, "weight")
        if self.how == "hooks":
            block.gate.weight.register_hook(torch.zeros_like)
        if self.how == "saves" and state.rank == 0:
            torch.save(state.task.state_dict(), io.BytesIO())
        if self.how == "differentiates" and state.rank == 0:
            block(h, h).sum().backward()


class Writing(Language):
    def __init__(self, how: str = ""):
        super().__init__(how)
        self.blocks[1].gate.register_forward_pre_hook(self.constrain)

    def constrain(self, layer, args):
        if "assigns" in self.how:
            layer.weight.data = layer.weight.data.renorm(2, 0, 100)
        if "clamps" in self.how:
            layer.weight.data[-1].clamp_(0, 0.01)  # a row of the last worker's


class Prototypes(Language):
    def loss(self, batch, ctx):
        fixed = torch.ones(1, WIDTH)
        return distrain.Whole(lambda h: (h * self.blocks[0](fixed, fixed)).mean(), self.embed(batch["tokens"][:, 0]))


class Heads(Language):
    """Every micro-batch runs all the heads, and uses one."""

    def loss(self, batch, ctx):
        h = self.embed(batch["tokens"][:, :1])
        return [block(h, h) for block in self.blocks][int(batch["id"][0]) // 8 % 2].mean()
