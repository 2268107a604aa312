"""Metrics that are not means, and evaluating a checkpoint."""

import json
import math

import numpy as np
import pytest
import torch
from forks import finish, launch
from kit import Project, series

import distrain
from distrain.config.formulas import Formula, with_derived
from distrain.config.schema import Place

RANKER = """
import torch, distrain
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall
class Ranker(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w, self.area = torch.nn.Parameter(torch.zeros(())), BinaryAUROC()
        self.at_half = MetricCollection({"precision": BinaryPrecision(), "recall": BinaryRecall()})
    def loss(self, batch, ctx):
        here = self.area(batch["p"], batch["y"])
        self.at_half.update(batch["p"], batch["y"])
        loss = (batch["p"] - self.w).square().mean()
        return {"loss": loss, "auroc": self.area, "area": here, "seen": ctx.params["step"]}
"""


def ranker(folder):
    generator = np.random.default_rng(0)
    p = generator.random(23).astype("float32")
    y = (generator.random(23) < p).astype(int)
    derived = {"f1": "2 / (1 / 'at_half/precision' + 1 / 'at_half/recall')", "rmse": "sqrt(loss)"}
    settings = {"task": "ranker.py:Ranker", "epochs": 2, "batch_size": 12, "derived": derived}
    settings |= {"params": {"step": {"linear": [1, 4]}}, "validate": {"metric": "auroc", "mode": "max"}}
    project = Project(folder, data={"train": "t.parquet", "valid": "t.parquet"}, **settings)
    (folder / "ranker.py").write_text(RANKER)
    return project.table(p=p, y=y), p, y


def by_hand(p, y):
    hits = np.sum((p > 0.5) & (y == 1))
    auroc = np.mean([a > b for a in p[y == 1] for b in p[y == 0]])
    return {"auroc": auroc, "at_half/recall": hits / y.sum(), "f1": 2 * hits / (y.sum() + np.sum(p > 0.5))}


@pytest.mark.parametrize("ranks", [0, 3])
@pytest.mark.processes
def test_torchmetrics_and_derived_metrics_are_exact_even_with_an_idle_worker(tmp_path, ranks):
    project, p, y = ranker(tmp_path)
    run = finish(project, "micro_batch_size=12", ranks=ranks)
    for name, expected in by_hand(p, y).items():
        assert series(run, name, "valid") == [(2, pytest.approx(expected)), (4, pytest.approx(expected))]
    assert run.best.value == pytest.approx(by_hand(p, y)["auroc"]) and "area" not in run.records[-1]["metrics"]
    assert [value for _, value in series(run, "rmse")] == [math.sqrt(loss) for _, loss in series(run)]


def test_a_formula_that_hides_a_torchmetrics_value_is_warned_of(tmp_path, capsys):
    ranker(tmp_path)[0].train("derived.at_half/recall=1 - loss", "derived.f1=loss")
    assert "".join(capsys.readouterr()).count("derived.at_half/recall hides the task's own metric") == 1


@pytest.mark.processes
def test_eval_repeats_a_validation_and_takes_other_data_on_other_workers(tmp_path):
    project, p, y = ranker(tmp_path)
    run, files = project.train(), sorted(project.dir.rglob("*"))
    validations = [line["metrics"] for line in run.records if line["phase"] == "valid"]
    assert [distrain.evaluate(project.dir, which=which) for which in ("best", "latest")] == validations
    project.table("other.parquet", p=p[:9], y=y[:9])
    (tmp_path / "t.parquet").unlink()
    words = ["eval", str(project.dir), "--data", f"{tmp_path}/other.parquet", "--json", "micro_batch_size=2"]
    started = launch(project, ranks=3, words=words)
    assert started.wait() == [0, 0, 0], started.output
    found = json.loads(started.output[started.output.index("{") : started.output.rindex("}") + 1])
    loss = (torch.tensor(p[:9]) - run.weights()["w"]).square().mean().item()
    assert {name: found[name] for name in ("loss", *by_hand(p, y))} == pytest.approx(
        {"loss": loss} | by_hand(p[:9], y[:9])
    )
    assert sorted(project.dir.rglob("*")) == files


@pytest.mark.parametrize("text", ["__import__('os').getpid()", "loss.real", "exp(1, 2)", "loss +", "[loss]", "9" * 201])
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(distrain.InputError, match=r"^derived\.x: "):
        Formula.read(text, Place("derived.x"))


def test_a_formula_with_no_value_gives_nan_and_one_with_no_ingredient_nothing():
    texts = {"big": "exp(loss) ** 9 ** 9", "ratio": "1 / (loss - 2)", "absent": "wer", "twice": "-2 * max(loss, 1)"}
    found = with_derived({"loss": 2}, {name: Formula.read(text, Place()) for name, text in texts.items()})
    assert found == pytest.approx({"loss": 2, "big": math.nan, "ratio": math.nan, "twice": -4}, nan_ok=True)


def test_eval_refuses_a_held_out_fraction_of_data_that_has_changed(tmp_path):
    data = {"train": "t.parquet", "valid": 0.25}
    project = Project(tmp_path, task="samples.py:Level", data=data, batch_size=4, epochs=1).table(v=range(8))
    best = project.train().best
    moved = (tmp_path / "t.parquet").rename(tmp_path / "moved.parquet")
    assert distrain.evaluate(project.dir, {"data.train": moved}) == {"loss": best.value}
    project.table(v=range(13))
    with pytest.raises(distrain.InputError, match=r"data\.valid: these are not the rows that the run held out"):
        distrain.evaluate(project.dir)
    assert distrain.evaluate(project.dir, data=tmp_path / "t.parquet") == {"loss": pytest.approx(6)}
