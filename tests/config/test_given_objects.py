"""A task, Dataset, collate or callback that is given as an object."""

import copy
import functools
import pickle
import runpy
import threading

import cloudpickle
import forks
import numpy as np
import pytest
import torch
import yaml
from kit import SGD, Project
from torch import nn
from torch.utils.data import TensorDataset

import distrain
from distrain.config.loading import given_objects, load_config
from distrain.config.objects.content import content_digest
from distrain.config.objects.given import GivenObject
from distrain.launch.given_objects import require_picklable
from distrain.sweeps import trials


class Line(distrain.Task):
    def __init__(self, scale=1.0, width=3):
        super().__init__()
        self.net, self.scale = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 1)), scale
        self.apply_net = lambda x: self.net(x)  # a plain deepcopy would go on calling the original
        self.api_key, self.note = "k3yk3yk3y-do-not-store", "a private note"

    def loss(self, batch, ctx):
        x, y = batch
        return (self.apply_net(x).squeeze(1) * self.scale - y).square().mean()


class Shifted:
    def __init__(self, by=0.5):
        self.by, self.calls = by, []

    def __call__(self, rows):
        self.calls.append(len(rows))
        x, y = map(torch.stack, zip(*rows, strict=True))
        return x + self.by, y


class Watching(distrain.Callback):
    def __init__(self, net):
        self.net, self.steps, self.lock = net, 0, threading.Lock()

    def on_step(self, state, loss, applied):
        self.steps += 1
        state.write("watched", repr(self.net[0].weight.tolist()))


def rows(seed=0):
    x = torch.randn(10, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1))


def config(folder, task, collate=None, data=None, **more):
    data = {"train": data or rows(), "valid": rows(1), "shuffle": False, "collate": collate or Shifted()}
    settings = {"task": task, "data": data, "batch_size": 5, "steps": 4, "optimizer": SGD, "dir": folder / "out"}
    return settings | {"cluster": {"workers": 0, "gpus": 0}} | more


def plain_pytorch(weights, steps=4):
    task, (x, y) = Line(), rows().tensors
    task.load_state_dict(weights)
    optimizer = torch.optim.SGD(task.parameters(), lr=SGD["lr"], momentum=SGD["momentum"])
    for start in [0, 5] * (steps // 2):
        optimizer.zero_grad()
        task.loss((x[start : start + 5] + 0.5, y[start : start + 5]), None).backward()
        optimizer.step()
    return task


def test_objects_train_as_in_a_plain_loop_and_stay_as_they_were(tmp_path):
    task, collate = Line().eval(), Shifted()
    watching, before = Watching(task.net), copy.deepcopy(task.state_dict())
    given = config(tmp_path, task, collate, callbacks=[watching])
    assert all(finding.kept for finding in distrain.check(given))
    run = distrain.train(given)
    trained, expected = run.task("latest"), plain_pytorch(before)
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    assert (tmp_path / "out/outputs/watched").read_text() == repr(trained.net[0].weight.tolist())

    x, y = rows(1).tensors
    assert distrain.evaluate(run, which="latest")["loss"] == pytest.approx(expected.loss((x + 0.5, y), None).item())
    longer = distrain.resume(run, {"steps": 6})
    torch.testing.assert_close(longer.weights("latest"), plain_pytorch(before, 6).state_dict())
    assert pickle.loads(pickle.dumps(longer)).step == 6

    torch.testing.assert_close(task.state_dict(), before, rtol=0, atol=0)
    assert not task.training and all(each.grad is None for each in task.parameters())
    assert (collate.calls, watching.steps) == ([], 0)


def test_a_script_that_is_run_again_goes_on_unless_an_object_has_changed(tmp_path):
    first = Line()
    distrain.train(config(tmp_path, first, steps=2))
    thawed = Line()
    thawed.net[0].requires_grad_(False)
    changed = {
        r"task\.<object>\.scale: 1\.0 -> 2\.0": config(tmp_path, Line(scale=2.0)),
        r"task\.<object>\.net": config(tmp_path, Line(width=4)),
        r"task\.<object>\.<weights>": config(tmp_path, thawed),
        r"data\.collate\.<object>\.by: 0\.5 -> 1": config(tmp_path, Line(), Shifted(1)),
        r"data\.train: the data is not what": config(tmp_path, Line(), data=rows(2)),
        r"task\.<object>: ": config(tmp_path, Line),
    }
    for message, given in changed.items():
        with pytest.raises(distrain.InputError, match=message):
            distrain.train(given)
    again = Line()  # with other first weights, and a renewed key
    again.api_key = "an0th3r-k3y-altogether"
    run = distrain.train(config(tmp_path, again))
    torch.testing.assert_close(run.weights("latest"), plain_pytorch(first.state_dict()).state_dict())


def shifted(rows, by):
    return Shifted(by)(rows)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Shifted, f"{__name__}:Shifted"),
        (lambda by: Shifted(by).__call__, f"{__name__}:Shifted.__call__"),
        (lambda by: functools.partial(shifted, by=by), "functools:partial"),
    ],
)
def test_a_run_whose_collate_the_first_release_only_named_goes_on_and_is_then_compared(tmp_path, make, name):
    task, file = Line(), tmp_path / "out/config.yaml"
    distrain.train(config(tmp_path, task, make(0.5), steps=2))
    stored = yaml.safe_load(file.read_text())
    stored["data"]["collate"] = {"use": name}
    file.write_text(yaml.safe_dump(stored, sort_keys=False))
    run = distrain.train(config(tmp_path, task, make(0.5)))
    torch.testing.assert_close(run.weights("latest"), plain_pytorch(task.state_dict()).state_dict())
    with pytest.raises(distrain.InputError, match=r"data\.collate\.<object>\.by: 0\.5 -> 1"):
        distrain.train(config(tmp_path, task, make(1), steps=6))


def test_a_layer_may_be_called_predict(tmp_path):
    class Regressor(distrain.Task):
        def __init__(self):
            super().__init__()
            self.predict = nn.Linear(2, 1)

        def loss(self, batch, ctx):
            return (self.predict(batch[0]).squeeze(1) - batch[1]).square().mean()

    run = distrain.train(config(tmp_path, Regressor()))
    assert run.updates == 4 and torch.equal(run.task().predict.weight, run.weights()["predict.weight"])
    with pytest.raises(distrain.InputError, match="Regressor has no predict method"):
        distrain.predict(run, data=rows(), out=tmp_path / "p.parquet")


def test_the_folder_holds_only_a_description_and_says_when_that_is_not_enough(tmp_path):
    task = Line()
    trained = distrain.train(config(tmp_path, task, steps=2))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert task.api_key.encode() not in stored and task.note.encode() not in stored
    run = distrain.open(trained.dir)
    for needs_it in (
        run.task,
        functools.partial(distrain.resume, run.dir),
        functools.partial(distrain.evaluate, run.dir),
    ):
        with pytest.raises(distrain.InputError, match="task: this was a Line object in Python"):
            needs_it()
    with pytest.raises(distrain.InputError, match=r"data\.valid: this was a TensorDataset object"):
        distrain.evaluate(run.dir, {"task": task})
    assert run.status == "finished" and run.export(tmp_path / "weights.safetensors").step == 2
    for use in (task, Line):
        torch.testing.assert_close(run.task(use=use).state_dict(), trained.weights())
    assert distrain.evaluate(run.dir, {"task": Line, "data.collate": Shifted()}, data=rows(1))["loss"] == run.best.value


def hooked():
    task = Line()
    task.net[0].weight.register_hook(torch.zeros_like)
    return task


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"task": nn.Linear(1, 1)}, r"task: this is a Linear; it must be a distrain\.Task"),
        ({"task": distrain.Task()}, "has no loss method"),
        ({"task.scale": 2}, r"task\.scale: the Line object is built already"),
        ({"task": hooked()}, r"net\.0\.weight has a gradient hook"),
        ({"callbacks": [object()]}, r"callbacks\.0: this is a object; it must be a distrain\.Callback"),
        ({"data.train": torch.utils.data.DataLoader(rows())}, "DataLoader"),
        ({"data.train": ["a.parquet", "b.parquet"]}, "expected a path or a URL, not a list"),
    ],
)
def test_what_cannot_work_as_an_object_is_refused_by_name(tmp_path, override, message):
    with pytest.raises(distrain.InputError, match=message):
        distrain.train(config(tmp_path, Line()), override)


def test_a_map_of_a_dataset_is_made_again_when_a_late_row_changes(tmp_path):
    class Level(distrain.Task):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(()))

        def loss(self, batch, ctx):
            return (self.w - batch["v"]).square().mean()

    def given(last):
        data = {"train": [{"v": 1.0}] * 99 + [{"v": last}], "map": functools.partial(dict)}
        return config(tmp_path, Level()) | {"data": data}

    distrain.train(given(1.0), {"steps": 1})
    with pytest.raises(distrain.InputError, match="the data is not what"):
        distrain.train(given(2.0))
    assert distrain.train(given(1.0)).step == 4


def test_a_copy_shares_a_datasets_bulk_but_nothing_that_an_epoch_or_a_step_changes():
    class Reordered:
        def __init__(self):
            self.images, self.order = np.zeros((5000, 1000), np.float32), list(range(5000))

        def set_epoch(self, epoch):
            self.order.reverse()

    original = Reordered()
    twin = GivenObject(original, "rows")()
    twin.set_epoch(1)
    assert twin.images is original.images and original.order[0] == 0

    task = Line()
    task.net[0].weight.no_decay, task.last_output = True, task.net(torch.ones(2))
    task.traced = torch.jit.trace(nn.Linear(1, 1), torch.ones(1))
    twin = GivenObject(task, "task")()
    assert all(each.is_leaf and each.requires_grad for each in twin.parameters())
    twin.apply_net(torch.ones(2)).backward()
    assert twin.net[0].weight.no_decay and twin.net[0].weight.grad is not None and task.net[0].weight.grad is None
    assert content_digest(rows()) == content_digest(rows()) != content_digest(rows(1))


SCRIPT = """
import os, torch, distrain
from torch.utils.data import TensorDataset

class Line(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net, self.mixing = torch.nn.Linear(2, 1), torch.randn(2, 2)
        self.features = lambda x: x @ self.mixing
    def loss(self, batch, ctx):
        return (self.net(self.features(batch[0])).squeeze(1) - batch[1]).square().mean()

class Saving(distrain.Callback):
    def __init__(self, net):
        self.net = net
    def on_end(self, state):
        torch.save(self.net.weight.detach(), f"{state.dir}-{state.rank}.pt")

os.chdir(os.path.dirname(__file__))
torch.manual_seed(int(os.environ["RANK"]))  # as if unseeded: each process draws other weights and rows
task, x = Line(), torch.randn(8, 2)
rows, first = TensorDataset(x, x.sum(1)), task.net.weight.detach().clone()
config = dict(task=task, data={"train": rows, "valid": rows}, callbacks=[Saving(task.net)], batch_size=8, steps=3,
              optimizer={"use": torch.optim.SGD, "lr": 0.05}, dir="out", cluster={"gpus": 0})
run = distrain.train(config)
trained, score = run.task("latest"), distrain.evaluate(run, which="latest")["loss"]
assert torch.equal(task.net.weight, first)
if os.environ["RANK"] == "0":
    optimizer = torch.optim.SGD(task.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        task.loss(rows.tensors, None).backward()
        optimizer.step()
    torch.testing.assert_close(trained.state_dict(), task.state_dict())
    torch.testing.assert_close(torch.load("out-1.pt"), task.net.weight)
    torch.testing.assert_close(score, task.loss(rows.tensors, None).item(), rtol=1e-5, atol=0)
    print("as in a plain loop", flush=True)
"""


@pytest.mark.processes
def test_under_torchrun_all_workers_have_the_first_ones_objects(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = functools.partial(runpy.run_path, str(tmp_path / "script.py"), run_name="__main__")
    started = forks.launch(Project(tmp_path), ranks=2, before=script, words=["--help"])
    assert started.wait() == [0, 0] and "as in a plain loop" in started.output, started.output


def test_a_sweeps_trials_each_get_a_copy_and_an_object_that_cannot_be_sent_is_named(tmp_path):
    task, space = Line(), {"data.train": {"grid": [rows(3)]}, "optimizer.lr": {"grid": [0.1]}}
    given = config(tmp_path, task, callbacks=[Watching(task.net)], tune={"space": space}, cluster={"workers": 1})
    trial = trials.check(load_config(given), str(tmp_path))
    assert trial.task.load() is task and trial.task.build() is not task
    assert torch.equal(trial.data.train.build().tensors[0], rows(3).tensors[0])
    with pytest.raises(distrain.InputError, match=r"callbacks\.0: the Watching object cannot be sent .*lock"):
        require_picklable(given_objects(trial), cloudpickle.dumps)
