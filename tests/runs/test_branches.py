"""`branch_from`, beside the unbroken trunk and plain PyTorch."""

import json
import shutil
import signal

import pytest
import torch
from forks import launch
from habitkit import Base, assert_weights, plain_loop, project
from kit import SGD, TESTS, Project, assert_same_run, fragile, series
from spikekit import alarms, gauge, rollbacks
from torch.optim.lr_scheduler import CosineAnnealingLR

import distrain

EVERY_STEP = {"checkpoint": {"every": 1, "keep": 99}, "log": {"every": 1}}
COSINE = {"use": "torch.optim.lr_scheduler:CosineAnnealingLR", "T_max": 6}


def fork(made, step, name="branch", trunk="out"):
    return [f"dir={made.folder / name}", f"branch_from={made.folder / trunk}/checkpoints/step-{step}"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def after(run, step):
    return [{k: v for k, v in line.items() if k != "time"} for line in run.records if line["step"] > step]


def assert_same_weights(a, b):
    torch.testing.assert_close(a.weights("latest"), b.weights("latest"), rtol=0, atol=0)


def assert_same_run_from(branch, trunk, step):
    assert_same_weights(branch, trunk)
    assert after(branch, 0) == after(trunk, step)


def test_with_the_same_config_it_ends_as_the_trunk_did_and_neither_touches_nor_needs_it(tmp_path):
    made = fragile(tmp_path, ema=0.9, checkpoint={"every": 1, "keep": 99})
    trunk, before = made.train(), contents(made.dir)
    branch = made.train(*fork(made, 5))
    assert_same_run_from(branch, trunk, 5)
    assert contents(made.dir) == before
    assert all(line["time"]["seconds"] > 0 for line in branch.records if line["phase"] == "train")

    longer = made.train("epochs=5").weights("latest")
    shutil.rmtree(made.dir)
    torch.testing.assert_close(made.train(*fork(made, 5), "epochs=5").weights("latest"), longer, rtol=0, atol=0)
    assert (
        distrain.evaluate(branch.dir, which="latest")["loss"] == series(distrain.open(branch.dir), phase="valid")[-1][1]
    )


def test_a_cooldown_from_a_trunk_equals_a_run_that_had_it_all_along(tmp_path):
    made = project(tmp_path, Base, optimizer=SGD | {"lr": {"constant": 0.05, "warmup": 2}}, steps=9, **EVERY_STEP)
    made.train()
    cooling = ["optimizer.lr.cooldown=3", "steps=7"]
    branch = made.train(*fork(made, 4), *cooling)
    assert_same_weights(branch, made.train(f"dir={tmp_path / 'whole'}", *cooling))
    assert series(branch, "lr") == [(5, pytest.approx(0.1 / 3)), (6, pytest.approx(0.05 / 3)), (7, 0)]


def cosine(first, length):
    optimizer = torch.optim.SGD([torch.zeros(1)], first)
    scheduler, rates = CosineAnnealingLR(optimizer, length), []
    for _ in range(6):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("settings", "overrides", "rates"),
    [
        ({"optimizer": SGD | {"lr": {"linear": [0.05, 0]}}}, ["optimizer.lr=0.05"], [0.05, 0.04, 0.03] + [0.05] * 3),
        ({"lr_scheduler": COSINE}, ["lr_scheduler=null"], cosine(0.05, 6)[:3] + [0.05] * 3),
        ({"lr_scheduler": COSINE}, ["optimizer.lr=0.1"], cosine(0.05, 6)[:3] + cosine(0.1, 6)[3:]),
        (
            {"lr_scheduler": COSINE},
            ["optimizer.lr=0.1", "lr_scheduler.T_max=12"],
            cosine(0.05, 6)[:3] + cosine(0.1, 12)[3:],
        ),
    ],
)
def test_other_rates_take_effect_and_the_momentum_is_kept(tmp_path, settings, overrides, rates):
    made = project(tmp_path, Base, **settings | EVERY_STEP)
    made.train()
    optimizer = torch.optim.SGD((task := Base()).parameters(), momentum=SGD["momentum"])
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        plain_loop(task, optimizer, [step])
    assert_weights(made.train(*fork(made, 3), *overrides), task)


SEEN = {}


class Notes(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        SEEN[ctx.step] = (ctx.epoch, batch["v"].tolist())
        return self.w


def rows_of(made, *overrides):
    """The epoch of each step that it takes, and all their rows."""
    SEEN.clear()
    made.train(*overrides)
    steps = [SEEN[step] for step in sorted(SEEN)]
    return [epoch for epoch, _ in steps], [row for _, rows in steps for row in rows]


@pytest.mark.parametrize(("step", "epoch"), [(2, 0), (3, 1)], ids=["within an epoch", "at its end"])
def test_other_data_is_read_from_its_beginning_also_across_a_restart_and_a_second_branch(tmp_path, step, epoch):
    data = {"train": "t.parquet", "shuffle": False}
    made = Project(tmp_path, task=f"{__name__}:Notes", data=data, batch_size=4, epochs=2, **EVERY_STEP)
    made.table(v=range(12)).table("u.parquet", v=range(100, 107)).train()
    other = [*fork(made, step), f"data.train={tmp_path / 'u.parquet'}", f"epochs={epoch + 2}"]
    assert rows_of(made, *other, f"steps={step + 1}") == ([epoch], [100, 101, 102, 103])
    rest = ([epoch, epoch + 1, epoch + 1], [104, 105, 106, *range(100, 107)])
    assert rows_of(made, *other) == rest
    assert rows_of(made, *other, *fork(made, step + 1, "twig", trunk="branch")) == rest


@pytest.mark.parametrize("memory", ["2GB", "200kB"], ids=["in memory", "streamed"])
def test_under_other_weights_each_source_goes_on_where_it_was(tmp_path, memory):
    mix = {"a": {"from": "a.parquet", "weight": 3}, "b": {"from": "b.parquet", "weight": 1}}
    data = {"train": {"mix": mix}, "memory": memory}
    made = Project(tmp_path, task=f"{__name__}:Notes", data=data, batch_size=40, steps=9, **EVERY_STEP)
    made.table("a.parquet", v=range(20_000)).table("b.parquet", v=range(-20_000, 0))
    _, rows = rows_of(made)
    _, branch = rows_of(made, *fork(made, 3), "steps=5", "data.train.mix.b.weight=3")
    again = [*fork(made, 5, "twig", trunk="branch"), "steps=6", "data.train.mix.b.weight=1"]
    rows_a, rows_b = ([row for row in rows if (row >= 0) == is_a] for is_a in (True, False))
    assert [row for row in branch if row >= 0] == rows_a[90:130] and [row for row in branch if row < 0] == rows_b[30:70]
    assert sorted(rows_of(made, *again)[1]) == sorted(rows_a[130:160] + rows_b[70:80])
    assert {name: each["drawn"] for name, each in distrain.open(tmp_path / "twig").sources.items()} == {
        "a": 160,
        "b": 80,
    }


def doubled(batch):
    return {"v": [2 * value for value in batch["v"]]}


def test_mapped_data_is_shared_with_the_trunk_and_outlasts_it(tmp_path):
    data = {"train": "t.parquet", "map": f"{__name__}:doubled", "shuffle": False}
    made = Project(tmp_path, task=f"{__name__}:Notes", data=data, batch_size=2, steps=1).table(v=range(6))
    made.train()
    assert rows_of(made, *fork(made, 1), "steps=2")[1] == [4, 6]
    assert {file.stat().st_nlink for file in (tmp_path / "branch/prepared").rglob("*.blocks")} == {2}
    shutil.rmtree(made.dir)
    assert rows_of(made, *fork(made, 1), "steps=3")[1] == [8, 10]


@pytest.mark.parametrize("stages", [{}, {"map": f"{__name__}:doubled", "pack": {"column": "v", "length": 2}}])
def test_a_fraction_never_validates_on_rows_that_the_trunk_may_have_trained_on(tmp_path, stages):
    mix = {"a": {"from": "a.parquet", "weight": 1}, "b": {"from": "b.parquet", "weight": 1}}
    data = {"train": {"mix": mix}, "valid": 0.2, **stages}
    made = Project(tmp_path, task=f"{__name__}:Notes", data=data, batch_size=4, steps=2)
    rows = [[number] for number in range(40)]
    made.table("a.parquet", v=rows[:20]).table("b.parquet", v=rows[20:]).table("shifted.parquet", v=rows[19:39]).train()
    branch, shifted = [*fork(made, 2), "steps=3"], tmp_path / "shifted.parquet"
    for overlapping in (f"data.train.mix.b.from={shifted}", f"data.train={shifted}"):
        with pytest.raises(distrain.InputError, match="holds out other rows than it did in the trunk"):
            made.train(*branch, overlapping)
        assert not (tmp_path / "branch").exists()
    assert made.train(*branch, overlapping, f"data.valid={tmp_path / 'a.parquet'}").step == 3
    reordered = ["data.train.mix.b.weight=3", "data.shuffle=false"]
    assert made.train(*branch, *reordered, f"dir={tmp_path / 'reordered'}").step == 3


def test_harder_data_is_no_spike(tmp_path):
    made = gauge(tmp_path, 40).table("hard.parquet", v=[50.0] * 20, g=[1.0] * 20)
    made.train()
    branch = made.train(*fork(made, 40), f"data.train={tmp_path / 'hard.parquet'}", "epochs=2")
    assert (branch.step, branch.updates, alarms(branch), rollbacks(branch)) == (60, 60, [], [])


def test_what_cannot_differ_is_named_and_leaves_no_folder(tmp_path):
    made = project(tmp_path, Base, ema=0.5, **EVERY_STEP)
    made.train()
    before = contents(made.dir)
    refused = {
        "task.how=other": r"task\.how:  -> other",
        "batch_size=4": "batch_size: 8 -> 4",
        "seed=1": "seed: 0 -> 1",
        "freeze=inner": "freeze: ",
        "ema=null": "ema: 0.5 -> unset",
        "optimizer=torch.optim:Adam": r"optimizer\.use: ",
        "optimizer.nesterov=true": r"optimizer\.nesterov: ",
        "optimizer.groups=[{match: inner, lr: 1}]": r"optimizer\.groups: ",
        f"lr_scheduler={json.dumps(COSINE)}": "lr_scheduler: unset -> ",
        "data.valid=0.5": "rows that the trunk has trained on",
        "steps=3": "steps: nothing is left to do.* give more than 3",
        f"dir={made.dir}": "is its trunk; give it another dir",
        f"branch_from={made.dir}/checkpoints/step-7": "has step-1, step-2, ",
        f"branch_from={tmp_path}/nowhere": "there is no checkpoint at",
    }
    for override, message in refused.items():
        with pytest.raises(distrain.InputError, match=message):
            made.train(*fork(made, 3), override)
        assert not (tmp_path / "branch").exists()
    assert contents(made.dir) == before

    damaged = max((made.dir / "checkpoints/step-3").glob("weights*"), key=lambda file: file.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[::-1])
    with pytest.raises(distrain.InputError, match="step-3 is damaged"):
        made.train(*fork(made, 3))


class Fussy(Base):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) * (1 / ctx.params["scale"])


def test_a_branch_that_failed_before_it_saved_takes_a_mended_config(tmp_path):
    made = project(tmp_path, Fussy, params={"scale": 1}, **EVERY_STEP)
    trunk = made.train()
    with pytest.raises(ZeroDivisionError):
        made.train(*fork(made, 4), "params.scale=0", "optimizer.lr=9")
    assert_same_run_from(made.train(*fork(made, 2)), trunk, 2)
    with pytest.raises(distrain.InputError, match=r"would make into another:\s+optimizer\.lr"):
        made.train(*fork(made, 2), "optimizer.lr=9")


def test_a_run_of_format_1_is_a_trunk(tmp_path):
    shutil.copytree(TESTS / "stored/format-1", tmp_path / "old")
    before, expected = contents(tmp_path / "old/run"), json.loads((tmp_path / "old/expected.json").read_text())
    config = distrain.open(tmp_path / "old/run").config
    branch = distrain.train(config, {"dir": tmp_path / "new", "branch_from": tmp_path / "old/run/checkpoints/step-6"})
    for name, value in branch.weights("latest").items():
        torch.testing.assert_close(value, torch.tensor(expected["weights"][name], dtype=value.dtype))
    assert contents(tmp_path / "old/run") == before


@pytest.mark.processes
def test_killed_before_and_after_its_first_checkpoint_it_ends_as_an_unbroken_branch(tmp_path):
    made = fragile(tmp_path, {"at": [5, 7], "fate": "kill"}, checkpoint={"every": 2, "keep": 9}, steps=4)
    made.train()
    other = ["steps=10", "optimizer.lr.cooldown=3", "data.train.rows=30"]
    assert launch(made, *fork(made, 4), *other, ranks=2).wait().count(-signal.SIGKILL)
    shutil.move(made.dir, tmp_path / "moved")
    assert launch(made, *fork(made, 4), *other, ranks=2).wait().count(-signal.SIGKILL)
    assert launch(made, *fork(made, 4), *other, ranks=2).wait() == [0, 0]
    assert launch(made, *fork(made, 4, "whole", trunk="moved"), *other, ranks=2).wait() == [0, 0]
    assert_same_run(distrain.open(tmp_path / "branch"), distrain.open(tmp_path / "whole"))
