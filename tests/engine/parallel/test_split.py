"""Any workers and micro-batches give the update of one whole batch."""

import functools
import math
import shutil

import pytest
import torch
from forks import finish, launch
from kit import Project, series, succeeded
from splitkit import IN_ORDER, plain_pytorch, ragged

import distrain

PLAIN_SGD = {"use": "torch.optim:SGD", "lr": 0.1}


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [(0, []), (0, ["micro_batch_size=3"]), (2, []), (3, ["micro_batch_size=1"]), (3, ["find_unused_parameters=true"])],
)
@pytest.mark.processes
def test_any_split_equals_plain_pytorch_with_clipping_and_unequal_counts(tmp_path, ranks, overrides):
    project, net, loss = ragged(tmp_path, clip=0.9, log={"every": 1})
    run = finish(project, *overrides, ranks=ranks)
    weights, norms = plain_pytorch(net, loss, clip=0.9)
    assert min(norms) < 0.9 < max(norms)
    torch.testing.assert_close(run.weights("latest"), weights, rtol=0, atol=1e-5)
    assert [norm for _, norm in series(run, "grad_norm")] == pytest.approx(norms, rel=1e-4)
    assert series(run, phase="valid")[-1] == (8 + 3 + 4, pytest.approx(loss(range(29)).item(), rel=1e-5))


@pytest.mark.processes
def test_torchrun_itself_gives_the_same_and_speaks_once(tmp_path):
    project, net, loss = ragged(tmp_path)
    done = succeeded(project.run(ranks=2))
    torch.testing.assert_close(project.open().weights("latest"), plain_pytorch(net, loss)[0], rtol=0, atol=1e-5)
    assert done.stdout.count("finished at step 15") == 1
    refused = project.run("cluster.workers=2", ranks=2)
    assert refused.returncode and refused.stderr.count("torchrun has started the workers already") == 1


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.005)])
@pytest.mark.processes
def test_lower_precision_follows_fp32_roughly(tmp_path, precision, tolerance):
    project, net, loss = ragged(tmp_path, precision=precision, epochs=60, accumulate=1, batch_size=29)
    run = finish(project, ranks=2)
    weights, _ = plain_pytorch(net, loss, sizes=[29] * run.updates)
    torch.testing.assert_close(run.weights("latest"), weights, rtol=0, atol=tolerance)
    assert not torch.allclose(run.weights("latest")["net.weight"], weights["net.weight"], rtol=0, atol=1e-6)
    assert run.updates > 55 and not run.events


def level(folder, **config):
    return Project(
        folder, **{"task": "samples.py:Level", "data": IN_ORDER, "optimizer": PLAIN_SGD, "epochs": 1} | config
    )


def test_a_short_last_step_is_divided_by_its_own_length(tmp_path):
    run = level(tmp_path, batch_size=1, accumulate=4).table(v=[1] * 5).train()
    assert (run.updates, run.weights()["w"].item()) == (2, pytest.approx(-0.2))


@pytest.mark.parametrize("ranks", [0, 2, 3])
@pytest.mark.processes
def test_each_validation_row_counts_once_in_every_set(tmp_path, ranks):
    project = level(tmp_path, batch_size=4, data=IN_ORDER | {"valid": {"five": "v.parquet", "one": "o.parquet"}})
    project.table(v=range(9)).table("v.parquet", v=[1, 2, 3, 4, 5]).table("o.parquet", v=[0.5])
    run = finish(project, ranks=ranks)
    found = [(line.get("set"), line["metrics"]["loss"], line["counts"]["loss"]) for line in run.records[1:]]
    assert found == [(None, pytest.approx(4), 9), ("five", pytest.approx(3), 5), ("one", 0.5, 1)]
    assert (run.step, run.best.value) == (3, pytest.approx(3))


BRANCHES = """
import torch, distrain
class Branches(distrain.Task):
    def __init__(self):
        super().__init__()
        self.low, self.high, self.never = (torch.nn.Parameter(torch.ones(())) for _ in range(3))
    def loss(self, batch, ctx):
        v = batch["v"].float().mean()
        if v == 0:
            return distrain.Mean(0, 0)
        return {"loss": v * self.high, "high": v} if v > 4 else {"loss": v * self.low, "low": v}
"""


def branches(folder):
    optimizer = PLAIN_SGD | {"weight_decay": 0.1}
    project = level(folder, task="branches.py:Branches", batch_size=2, micro_batch_size=1, optimizer=optimizer)
    (folder / "branches.py").write_text(BRANCHES)
    return project.table(v=[1, 5, 0, 0, 2, 0, 7])


@pytest.mark.processes
def test_unused_parameters_empty_steps_and_missing_keys_are_the_same_on_two_workers(tmp_path):
    alone, pair = (
        branches(tmp_path / "a").train(),
        finish(branches(tmp_path / "b"), "find_unused_parameters=true", ranks=2),
    )
    expected = {"low": (1 - 0.1 * (0.5 + 0.1)) * 0.99 - 0.2, "high": (1 - 0.1 * (2.5 + 0.1)) * 0.99 - 0.7, "never": 1}
    for run in (alone, pair):
        assert {name: value.item() for name, value in run.weights().items()} == pytest.approx(expected, abs=1e-6)
        assert (series(run, "low"), series(run, "high")) == ([(4, 1.5)], [(4, 6)])
        events = [(event["kind"], event["step"]) for event in run.events]
        assert (run.updates, events) == (3, [("split", 0), ("empty", 2)])


@pytest.mark.processes
def test_unused_parameters_that_were_not_announced_are_named(tmp_path):
    started = launch(branches(tmp_path), ranks=2)
    assert set(started.wait()) == {2}
    assert "never; set find_unused_parameters: true" in started.output


class Compiled(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 4)

    def loss(self, batch, ctx):
        errors = self.net(batch["x"]).square() * ctx.params["gain"]
        graphs = 0 if torch.compiler.is_compiling() else math.nan
        return {"loss": errors.mean(), "eager": graphs}


def at_most_four_graphs():
    torch._dynamo.config.recompile_limit, torch._dynamo.config.fail_on_recompile_limit_hit = 4, True
    torch.compile = functools.partial(torch.compile, backend="inductor" if torch.cuda.is_available() else "aot_eager")


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), pytest.param(1, 1, marks=pytest.mark.cuda)])
@pytest.mark.processes
def test_a_compiled_task_accumulates_resumes_and_stops_recompiling(tmp_path, gpus, ranks):
    settings = {"task": "test_split:Compiled", "data": IN_ORDER, "params": {"gain": {"linear": [1, 0.5]}}}
    project, _, _ = ragged(tmp_path, rows=31, **settings, cluster={"gpus": gpus, "workers": 0})
    expected = finish(project, ranks=ranks).weights()
    shutil.rmtree(project.dir)
    for limit in ("0.001ms", "null"):
        run = finish(project, "compile=true", f"time_limit={limit}", ranks=ranks, before=at_most_four_graphs)
    torch.testing.assert_close(run.weights(), expected, rtol=0, atol=1e-5)
    assert [value for _, value in series(run, "eager")] == [0, 0]


def test_the_norm_spans_parameters_of_narrow_and_wide_types(tmp_path):
    class Mixed(distrain.Task):
        def __init__(self):
            super().__init__()
            self.each = torch.nn.ParameterList(torch.zeros((), dtype=kind) for kind in (torch.bfloat16, torch.float64))

        def loss(self, batch, ctx):
            return 3 * self.each[0] + 4 * self.each[1]

    project = Project(tmp_path, data={"train": "t.parquet"}, batch_size=1, epochs=1).table(v=[1])
    assert series(distrain.train(project.config, {"task": {"use": Mixed}}), "grad_norm") == [(1, 5)]
