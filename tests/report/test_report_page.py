import base64
import json
import math
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from kit import Project, cli, fragile, series, succeeded
from matplotlib.figure import Figure
from outputkit import levels, long_run

import distrain
from distrain.cli.commands import report
from distrain.storage import Location

SCRIPT = '"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.pictures, self.rows, self.text, self.addresses = set(), {}, [], "", []
        self._in_cell = False
        self.feed((Location(str(folder)) / "report.html").read().decode())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.addresses += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            self.pictures[attributes["alt"]] = base64.b64decode(attributes["src"].partition(",")[2])
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


@pytest.fixture
def plots(monkeypatch):
    """The axes of each figure that is saved, by title; a scatter plot's by its parameter."""
    drawn, save = {}, Figure.savefig

    def keep(figure, *arguments, **options):
        (axes,) = figure.axes
        drawn[axes.get_title("left") if axes.get_xlabel() == "step" else axes.get_xlabel()] = axes
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return drawn


def lines(axes):
    return {line.get_label(): [tuple(point) for point in line.get_xydata().tolist()] for line in axes.lines}


def marks(axes):
    return {each.get_label(): [segment[0][0] for segment in each.get_segments()] for each in axes.collections}


def test_a_runs_page_shows_its_curves_and_what_happened_and_needs_no_other_file(tmp_path, plots):
    project = fragile(tmp_path, {"at": [5], "nan_at": 2}, log={"every": 1})
    with pytest.raises(KeyError):
        project.train()
    run = project.train()
    with open(project.dir / "events.jsonl", "a") as events:
        print(json.dumps({"kind": "rollback", "step": 7, "epoch": 2, "to": 4, "message": "went back"}), file=events)
    report(str(project.dir))

    drawn = lines(plots["loss"])
    np.testing.assert_equal(drawn["train"], [(step, math.nan if x is None else x) for step, x in series(run)])
    assert drawn["valid"] == series(run, phase="valid")
    assert drawn["best"] == [(run.best.step, run.best.value)]
    assert lines(plots["learning rate"])["train"] == series(run, "lr")
    assert [rows for _, rows in lines(plots["batch size, in rows"])["train"]] == [12] * 6 + [24, 12] * 2
    assert marks(plots["gradient norm"]) == {"skipped": [3], "rollback": [7], "restart": [5], "best": [run.best.step]}

    page = Page(project.dir)
    assert page.pictures == {file.stem: file.read_bytes() for file in (project.dir / "plots").iterdir()}
    assert page.pictures.keys() == {"loss", "lr", "grad_norm", "batch_rows", "rows_per_second"}
    assert all(picture.startswith(b"\x89PNG") for picture in page.pictures.values())
    assert all(address.startswith("data:") for address in page.addresses)
    happened = [row[:2] for row in page.rows if row[1] in ("alarm", "restart", "rollback")]
    assert happened == [["3", "alarm"], ["5", "restart"], ["7", "rollback"]]


def test_the_skips_that_ended_a_run_are_marked_though_they_follow_its_last_logged_point(tmp_path, plots):
    spike = {"rule": "running_mean", "finite_only": False}
    project = levels(tmp_path, [1.0] * 30 + [math.nan] * 40, log={"every": 40}, spike=spike)
    with pytest.raises(distrain.SpikeError):
        project.train()
    report(str(project.dir))
    assert marks(plots["loss"]) == {"skipped": list(range(31, 63))}
    assert plots["loss"].get_xlim()[1] > 62


def test_names_from_users_stay_text_and_their_plots_stay_in_the_folder(tmp_path, plots):
    names = [SCRIPT, r"$\nonsense{$", "../../up", "Up", "up", "損失\x1b" * 100]

    class Odd(distrain.Task):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(()))

        def loss(self, batch, ctx):
            return {"loss": self.w * 1} | dict.fromkeys(names, 1.0)

    data = {"train": "t.parquet", "valid": {"<b>$a^^b$": "t.parquet", "second": "t.parquet"}}
    project = levels(tmp_path, [1.0], data=data, dir="<i>run")
    run = distrain.train(project.config, {"task": {"use": Odd}})
    report(run.dir)
    page = Page(run.dir)
    assert not page.tags & {"script", "b", "i"}
    assert all(name in page.text for name in [*names[:-1], "<i>run", "<b>$a^^b$"])
    assert {"valid <b>$a^^b$", "valid second"} <= lines(plots[names[1]]).keys()
    files = list(tmp_path.rglob("*.png"))
    assert {file.parent for file in files} == {tmp_path / "<i>run" / "plots"}
    assert len({file.name.lower() for file in files}) == len(page.pictures) == len(names) + 5


def test_each_of_several_optimizers_has_its_own_plots(tmp_path, plots):
    class Pair(distrain.Task):
        def __init__(self):
            super().__init__()
            self.gen, self.critic = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

        def loss(self, batch, ctx):
            return getattr(self, ctx.optimizer).bias.sum()

    turns = {name: {"use": "torch.optim:SGD", "lr": 0.1, "module": name} for name in ("gen", "critic")}
    project = levels(tmp_path, [1.0, 2.0], optimizer=None, optimizers=turns)
    run = distrain.train(project.config, {"task": {"use": Pair}})
    report(run.dir)
    for name in turns:
        assert lines(plots[f"{name}/loss"]) == {"train": series(run, f"{name}/loss")}
        assert lines(plots[f"learning rate ({name})"]) == {"train": [(1, 0.1), (2, 0.1)]}
        assert (project.dir / "plots" / f"{name}_loss.png").exists()


def test_a_long_curve_is_thinned_without_losing_a_spike_and_the_time_adds_up(tmp_path, plots):
    project = long_run(tmp_path, 14_400, 7_200, lambda step: {7_777: 50.0, 9_000: None}.get(step, 1.0))
    status = json.loads((project.dir / "status.json").read_text())
    (project.dir / "status.json").write_text(
        json.dumps(status | {"seconds": 10_800, "spent": {"data": 3_600, "healing": 3_600}})
    )
    report(str(project.dir))
    assert len(lines(plots["loss"])["train"]) < 1_000
    assert plots["loss"].dataLim.ymax == 50
    shares = [row[1:] for row in Page(project.dir).rows if row[-1].endswith("%")]
    assert shares == [["2h 00min", "50%"], ["1h 00min", "25%"], ["1h 00min", "25%"]]


@pytest.mark.processes
def test_a_run_with_no_finite_loss_is_reported_on_an_object_store(tmp_path, s3, plots):
    levels(tmp_path, [math.nan] * 2, dir=f"{s3}/run").train()
    report(f"{s3}/run")
    assert [text.get_text() for text in plots["loss"].texts] == ["no finite value"]
    assert Page(f"{s3}/run").pictures["loss"] == (Location(f"{s3}/run") / "plots" / "loss.png").read()


@pytest.mark.processes
def test_the_command_reports_a_run_that_failed_before_its_first_step(tmp_path):
    project = fragile(tmp_path, {"at": [0]}, micro_batch_size=12, accumulate=1)  # no probe uses up its one error
    with pytest.raises(KeyError):
        project.train()
    assert succeeded(cli("report", "out", cwd=tmp_path)).stdout == "wrote out/report.html and 0 plots\n"
    assert "KeyError: 'walrus'" in Page(project.dir).text


def test_a_sweeps_page_ranks_the_trials_and_plots_their_curves_and_scores(tmp_path, plots):
    entries = []
    for name, lr, note, scores in [("0", 1e-3, "b", [5.0, 4.0]), ("1", 1e-1, SCRIPT, [3.0, 6.0])]:
        settings = {"task": {"use": "samples.py:Marks", "marks": scores}, "dir": f"sweep/trials/{name}", "epochs": 2}
        settings |= {"data": {"train": "t.parquet", "valid": "t.parquet"}, "batch_size": 1}
        Project(tmp_path, optimizer={"use": "torch.optim:SGD", "lr": 1}, **settings).table(v=[1.0]).train()
        entries.append({"name": name, "params": {"lr": lr, "note": note}, "error": None})
    entries.append({"name": "2", "params": {"lr": 0.5, "note": [1, 2]}, "error": "no <b>such</b> width"})
    entries.append({"name": "3", "params": {"lr": 0.7}, "error": None})
    metadata = {"format": 1, "status": "interrupted", "reason": "", "metric": "loss", "mode": "min", "seconds": 3.0}
    metadata |= {"base": str(tmp_path), "dir": str(tmp_path / "sweep"), "keys": ["lr", "note"]}
    metadata["trials"] = [entry | {"point": entry["params"]} for entry in entries]
    (tmp_path / "sweep" / "sweep.json").write_text(json.dumps(metadata))
    report(str(tmp_path / "sweep"))

    page = Page(tmp_path / "sweep")
    assert [row[:7] for row in page.rows[1:]] == [
        ["1", "1", "finished", "0.1", SCRIPT, "3", "1"],
        ["2", "0", "finished", "0.001", "b", "4", "2"],
        ["", "2", "failed", "0.5", "[1, 2]", "", ""],
        ["", "3", "pending", "0.7", "", "", ""],
    ]
    assert "no <b>such</b> width" in page.text
    assert not page.tags & {"script", "b"}
    assert lines(plots["valid loss"]) == {"trial 1": [(1, 3), (2, 6)], "trial 0": [(1, 5), (2, 4)], "best": [(1, 3)]}
    assert sorted(plots["lr"].collections[0].get_offsets().tolist()) == [[1e-3, 4], [1e-1, 3]]
    assert plots["lr"].get_xscale() == "log"
    assert sorted(plots["note"].collections[0].get_offsets().tolist()) == [[0, 3], [1, 4]]
    assert plots["note"].get_xticklabels()[1].get_text() == "b"
    assert {"valid_loss.png", "score_by_lr.png"} <= {file.name for file in (tmp_path / "sweep" / "plots").iterdir()}


def test_a_report_without_matplotlib_or_room_to_write_says_what_to_do(tmp_path, monkeypatch):
    run = levels(tmp_path, [1.0]).train()
    (tmp_path / "out" / "plots").touch()
    with pytest.raises(distrain.InputError, match="cannot write a report in"):
        report(run.dir)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(distrain.InputError, match=r'`pip install matplotlib`, or `pip install "\.\[plots\]"`'):
        report(run.dir)
