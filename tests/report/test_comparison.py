"""`show` and `report` over several runs."""

import json
import math
import random

import pytest
from kit import TESTS
from outputkit import levels
from test_report_page import SCRIPT, Page, plots  # noqa: F401

import distrain
from distrain.cli.commands import report, show
from distrain.redaction import WITHHELD
from distrain.results.comparison import differing_settings, short_names

KEYS = ["first-9f8e7d6c5b4a", "second-1a2b3c4d5e6f"]
TASK = """
import torch, distrain

class Noted(distrain.Task):
    def __init__(self, scale, api_key, note):
        super().__init__()
        self.scale, self.w = scale, torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        return {"loss": 0 * self.w + self.scale * abs(ctx.step - 1) + self.scale}
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Three steps each. The loss is least at the second, where it is `scale`."""
    folder = tmp_path_factory.mktemp("pair")
    config = {"data": {"train": "t.parquet", "valid": "t.parquet"}, "validate": {"every": 1}}
    project = levels(folder, [1.0] * 3, task={"use": "noted.py:Noted"}, **config)
    notes = [f"{SCRIPT}\n\x1b[2J", f"{KEYS[0]} again"]
    for name, scale, key, note, lr in zip(["a", "<b>"], [3, 2], KEYS, notes, [0.99995, 0.99999], strict=True):
        (folder / "noted.py").write_text(f"{TASK}# {name}")
        changes = {"task.scale": scale, "task.api_key": key, "task.note": note, "optimizer.lr": lr}
        distrain.train(project.config, changes | {"dir": folder / "runs" / name})
    return [str(folder / "runs" / name) for name in ("a", "<b>")]


def test_show_sets_results_and_differing_settings_side_by_side(pair, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    show(pair[0], others=pair[1:])
    text = capsys.readouterr().out
    results, settings = (
        [[cell.strip() for cell in line.split("  ") if cell] for line in part.splitlines() if line]
        for part in text.split("Settings that differ:")
    )
    assert results[:3] == [["a", "<b>"], ["status", "finished", "finished"], ["steps", "3 of 3", "3 of 3"]]
    assert ["best", "loss 3 at step 2", "loss 2 at step 2"] in results and ["last train loss", "6", "4"] in results
    assert sorted(settings) == [
        ["code in noted.py", "version 1", "version 2"],
        ["optimizer.lr", "0.99995", "0.99999"],
        ["task.api_key", "***", "***"],
        ["task.note", rf"{SCRIPT}\n\x1b[2J", "*** again"],
        ["task.scale", "3", "2"],
    ]
    monkeypatch.setenv("COLUMNS", "60")
    show(pair[0], others=pair[1:])
    text = capsys.readouterr().out
    assert text.count("Settings that differ:") == 2 and max(map(len, text.splitlines())) <= 60


def test_json_has_each_runs_summary_and_no_secret(pair, capsys):
    show(pair[0], as_json=True, others=pair[1:])
    found = json.loads(text := capsys.readouterr().out)
    assert not any(key in text for key in KEYS)
    assert found["settings"]["task.scale"] == [3, 2] and list(found["code"]) == ["noted.py"]
    assert [(each["name"], each["valid"]) for each in found["runs"]] == [("a", {"loss": 3}), ("<b>", {"loss": 2})]
    assert found["runs"][1].items() >= distrain.open(pair[1]).summary().items()


def test_the_page_overlays_the_runs_and_replaces_only_its_own_kind(pair, tmp_path, monkeypatch, plots):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comparison.html").write_text("mine")
    with pytest.raises(distrain.InputError, match="was not written by distrain"):
        report(pair[0], pair[1:])
    report(pair[0], pair[1:], out="report.html")
    page = Page(tmp_path)
    assert not page.tags & {"script", "b"} and not any(key in page.text for key in KEYS)
    assert ["task.note", f"{SCRIPT}\n\\x1b[2J", "*** again"] in page.rows and ["task.scale", "3", "2"] in page.rows
    curves = {line.get_label(): list(line.get_ydata()) for line in plots["valid loss"].lines}
    assert curves == {"a": [6, 3, 6], "<b>": [4, 2, 4], "best": [2]}
    assert sorted(each.name for each in tmp_path.iterdir()) == ["comparison.html", "report.html"]


def test_a_sweep_stands_for_its_best_trial_beside_a_run_of_the_first_format(capsys):
    sweep = distrain.open(TESTS / "stored/format-1-sweep/sweep")
    show(sweep.dir, as_json=True, others=[str(TESTS / "stored/format-1/run")])
    found = json.loads(capsys.readouterr().out)
    assert [each["name"] for each in found["runs"]] == [
        f"format-1-sweep/sweep/trials/{sweep.best.name}",
        "format-1/run",
    ]
    assert "task.use" in found["settings"] and "dir" not in found["settings"]


def test_what_is_listed_is_all_that_differs():
    generator = random.Random(0)

    def tree(depth):
        if not depth or generator.random() < 0.2:
            return generator.choice([1, 1, 1, 2, "x", [1, 2]])
        return {name: tree(depth - 1) for name in "ab"}

    for _ in range(200):
        configs = [{"task": tree(2)} for _ in range(3)]
        found = differing_settings(configs)
        assert all(len(set(map(str, values))) > 1 for values in found.values())
        for number, config in enumerate(configs):
            rebuilt = json.loads(json.dumps(configs[0]))
            for key, values in found.items():
                *path, last = key.split(".")
                place = rebuilt
                for name in path:
                    place = place[name]
                place[last] = values[number]
            assert rebuilt == config


def test_only_what_is_known_to_differ_is_listed():
    one = {"task": {"use": "t.py:T", "password": WITHHELD, "floor": math.nan}, "accumulate": 1}
    other = {"task": {"use": "t.py:T", "password": "hunter2hunter2", "floor": math.nan}, "accumulate": {0: 1}}
    assert differing_settings([one, other]) == {}
    assert short_names(["/x/a/out", "/x/b/out/"]) == ["a/out", "b/out"] and short_names(["/x/a"] * 2) == ["a", "a"]
