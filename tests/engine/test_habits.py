"""Ordinary PyTorch code does what it does in a plain loop on whole batches."""

import os

import pytest
import torch
import torch.nn.functional as F
from forks import finish, launch
from habitkit import LENGTHS, STEPS, Base, X, Y, assert_weights, batch_at, plain_loop, project
from kit import assert_same_run, series
from torch import nn
from torch.utils.checkpoint import checkpoint

import distrain


class Taught(Base):
    def build(self):
        self.teacher = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 1)).eval()
        self.teacher.requires_grad_(self.how != "frozen")

    def loss(self, batch, ctx):
        with torch.no_grad():
            wanted = self.teacher(batch["x"]).squeeze(1)
        return super().loss(batch | {"y": wanted}, ctx)


class Samples(distrain.Callback):
    def on_step(self, state, loss, applied):
        state.task.eval()
        state.task.train()


@pytest.mark.parametrize(
    ("how", "settings", "ranks"),
    [
        ("frozen", {"callbacks": ["test_habits:Samples"]}, 0),
        ("", {"freeze": ["teacher"]}, 0),
        ("", {}, 0),
        ("", {"find_unused_parameters": True}, 2),
    ],
    ids=["requires_grad", "freeze", "no_grad", "no_grad on two workers"],
)
@pytest.mark.processes
def test_a_teacher_that_was_put_in_eval_mode_stays_so(tmp_path, how, settings, ranks):
    job, expected = project(tmp_path, Taught, how, log={"every": 1}, **settings), Taught(how)
    first_loss = expected.loss(batch_at(0), None).item()
    for steps in (2, STEPS):
        run = finish(job, f"steps={steps}", ranks=ranks) if ranks else job.train(f"steps={steps}")
    assert_weights(run, plain_loop(expected))
    assert series(run)[0][1] == pytest.approx(first_loss) and run.records[0]["counts"]["loss"] == 8


class Loaded(Base):
    """As `from_pretrained` leaves a model: all in eval mode. Its first layer is then frozen."""

    def build(self):
        frozen = nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.1)).requires_grad_(False)
        self.model = nn.Sequential(frozen, nn.Linear(7, 7), nn.Dropout(0.1)).eval()

    def hidden(self, h, batch):
        assert all(part.training == self.training for part in self.model.modules())
        return self.model(h)


def test_a_model_that_arrives_in_eval_mode_trains_with_dropout(tmp_path):
    assert project(tmp_path, Loaded).train().updates == STEPS


class Thawing(Loaded):
    """Its pretrained part learns only from the third step on."""

    def loss(self, batch, ctx):
        self.learns = ctx.step >= 2
        assert self.model.training == (self.training and ctx.step > 2) or ctx.step in (0, 2)
        return super().loss(batch, ctx)

    def hidden(self, h, batch):
        with torch.set_grad_enabled(self.learns and self.training):
            change = self.model(h)
        return h + change


def test_a_part_that_begins_to_learn_later_then_trains_with_dropout(tmp_path):
    job = project(tmp_path, Thawing)
    job.train("steps=1")
    assert job.train().updates == STEPS


class Momentum(Taught):
    """A teacher that follows the student through a list of aliases, at a pace that a counter sets."""

    def build(self):
        super().build()
        self.calls, self.followers = 0, [self.teacher[3].bias.data]

    def loss(self, batch, ctx):
        self.last = {"errors": self.errors(batch)}
        if self.training:
            self.calls += 1
            self.followers[0].lerp_(self.outer.bias.data, 1 / (1 + self.calls))
        return super().loss(batch, ctx)


def test_a_counter_and_aliases_of_weights_outlast_several_restarts(tmp_path):
    job = project(tmp_path, Momentum, "frozen")
    for steps in (2, 4, STEPS):
        run = job.train(f"steps={steps}")
    assert_weights(run, plain_loop(Momentum("frozen")))


class Normalising(Base):
    def build(self):
        self.register_buffer("unsaved", torch.zeros(7), persistent=False)
        self.frozen = nn.Parameter(torch.zeros(7), requires_grad=False)

    def hidden(self, h, batch):
        for centre in (self.unsaved, self.frozen):
            centre.data.lerp_(h.detach().mean(0), 0.5)
        return h - self.unsaved - self.frozen


def test_validating_leaves_unsaved_buffers_and_frozen_weights_as_they_were(tmp_path):
    assert_weights(project(tmp_path, Normalising, validate={"every": 1}).train(), plain_loop(Normalising()))


class Narrow(distrain.Task):
    """Each weight's gradient is its own constant, summed over many tokens."""

    def __init__(self, how: str):
        super().__init__()
        self.w = nn.Parameter(torch.ones(3, dtype=getattr(torch, how)))

    def loss(self, batch, ctx):
        tokens = len(batch["x"]) * 20_000
        slopes = torch.tensor([1.0, 0.5, -2.0], device=self.w.device)
        return distrain.Mean((self.w.float() * slopes).sum() * tokens, tokens)


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_updates_too_small_for_narrow_weights_add_up_also_across_a_restart(tmp_path, dtype, gpus):
    job = project(tmp_path, Narrow, dtype, optimizer={"use": "torch.optim:SGD", "lr": 1e-4}, micro_batch_size=4)
    for steps in (25, 60):
        run = job.train(f"steps={steps}", "data.valid=null", f"cluster.gpus={gpus}")
    assert run.updates >= (60 if dtype == "bfloat16" else 40)  # the loss scale has to settle
    moved = 1 - run.weights()["w"]
    torch.testing.assert_close(moved, run.updates * 1e-4 * torch.tensor([1.0, 0.5, -2.0]), rtol=0.01, atol=0)
    assert run.task().w.dtype == getattr(torch, dtype)


@pytest.mark.processes
def test_narrow_gradients_of_many_micro_batches_are_not_swamped(tmp_path):
    job = project(tmp_path, Narrow, "bfloat16", optimizer={"use": "torch.optim:SGD", "lr": 1.0}, steps=1)
    job.table(x=[[0.0]] * 1200)
    run = finish(job, "batch_size=1200", "micro_batch_size=1", "data.valid=null", ranks=2)
    torch.testing.assert_close(run.weights()["w"], torch.tensor([0.0, 0.5, 3.0]), rtol=0, atol=0.02)


class Clamp(distrain.Callback):
    def on_step(self, state, loss, applied):
        state.task.w.data.clamp_(max=1.25)


def test_a_write_to_narrow_weights_reaches_their_masters(tmp_path):
    settings = {"optimizer": {"use": "torch.optim:SGD", "lr": 0.1}, "callbacks": ["test_habits:Clamp"]}
    run = project(tmp_path, Narrow, "bfloat16", **settings).train()
    torch.testing.assert_close(run.weights("latest")["w"], torch.tensor([0.4, 0.7, 1.25]), rtol=0, atol=0.005)


class Masked(Base):
    """Rows with n of 2 or less do not count. Where none is left, the mean and its gradient are NaN."""

    def loss(self, batch, ctx):
        real = batch["n"] > 2
        mean = (self.errors(batch) * real).sum() / real.sum()
        return distrain.Mean(mean * real.sum(), real.sum()) if self.how else mean


@pytest.mark.parametrize(("ranks", "gpus"), [(0, 0), (2, 0), pytest.param(1, 1, marks=pytest.mark.cuda)])
@pytest.mark.processes
def test_a_micro_batch_with_a_count_of_zero_weighs_nothing(tmp_path, ranks, gpus):
    job = project(tmp_path, Masked, "weighted", micro_batch_size=1, log={"every": 1})
    run, expected = finish(job, f"cluster.gpus={gpus}", ranks=ranks), plain_loop(Masked())
    assert_weights(run, expected)
    assert not run.events and run.records[0]["counts"]["loss"] == (LENGTHS[:8] > 2).sum()
    whole = expected.loss({"x": X, "y": Y, "n": LENGTHS}, None).item()
    assert series(run, phase="valid")[-1][1] == pytest.approx(whole, rel=1e-4)


class ScheduleFree(torch.optim.Optimizer):
    """Defazio and others' SGD. As in their code, `train` and `eval` move the weights by arithmetic that rounds."""

    def __init__(self, params, lr: float, beta: float = 0.9):
        super().__init__(params, {"lr": lr, "beta": beta, "k": 0, "training": False})

    @torch.no_grad()
    def _move(self, training, weight):
        [group] = self.param_groups
        if group["training"] != training:
            for p in filter(self.state.get, group["params"]):
                p.lerp_(self.state[p]["z"], weight(group["beta"]))
        group["training"] = training

    def train(self):
        self._move(True, lambda beta: 1 - beta)

    def eval(self):
        self._move(False, lambda beta: 1 - 1 / beta)

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        assert group["training"]
        group["k"] += 1
        for p in group["params"]:
            z = self.state[p].setdefault("z", p.clone())
            p.lerp_(z, 1 / group["k"]).add_(p.grad, alpha=group["lr"] * (group["beta"] * (1 - 1 / group["k"]) - 1))
            z.sub_(p.grad, alpha=group["lr"])


def test_an_optimizer_with_modes_is_validated_and_saved_in_eval_mode_and_resumes_exactly(tmp_path):
    optimizer = {"use": "test_habits:ScheduleFree", "lr": 0.2}
    whole, broken = (project(tmp_path / name, Base, optimizer=optimizer) for name in "ab")
    broken.train("steps=4", "validate.every=1")
    expected = Base()
    (plain := ScheduleFree(expected.parameters(), 0.2)).train()
    plain_loop(expected, plain)
    plain.eval()
    assert_weights(run := whole.train(), expected)
    assert series(run, phase="valid")[-1][1] == pytest.approx(expected.loss({"x": X, "y": Y}, None).item(), rel=1e-5)
    torch.testing.assert_close(broken.train().weights("latest"), run.weights("latest"), rtol=0, atol=0)


class Running:
    """No module, but it has state."""

    def __init__(self):
        self.mean = torch.zeros(7)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"].clone()


class Centred(Base):
    """A centre that feeds back into training, kept in one of several ways."""

    def build(self):
        self.running, self.inside = Running(), Running()
        if self.how in ("none", "growing", "buffer", "in validation too"):
            shape = {"growing": (0, 7)}.get(self.how, (7,))
            self.register_buffer("centre", None if self.how == "none" else torch.zeros(shape))
        elif self.how == "attribute":
            self.centre = torch.zeros(7)

    def get_extra_state(self):
        return {"inside": self.inside}

    def set_extra_state(self, state):
        self.inside = state["inside"]

    def hidden(self, h, batch):
        holder = {"object": self.running, "extra state": self.inside}.get(self.how)
        centre, mean = holder.mean if holder else getattr(self, "centre", None), h.detach().mean(0)
        used = 0 if centre is None else centre.view(-1, 7).sum(0) / 4
        if not self.training and self.how != "in validation too":
            return h - used
        if centre is None:
            self.register_buffer("centre", mean)
        elif holder:
            holder.mean = centre.lerp(mean, 0.5)
        elif self.how == "growing":
            self.centre = torch.cat([centre, mean[None]])
        else:
            self.centre.lerp_(mean, 0.5)
        return h - used


KEPT_AS = ["none", "registered late", "growing", "buffer", "in validation too", "object", "extra state", "attribute"]


def tensors(run):
    return {name: value for name, value in run.weights("latest").items() if torch.is_tensor(value)}


@pytest.mark.parametrize("how", KEPT_AS)
@pytest.mark.slow
def test_state_of_any_kind_survives_a_restart_and_validations(tmp_path, how):
    job = project(tmp_path, Centred, how, validate={"every": 1})
    job.train("steps=4")
    run, expected = job.train(), plain_loop(Centred(how)).state_dict()
    del expected["_extra_state"]
    torch.testing.assert_close(tensors(run), dict(expected))
    assert ("centre" in run.task("latest").state_dict()) == ("centre" in expected)


@pytest.mark.parametrize("how", [how for how in KEPT_AS if how != "attribute"])
@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_skipped_step_leaves_no_trace_on_state_of_any_kind(tmp_path, how, bad_step):
    x = X.clone()
    x[bad_step * 8] = torch.nan
    job = project(tmp_path, Centred, how, steps=3).table(x=x.tolist(), y=Y.tolist())
    expected = plain_loop(Centred(how), steps=[1 - bad_step, 2]).state_dict()
    del expected["_extra_state"]
    torch.testing.assert_close(tensors(job.train("data.valid=null")), dict(expected))


class KeepsOwn(distrain.Callback):
    def on_end(self, state):
        torch.save(dict(state.task.named_buffers()), f"{state.dir}.{state.rank}")


@pytest.mark.parametrize("how", ["registered late", "growing", "buffer", "extra state", "attribute"])
@pytest.mark.processes
def test_state_that_each_worker_moves_resumes_exactly_however_often_it_validates(tmp_path, how):
    settings = {"micro_batch_size": 3, "callbacks": ["test_habits:KeepsOwn"]}
    whole, broken = (project(tmp_path / name, Centred, how, **settings) for name in "ab")
    finish(broken, "steps=4", "validate.every=1", ranks=2)
    torch.testing.assert_close(*(tensors(finish(job, ranks=2)) for job in (whole, broken)), rtol=0, atol=0)
    torch.testing.assert_close(*(torch.load(f"{whole.dir}.{rank}") for rank in (0, 1)), rtol=0, atol=0)


class Phased(Base):
    def build(self):
        self.norm, self.dropout, self.generator = nn.BatchNorm1d(7), nn.Dropout(0.0), torch.Generator()

    def hidden(self, h, batch):
        return self.dropout(self.norm(h)) + torch.randn(h.shape, generator=self.generator) / 10


class SecondPhase(distrain.Callback):
    def on_start(self, state):
        self.average = torch.optim.swa_utils.AveragedModel(state.task.outer)

    def on_epoch_start(self, state):
        if state.epoch == 1:
            state.task.norm.eval().requires_grad_(False)
            state.task.dropout.p = 0.3

    def on_step(self, state, loss, applied):
        self.average.update_parameters(state.task.outer)
        state.task.outer.bias.data += self.average.module.bias.data / 10

    def state_dict(self):
        return {"average": getattr(self, "average", None)}

    def load_state_dict(self, state):
        self.average = state["average"]


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Holds the scheduler that follows it, as the popular wrappers do."""

    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.last_epoch += self.last_epoch > 1
        return [rate * 0.7**self.after.last_epoch for rate in self.base_lrs]


def test_what_a_callback_or_scheduler_set_up_earlier_is_still_so_after_a_restart(tmp_path):
    settings = {"callbacks": ["test_habits:SecondPhase"], "lr_scheduler": "test_habits:WarmUp", "log": {"every": 1}}
    whole, broken = (project(tmp_path / name, Phased, validate={"every": 1}, **settings) for name in "ab")
    broken.train("steps=4")
    assert_same_run(whole.train(), broken.train())


class Writing(Base):
    def build(self):
        self.table = nn.Embedding(6, 7, max_norm=0.5 if self.how == "max_norm" else None)
        self.fixed = nn.Parameter(torch.tensor(float(os.getpid())), requires_grad=False)

    def hidden(self, h, batch):
        if self.how == "first batch" and not hasattr(self, "begun"):
            self.begun = True
            self.table.weight.data += h.detach().mean(0)
        return h + self.table(batch["n"])


@pytest.mark.parametrize("how", ["max_norm", "first batch"])
@pytest.mark.processes
def test_workers_whose_weights_part_stop_and_name_the_parameter(tmp_path, how):
    started = launch(project(tmp_path, Writing, how), ranks=2)
    assert started.wait() == [2, 2] and "table.weight on worker 1 is not what it is on worker 0" in started.output


class Fault(distrain.Callback):
    def __init__(self, size: float):
        self.size = size

    def on_step(self, state, loss, applied):
        if (state.step, state.rank) == (4, 1):
            state.task.outer.weight.data[0, 0] *= 1 + self.size

    def on_end(self, state):
        torch.save(state.task.state_dict(), f"{state.dir}.{state.rank}")


@pytest.mark.processes
def test_a_faulty_worker_is_found_before_its_weights_are_saved_and_rounding_is_evened_out(tmp_path):
    def job(name, size):
        callbacks = [{"use": "test_habits:Fault", "size": size}]
        return project(tmp_path / name, Writing, callbacks=callbacks, checkpoint={"every": 1})

    started = launch(faulty := job("a", 0.1), ranks=2)
    assert started.wait() == [1, 1] and "outer.weight on worker 1" in started.output
    assert faulty.open().latest.step == 3
    finish(rounding := job("b", 1e-6), ranks=2)
    torch.testing.assert_close(*(torch.load(f"{rounding.dir}.{rank}") for rank in (0, 1)), rtol=0, atol=0)


def test_validating_does_not_renormalise_an_embedding(tmp_path):
    run = project(tmp_path, Writing, "max_norm", validate={"every": 1}).train()
    assert_weights(run, plain_loop(Writing("max_norm")))


class Recomputed(Base):
    def build(self):
        self.block = nn.Linear(7, 7)

    def hidden(self, h, batch):
        for _ in range(2 if self.how == "twice" else 1):
            h = checkpoint(self.block, h, use_reentrant=True) if self.training else self.block(h)
        return h


@pytest.mark.processes
def test_reentrant_checkpointing_trains_or_names_the_parameter(tmp_path):
    assert_weights(finish(project(tmp_path / "a", Recomputed), ranks=2), plain_loop(Recomputed()))
    for name, how, unused in (("b", "twice", False), ("c", "", True)):
        started = launch(project(tmp_path / name, Recomputed, how, find_unused_parameters=unused), ranks=2)
        assert started.wait() == [2, 2] and "error: block." in started.output
        assert "use_reentrant=False" in started.output and "static_graph" not in started.output


class Mixed(torch.optim.SGD):
    """Takes only matrices in a group with `orthogonal`; `slow` is an option that only a group can have."""

    def __init__(self, params, lr: float, orthogonal: bool = False):
        groups = [{"orthogonal": orthogonal} | group for group in params]
        if any(group["orthogonal"] and p.dim() != 2 for group in groups for p in group["params"]):
            raise ValueError("only matrices can be orthogonalised")
        super().__init__([group | {"lr": lr / 10} if group.get("slow") else group for group in groups], lr)


def test_a_groups_options_are_tried_on_its_own_parameters(tmp_path):
    def job(name, **options):
        optimizer = {"use": "test_habits:Mixed", "lr": 0.1, "groups": [options]}
        return project(tmp_path / name, Base, optimizer=optimizer)

    expected = Base()
    weights, biases = ([getattr(part, name) for part in expected.children()] for name in ("weight", "bias"))
    plain_loop(expected, torch.optim.SGD([{"params": weights, "lr": 0.01}, {"params": biases}], 0.1))
    assert_weights(job("a", match="*.weight", orthogonal=True, slow=True).train(), expected)
    with pytest.raises(distrain.InputError, match=r"groups\.0: Mixed refuses its arguments: only matrices"):
        job("b", match="inner", orthogonal=True).train()
    with pytest.raises(distrain.InputError, match="no argument called orthagonal; did you mean orthogonal"):
        job("c", match="inner", orthagonal=True).train()


class Hooked(Base):
    def build(self):
        self.outer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    def loss(self, batch, ctx):
        return F.softplus(super().loss(batch, ctx))


def test_a_gradient_hook_on_a_whole_batch_sees_the_gradient_of_the_mean(tmp_path):
    assert_weights(project(tmp_path, Hooked).train(), plain_loop(Hooked()))


class Writer(distrain.Callback):
    def __init__(self, name: str):
        self.name = name

    def on_end(self, state):
        state.write(self.name, "données\n")


def test_a_callback_writes_text_and_only_below_outputs(tmp_path):
    job = project(tmp_path, Base, callbacks=[{"use": "test_habits:Writer", "name": "a/b.txt"}])
    job.train()
    assert (job.dir / "outputs/a/b.txt").read_bytes() == "données\n".encode()
    with pytest.raises(distrain.InputError, match="no file below outputs/"):
        job.train(f"dir={tmp_path}/other", "callbacks.0.name=../../run.yaml")


def chained(optimizer, total_steps: int):
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.ConstantLR(optimizer, 0.5, 2), schedulers.LinearLR(optimizer, 1, 0, total_steps)]
    return schedulers.ChainedScheduler(parts)


def test_a_chained_scheduler_can_be_stretched_with_its_run(tmp_path):
    job = project(tmp_path, Base, lr_scheduler={"use": "test_habits:chained", "total_steps": 4}, log={"every": 1})
    job.train("steps=4")
    rates = [rate for _, rate in series(job.train("steps=8", "lr_scheduler.total_steps=8"), "lr")]
    assert rates[4:] == pytest.approx([0.05 * (1 - step / 8) for step in range(4, 8)])
