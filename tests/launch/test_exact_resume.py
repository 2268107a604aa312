"""Whatever dies and whenever, the run ends as an unbroken one."""

import os
import shutil
import signal
import threading
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from forks import finish, launch
from kit import Project, assert_same_run, fragile, seen, series, wait_until
from safetensors.torch import load_file

import distrain
from distrain.checkpoint.writer import CheckpointWriter
from distrain.config.loading import load_config
from distrain.hub.hub import Hub
from distrain.hub.messages import Mark, Report
from distrain.launch import hub_thread
from distrain.metrics.totals import Totals
from distrain.runs.owner import OwnedRun
from distrain.schedule.plan import Extent

EVERYWHERE = [0, 1, 2, "v2", 3, 4, 5, "v5", 6, 7, "v7", 8, 9, "v9"]
SCHEDULED = {
    "optimizer": {"use": "torch.optim:SGD", "lr": 0.05, "momentum": 0.9},
    "lr_scheduler": {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 2, "gamma": 0.5},
    "precision": "fp16",
    "ema": 0.9,
    "spike": {"rule": "running_mean", "rtol": 0.3, "action": "skip"},
}


@pytest.mark.parametrize(
    ("ranks", "settings"), [(0, {}), (3, {}), (3, SCHEDULED)], ids=["alone", "three", "more state"]
)
@pytest.mark.processes
def test_a_run_killed_in_every_step_and_validation_ends_bit_for_bit_the_same(tmp_path, ranks, settings):
    task = {"norm": True, "fate": "kill", "nan_at": 4}
    calm, killed = (
        fragile(tmp_path / "a", task, **settings),
        fragile(tmp_path / "b", task | {"at": EVERYWHERE}, **settings),
    )
    for _ in EVERYWHERE:
        assert -signal.SIGKILL in launch(killed, ranks=ranks).wait()
    assert_same_run(finish(calm, ranks=ranks), finish(killed, ranks=ranks))
    assert calm.skips() and calm.skips() == killed.skips()
    starts = [attempt["step"] for attempt in killed.open().attempts]
    assert starts == sorted(starts) and starts[-1] >= 8
    assert len(seen(killed)[1]) <= 4 * len(seen(calm)[1])
    assert killed.open().progress["batch"]["total"]["completed"] == 12


@pytest.mark.processes
def test_a_resize_keeps_the_rows_augmentation_and_dropout_of_every_step(tmp_path):
    optimizer = {"use": "torch.optim:AdamW", "lr": {"inverse_sqrt": 0.02, "warmup": 2}}  # the same for any length
    settings = {"micro_batch_size": None, "checkpoint": {"every": 100}, "optimizer": optimizer}
    calm, moved = fragile(tmp_path / "a", **settings), fragile(tmp_path / "b", **settings)
    finish(calm, "steps=10", ranks=3)
    finish(moved, "steps=10", "time_limit=0.001ms", ranks=3)
    for ranks, steps in ((2, 4), (0, 7), (4, 10)):
        finish(moved, f"steps={steps}", ranks=ranks)
    assert seen(moved) == seen(calm)
    assert all(sorted(seen(calm)[a] + seen(calm)[a + 1]) == list(range(36)) for a in (6, 8))
    assert seen(calm)[6] != seen(calm)[8] and moved.open().config.micro_batch_size == 4
    torch.testing.assert_close(moved.open().weights("latest"), calm.open().weights("latest"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("number", "ranks", "at"), [(signal.SIGTERM, 0, 1), (signal.SIGINT, 0, 2), (signal.SIGTERM, 2, 9)]
)
@pytest.mark.processes
def test_a_signal_finishes_the_step_and_saves_before_any_validation(tmp_path, number, ranks, at):
    calm = fragile(tmp_path / "a", checkpoint={"every": "1h"})
    hit = fragile(tmp_path / "b", {"at": [at], "fate": "wait"}, checkpoint={"every": "1h"})
    started = launch(hit, ranks=ranks)
    victim = int(wait_until(lambda: (hit.folder / "victim").exists() and (hit.folder / "victim").read_text()))
    assert hit.open().status == "running"
    with pytest.raises(distrain.InputError, match=f"in use by process {started.processes[0].pid}"):
        hit.train()
    os.kill(victim, number)
    (hit.folder / "go").touch()
    assert 128 + number in started.wait() and "distrain resume" in started.output
    run = hit.open()
    assert (run.status, run.step, run.latest.step, run.latest.value) == ("interrupted", at + 1, at + 1, None)
    assert_same_run(finish(calm, ranks=ranks), finish(hit, ranks=ranks, words=["resume", str(hit.dir)]))
    assert seen(hit) == seen(calm)


@pytest.mark.processes
def test_an_exception_is_shown_once_kept_and_resumable(tmp_path):
    calm, hit = fragile(tmp_path / "a"), fragile(tmp_path / "b", {"at": [4]}, checkpoint={"every": 2})
    started = launch(hit)
    assert started.wait() == [1] and started.output.count("KeyError: 'walrus'") == 1
    assert "samples.py" in started.output and "engine" not in started.output
    run = hit.open()
    assert run.status == "failed" and 'raise KeyError("walrus")' in run.error
    run = finish(hit)
    assert_same_run(finish(calm), run)
    assert run.error is None and run.progress["batch"]["total"] == {
        "ready": 13,
        "started": 13,
        "processed": 12,
        "completed": 12,
    }


def test_a_scheduler_and_the_history_go_on_from_the_checkpoint(tmp_path):
    halving = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 1, "gamma": 0.5}
    settings = {"optimizer": {"use": "torch.optim:SGD", "lr": 0.8}, "lr_scheduler": halving, "log": {"every": 1}}
    project = fragile(tmp_path, {"at": [6]}, **settings, batch_size=4, steps=8, checkpoint={"every": 4})
    with pytest.raises(KeyError):
        project.train("clip=0.01")
    assert (project.open().latest.step, len(project.open().records)) == (4, 6)
    assert series(project.train("clip=0.01"), "lr") == [(n + 1, 0.8 / 2**n) for n in range(8)]


@pytest.mark.slow
def test_a_longer_run_follows_its_curve_to_the_new_end_and_records_the_change(tmp_path):
    project = fragile(tmp_path, log={"every": 1})
    project.train()
    assert (project.train().attempts, project.train("epochs=2").step) == (project.open().attempts[:1], 10)
    run = distrain.resume(project.dir, ["epochs=5", "checkpoint.keep=1"])
    second_to_last = 0.002 + 0.018 * (1 + np.cos(np.pi * 8 / 9)) / 2
    assert series(run, "lr")[-3:] == [(10, 0.002), (11, pytest.approx(second_to_last)), (12, 0.002)]
    assert [(change["step"], change["key"], change["new"]) for change in run.changes] == [
        (10, "epochs", 5),
        (10, "checkpoint.keep", 1),
        (10, "curve_steps", 12),
    ]


def test_another_run_is_refused_but_may_start_from_these_weights(tmp_path):
    project = fragile(tmp_path)
    before = project.train().summary()
    with pytest.raises(distrain.InputError, match=r"(?s)seed: 5 -> 6.*batch_size: 12 -> 6.*dir=NEW.*init_from="):
        project.train("seed=6", "batch_size=6", "epochs=9")
    assert project.open().summary() == before
    frozen = ["optimizer={use: 'torch.optim:SGD', lr: 0}", "callbacks=[]", "seed=6", "steps=1"]
    child = project.train(*frozen, f"dir={tmp_path}/child", f"init_from={project.dir}")
    torch.testing.assert_close(child.weights(), project.open().weights("best"), rtol=0, atol=0)


def test_changed_data_is_refused_but_a_moved_project_goes_on(tmp_path, monkeypatch):
    project = Project(tmp_path / "here", task="samples.py:Level", data={"train": "t.parquet"}, batch_size=1, epochs=1)
    project.table(v=[1, 2]).train()
    shutil.move(tmp_path / "here", tmp_path / "there")
    monkeypatch.chdir("/")
    assert distrain.resume(tmp_path / "there/out", ["epochs=2"]).step == 4
    shutil.move(tmp_path / "there", tmp_path / "here")
    assert project.train("epochs=3").step == 6
    with pytest.raises(distrain.InputError, match=r"data\.train: the data is not what the run was trained with"):
        project.table(v=[2, 1]).train("epochs=4")


class Hoard(distrain.Task):
    """Has a buffer that grows, a sparse one, and extra state of many kinds."""

    def __init__(self, scale=None):
        super().__init__()
        self.w, self.scale = torch.nn.Parameter(torch.ones(())), scale
        self.register_buffer("bank", torch.zeros(0))
        self.register_buffer("graph", torch.eye(2).to_sparse())
        self.notes = {"seen": Counter(), "by_step": defaultdict(list), "sum": np.float32(0), "ids": {1}}

    def loss(self, batch, ctx):
        self.bank = torch.cat([self.bank, self.w.detach()[None]])
        self.notes["seen"][ctx.step] += 1
        self.notes["by_step"][ctx.step].append(Path("p"))
        self.notes["sum"] += np.float32(0.1)
        return self.w * (self.bank.sum() + float(self.notes["sum"])) * self.scale[0]

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_awkward_state_comes_back_as_it_was_and_object_arguments_are_asked_for_again(tmp_path):
    given = {"task": {"use": Hoard, "scale": torch.ones(1)}}
    calm, split = (
        Project(tmp_path / name, data={"train": "t.parquet"}, batch_size=1, epochs=3).table(v=[1]) for name in "ab"
    )
    distrain.train(split.config, given | {"epochs": 1})
    with pytest.raises(distrain.InputError, match=r"task\.scale: <Python object"):
        distrain.train(split.config, {"task": {"use": Hoard, "scale": torch.zeros(1)}})
    runs = [distrain.train(project.config, given) for project in (calm, split)]
    with pytest.raises(distrain.InputError, match="pass it again"):
        runs[1].task()
    a, b = (run.task(scale=None) for run in runs)
    assert repr(a.notes) == repr(b.notes) and isinstance(b.notes["sum"], np.float32) and len(b.notes["seen"]) == 3
    assert torch.equal(a.bank, b.bank) and a.w == b.w


@pytest.mark.parametrize(
    "empty", [b"", [b"a", b""], {b"key": b""}, np.zeros((0, 3), np.float32), np.str_("")], ids=repr
)
def test_empty_state_comes_back_from_a_checkpoint(tmp_path, empty):
    restored = []

    class Keeper(distrain.Callback):
        def state_dict(self):
            return {"kept": empty}

        def load_state_dict(self, state):
            restored.append(state["kept"])

    project = Project(tmp_path, task="samples.py:Level", data={"train": "t.parquet"}, batch_size=1).table(v=[1])
    for steps in (1, 2):
        distrain.train(project.config, {"callbacks": [Keeper], "steps": steps})
    assert repr(restored) == repr([empty])


def test_a_checkpoint_that_a_resumed_run_begins_with_is_written_untouched(tmp_path, monkeypatch):
    """The signal leaves a validation due. Its checkpoint is still being written when the next step ends."""
    stepped, write = threading.Event(), CheckpointWriter._write

    class Upsets(distrain.Callback):
        def on_step(self, state, loss, applied):
            if state.step == 2:  # step 3, which ends an epoch, is finished first
                os.kill(os.getpid(), signal.SIGINT)
            elif state.step == 4:
                for thread in (each for each in threading.enumerate() if each.name == "distrain-writer"):
                    thread.join(0.5)
                stepped.set()
                raise KeyError("walrus")

    project, upsets = fragile(tmp_path, checkpoint={"every": 100}), {"callbacks": [{"use": Upsets}]}
    with pytest.raises(distrain.Interrupted):
        distrain.train(project.config, upsets)
    before = {name: tensor.clone() for name, tensor in project.open().weights("latest").items()}
    monkeypatch.setattr(CheckpointWriter, "_write", lambda *arguments: (stepped.wait(), write(*arguments)))
    with pytest.raises(KeyError, match="walrus"):
        distrain.train(project.config, upsets)
    assert project.open().best.path.endswith("3.1")
    torch.testing.assert_close(project.open().weights("best"), before, rtol=0, atol=0)


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.cuda)])
def test_channels_last_weights_resume_exactly_under_a_fused_optimizer(tmp_path, monkeypatch, gpus):
    """A fused kernel takes the moments to be laid out as the weights are."""

    class Convolution(distrain.Task):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
            self.register_buffer("image", torch.randn(1, 3, 5, 5))

        def loss(self, batch, ctx):
            return (self.net(self.image * batch["v"].view(-1, 1, 1, 1)) - 1).square().mean()

    def train(folder, epochs):
        adam = {"use": "torch.optim:AdamW", "lr": 0.01, "fused": True}
        project = Project(tmp_path / folder, data={"train": "t.parquet"}, batch_size=4, epochs=epochs, optimizer=adam)
        project.table(v=np.linspace(-1, 1, 20))
        return distrain.train(project.config, {"task": {"use": Convolution}, "cluster.gpus": gpus})

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    train("b", 1)
    unbroken, resumed = train("a", 2), train("b", 2)
    torch.testing.assert_close(resumed.weights("latest"), unbroken.weights("latest"), rtol=0, atol=0)
    resumed.export(tmp_path / "out.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), unbroken.weights("latest"), rtol=0, atol=0)


def test_resume_refuses_another_dir(tmp_path):
    project = fragile(tmp_path)
    project.train("epochs=1")
    with pytest.raises(distrain.InputError, match="dir: a run goes on in its own folder"):
        distrain.resume(project.dir, ["epochs=2", f"dir={tmp_path / 'new'}"])
    assert project.open().step == 3


def test_a_resumed_run_says_that_it_keeps_its_micro_batch_size(tmp_path, capsys):
    project = fragile(tmp_path)
    project.train("epochs=1")
    assert project.train("epochs=2", "micro_batch_size=auto").config.micro_batch_size == 4
    assert "micro_batch_size stays 4" in capsys.readouterr().out


def test_worker_0_gives_up_on_a_peer_whose_report_never_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_thread, "PEER_SECONDS", 0.05)
    with OwnedRun(load_config(fragile(tmp_path).config), str(tmp_path), print) as run:
        run.meet_data(Extent(36), {})
        hub = Hub(run.attempt(2, 2), print)
        host = hub_thread.HostLink(hub, bool, 2, torch.distributed.HashStore())
        decision = host.ask(Report(0, 0, Totals(), Totals(), valid={}, mark=Mark(hub.position)))
        host.close(crashed=False)
    assert (decision.value, decision.halt, host.halt) == (None, True, True)
    assert "lost contact with worker 1" in hub.failure.message
