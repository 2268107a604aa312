"""What a user writes, reads back, and is told."""

import gc
import json
import math
import os
import pty
import subprocess
import sys

import pytest
import torch
from forks import launch
from kit import Project, cli, output, series
from safetensors.torch import load_file
from torch import nn

import distrain
from distrain.checkpoint.staging import StagingBuffers

DATA = {"train": "t.parquet", "valid": "t.parquet", "shuffle": False}
COUNTING = {"use": "torch.optim:SGD", "lr": 1.0}


def marks(folder, values, **config):
    settings = {"task": {"use": "samples.py:Marks", "marks": values}, "data": DATA, "optimizer": COUNTING}
    return Project(folder, **settings | {"batch_size": 1, "epochs": len(values)} | config).table(v=[1])


def test_patience_runs_out_and_the_best_weights_are_kept(tmp_path):
    project = marks(tmp_path, [math.nan, 5, 3, 3, 4, 9, 1, 1], validate={"patience": 2}, checkpoint={"keep": 1})
    run = project.train()
    assert (run.status, run.step, run.best.step, run.best.value) == ("stopped_early", 6, 3, 3)
    assert [each.step for each in run.checkpoints] == [3, 6]
    assert (run.weights()["w"].item(), run.task("latest").w.item()) == (-3, -6)
    assert [score["step"] for score in run.ranking()] == [3, 4, 5, 2, 6, 1]
    assert project.train("epochs=9").step == 6
    assert project.train("validate.patience=3").best.step == 7


def test_a_longer_run_whose_patience_ran_out_at_its_end_says_so(tmp_path, capsys):
    project = marks(tmp_path, [1, 2, 3], epochs=2, validate={"patience": 0})
    assert project.train().status == "finished"
    run = project.train("epochs=3")
    assert (run.status, run.reason, run.step) == ("stopped_early", "out of patience", 2)
    assert "to go on, raise validate.patience" in "".join(capsys.readouterr())
    assert project.train("epochs=3", "validate.patience=1").step == 3


def test_retention_spares_the_best_when_saving_and_validating_are_out_of_step(tmp_path):
    values = [0, 5, 0, 1, 0, 2, 0, 3, 0, 4, 0, 5]
    project = marks(tmp_path, values, epochs=1, validate={"every": 2}, checkpoint={"every": 3, "keep": 1})
    run = project.table(v=[1] * 12).train()
    assert (run.weights("best")["w"].item(), run.latest.step) == (-4, 12)
    assert sorted(os.listdir(project.dir / "checkpoints")) == ["step-12", "step-4"]


def test_windows_and_epoch_summaries_are_weighted_means(tmp_path):
    project = Project(tmp_path, task="samples.py:Level", data=DATA, batch_size=2, epochs=2, log={"every": 2})
    run = project.table(v=[1, 1, 2, 2, 8]).train()
    assert series(run) == [(2, 1.5), (4, 10 / 3), (6, 4)]
    summaries = [line for line in run.records if line.get("summary")]
    assert [(line["step"], line["epoch"], line["metrics"]["loss"]) for line in summaries] == [(3, 0, 2.8), (6, 1, 2.8)]
    assert all(line["time"]["compute_seconds"] > 0 and line["time"]["data_seconds"] > 0 for line in summaries)
    assert run.history.column("loss").to_pylist() == [line["metrics"]["loss"] for line in run.records]


def test_a_time_limit_ends_a_run_and_holds_over_restarts(tmp_path):
    project = marks(tmp_path, [3, 2, 1], time_limit="0.001ms")
    assert [(run.status, run.step, run.best.step) for run in (project.train(), project.train())] == [
        ("finished", 1, 1)
    ] * 2
    assert project.train("time_limit=1h").step == 3


def test_callbacks_are_called_in_order(tmp_path):
    calls = []

    class Notes(distrain.Callback):
        pass

    for hook in ("on_start", "on_epoch_start", "on_step", "on_validation", "on_epoch_end", "on_end"):
        setattr(Notes, hook, lambda self, state, *rest, hook=hook: calls.append((hook, state.step, state.epoch, *rest)))
    distrain.train(marks(tmp_path, [7, 8]).config, {"callbacks": [Notes]})
    epoch = [[("on_epoch_start", n, n), ("on_step", n + 1, n, 1, True)] for n in (0, 1)]
    end = [[("on_validation", n + 1, n, {"loss": 7 + n}), ("on_epoch_end", n + 1, n)] for n in (0, 1)]
    assert calls == [("on_start", 0, 0), *epoch[0], *end[0], *epoch[1], *end[1], ("on_end", 2, 1)]


def test_a_class_from_a_notebook_trains_and_reopens_with_tied_and_compiled_parts(tmp_path):
    class Tied(distrain.Task):
        def __init__(self, compiled: bool = False):
            super().__init__()
            self.first, self.second = nn.Linear(1, 1), nn.Linear(1, 1)
            self.second.weight = self.first.weight
            self.first = torch.compile(self.first, backend="eager") if compiled else self.first

        def loss(self, batch, ctx):
            return self.second(self.first(batch["v"].float()[:, None])).square().mean()

    project = marks(tmp_path, [0, 0])
    distrain.train(project.config, {"task": {"use": Tied, "compiled": True}, "epochs": 1})
    run = distrain.train(project.config, {"task": {"use": Tied, "compiled": True}})
    with pytest.raises(distrain.InputError, match="pass it again"):
        project.open().task()
    run.export(tmp_path / "tied.safetensors")
    plain = Tied()
    plain.load_state_dict(load_file(tmp_path / "tied.safetensors"), strict=True)
    assert run.step == 2 and torch.equal(plain.second.weight, run.task(use=Tied).second.weight)


WRONG = """
import torch, distrain
class Wrong(distrain.Task):
    def __init__(self, gives: str = "w", width: int = 1):
        super().__init__()
        self.w, self.norm, self.gives = torch.nn.Parameter(torch.ones(())), torch.nn.BatchNorm1d(1), gives
    def loss(self, batch, ctx):
        return eval(self.gives, {"w": self.w, "v": batch["v"], "self": self})
class Lossless(distrain.Task):
    pass
class Plain(torch.nn.Module):
    pass
class Hoarder(distrain.Callback):
    def state_dict(self):
        return {"lock": object()}
class Thaw(distrain.Callback):
    def on_epoch_start(self, state):
        state.task.requires_grad_(True)
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.widht=3", "task.widht: Wrong takes no argument called widht; did you mean width?"),
        ("task.width=wide", "task.width: expected a whole number"),
        ("task.use=wrong.py:Wrung", "has nothing called Wrung; did you mean Wrong?"),
        ("task.use=gone.py:Wrong", "there is no file"),
        ("task.use=broken.py:Wrong", "No module named 'walrus' ("),
        ("task.use=wrong.py:Plain", "must be a subclass of distrain.Task"),
        ("task.use=wrong.py:Lossless", "has no loss method"),
        ("task.gives=w * v", "a tensor of shape [2] for 'loss', which must be a scalar"),
        ("task.gives=w.item()", "a loss with no gradient"),
        ("task.gives=dict(cost=w)", 'returned only cost; return a scalar, or a mapping that has "loss"'),
        ("task.gives=dict(loss=w, lr=w)", "a metric called 'lr'"),
        ("task.gives=dict(loss=w, sizes=[1, 2])", "a list for 'sizes'"),
        ("task.gives=self.norm(v[:1, None].float()).sum() + w|micro_batch_size=1", "data.drop_last"),
        ("optimizer.lr=-1", "SGD refuses its arguments"),
        ("optimizer.momentun=1", "did you mean momentum?"),
        ("optimizer.groups=[{match: w, lr: -1}]", "optimizer.groups.0: SGD refuses its arguments"),
        ("optimizer.groups=[{match: norm}, {match: '*.bias'}]", "put the narrower group first"),
        ("optimizer=torch.optim:LBFGS", "LBFGS computes the loss again"),
        ("derived={a: b, b: loss}", "it uses b, which must be defined before it"),
        ("freeze=[nrom]", "freeze: nrom matches no parameter"),
        ("callbacks=[wrong.py:Hoarder]", "Hoarder.state_dict()['lock'] is a object"),
        ("callbacks=[wrong.py:Thaw]|freeze=[norm]", "on_epoch_start unfroze norm.weight"),
        ("data.train=empty.parquet", "empty.parquet"),
        ("data.train=gone.parquet", "gone.parquet"),
        ("init_from=wrong.py", "not a safetensors file"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrong.py").write_text(WRONG)
    (tmp_path / "broken.py").write_text("import walrus")
    project = Project(tmp_path, task="wrong.py:Wrong", data=DATA, epochs=1, batch_size=2).table(v=[1, 2])
    with pytest.raises(distrain.InputError) as caught:
        project.table("empty.parquet", v=[]).train(*override.split("|"))
    assert message in str(caught.value) and not project.dir.exists()


def test_a_mistyped_metric_loses_no_training(tmp_path):
    project = marks(tmp_path, [2, 1])
    with pytest.raises(distrain.InputError, match=r"reports no lss in validation; did you mean loss\?"):
        project.train("validate.metric=lss", "validate.mode=min")
    assert project.open().latest.step == 1
    assert series(project.train(), phase="valid") == [(1, 2), (2, 1)]


def test_a_folder_of_the_users_is_not_overwritten(tmp_path):
    project = marks(tmp_path, [1], dir=".")
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(distrain.InputError, match="would be overwritten"):
        project.train()
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    marks(tmp_path / "home", [1])
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert all(finding.kept for finding in distrain.check("~/run.yaml", {"task": "~/samples.py:Level"}))
    distrain.train("~/run.yaml")
    distrain.resume("~/out").export("~/w.safetensors")
    assert distrain.evaluate("~/out", data="~/t.parquet") == {"loss": 1}
    assert (tmp_path / "home/w.safetensors").exists() and os.listdir() == ["home"]
    assert json.loads((tmp_path / "home/out/run.json").read_text())["base"] == str(tmp_path / "home")


@pytest.mark.processes
def test_the_types_of_results_are_exported_and_those_of_a_folder_need_no_torch():
    code = "import sys, distrain; distrain.Trial, distrain.Checkpoint; assert not {'torch', 'ray'} & set(sys.modules)\n"
    code += "from distrain import *; assert Finding('Split', True, '').tried and 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.processes
def test_the_commands_and_their_exit_statuses(tmp_path):
    project = marks(tmp_path, [2, 1, 3])
    mistaken = launch(project, "batch_sise=1")
    assert mistaken.wait() == [2] and mistaken.output.count("\n") == 1 and "batch_size" in mistaken.output
    started = launch(project)
    assert started.wait() == [0] and "\x1b" not in started.output
    assert "checkpoints/step-2  (loss 1 at step 2)" in started.output
    shown = json.loads(cli("show", project.dir, "--json").stdout)
    assert (shown["status"], shown["step"], shown["updates"]) == ("finished", 3, 3)
    assert shown["best"] == {"step": 2, "value": 1, "path": "checkpoints/step-2"}
    assert launch(project, words=["export", str(project.dir), str(tmp_path / "w"), "--which", "latest"]).wait() == [0]
    assert load_file(tmp_path / "w")["w"].item() == -3
    missing = cli("show", tmp_path / "nowhere")
    assert missing.returncode == 2 and "is not a run" in output(missing)


@pytest.mark.processes
def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(tmp_path):
    project = Project(tmp_path, task="samples.py:Level", data={"train": "t.parquet"}, batch_size=1, epochs=10_000)
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(
        project.table(v=[1] * 9999).command(), stdout=theirs, env=os.environ | environment
    ) as process:
        os.close(theirs)
        screen = b""
        try:
            while b" left" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.kill()
    assert b"loss 1" in screen and b"rows/s" in screen and "━".encode() in screen


def test_a_profile_traces_just_the_chosen_steps(tmp_path):
    project = marks(tmp_path, [1] * 5, profile=[2, 3], micro_batch_size="auto")
    project.train()
    events = json.loads((project.dir / "profiles/steps-2-3.worker-0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#SGD.step" for event in events) == 2


def test_each_optimizers_turn_gets_the_batch_as_it_was_loaded(tmp_path):
    class Halving(distrain.Task):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

        def loss(self, batch, ctx):
            batch["v"] /= 2
            return {"loss": getattr(self, ctx.optimizer).bias.sum(), "seen": batch["v"].mean()}

    turns = {name: {"use": "torch.optim:SGD", "module": name} for name in "ab"}
    project = Project(tmp_path, data={"train": "t.parquet"}, epochs=1, batch_size=2, optimizer=None, optimizers=turns)
    metrics = distrain.train(project.table(v=[16.0, 16.0]).config, {"task": {"use": Halving}}).records[0]["metrics"]
    assert (metrics["a/seen"], metrics["b/seen"]) == (8, 8)


def test_a_run_that_has_ended_holds_no_copy_of_its_state(tmp_path):
    def copies():
        return sum(type(each) is StagingBuffers for each in gc.get_objects())

    project = Project(tmp_path, task="samples.py:Level", data={"train": "t.parquet"}, epochs=1, batch_size=1)
    project.table(v=[1.0] * 40).train("dir=" + str(tmp_path / "first"))  # torch's lazy imports keep frames alive
    gc.collect()
    gc.disable()
    try:
        before = copies()
        project.train()
        assert copies() == before
    finally:
        gc.enable()
