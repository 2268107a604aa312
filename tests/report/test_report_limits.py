"""Reports of very many metrics, and in folders that hold the user's own files."""

import base64
import io
import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from outputkit import levels
from PIL import Image, ImageColor

import distrain
from distrain.cli.commands import report
from distrain.report import drawing, gallery, thumbnails
from distrain.results.series import Series


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(gallery, "MAX_DETAILED", 0)


def test_each_of_many_metrics_has_a_plot_and_only_a_few_go_through_matplotlib(tmp_path, monkeypatch):
    project, saved, save = levels(tmp_path, [1.0]), [], Figure.savefig
    project.train()
    names = [f"layer{number}/norm" for number in range(150)]
    lines = [{"phase": "train", "step": step, "epoch": 0, "metrics": dict.fromkeys(names, step)} for step in (1, 2)]
    (project.dir / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    monkeypatch.setattr(gallery, "MAX_DETAILED", 2)
    monkeypatch.setattr(Figure, "savefig", lambda *given, **options: saved.append(save(*given, **options)))
    report(str(project.dir))
    assert re.findall(r'alt="(.*?)"', (project.dir / "report.html").read_text()) == names
    assert len(saved) == 2 and len(list((project.dir / "plots").iterdir())) == 150


def inked(values):
    """The columns and the rows of the pixels that a small plot's curve covers."""
    series = Series()
    series.steps.extend(range(1, len(values) + 1))
    series.values.extend(values)
    picture = thumbnails.curves("a", [drawing.PlottedCurve("", series, drawing.BLUE)], drawing.Marks())
    pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))
    return np.nonzero((pixels == ImageColor.getrgb(drawing.BLUE)).all(-1))[::-1]


def test_a_small_plot_shows_a_spike_and_a_gap_where_they_are():
    values = np.ones(20_000)
    values[5_000], values[10_000:15_000] = 2, np.nan
    columns, rows = inked(values)
    shares = (columns - thumbnails.LEFT) / (thumbnails.RIGHT - thumbnails.LEFT)
    assert shares[rows.argmin()] == pytest.approx(0.25, abs=0.01)
    assert not ((shares > 0.51) & (shares < 0.74)).any() and shares.max() > 0.99


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1e308, 1e308], [1e-300, 1e-300, 1e300], [5e-324, 0.0]])
def test_a_small_plot_takes_any_values(values):
    assert inked(values)[0].size


def test_the_page_of_an_earlier_release_is_replaced(tmp_path, quick):
    project = levels(tmp_path, [1.0])
    project.train()
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>out - distrain</title>'
    (project.dir / "report.html").write_text(f'<!doctype html>\n<html lang="en"><head>{head}</head></html>\n')
    report(str(project.dir))
    assert "<h2>Metrics</h2>" in (project.dir / "report.html").read_text()


def test_a_report_replaces_its_own_files_and_none_of_the_users(tmp_path, quick):
    project = levels(tmp_path, [1.0])
    project.train()
    plots, page = project.dir / "plots", project.dir / "report.html"
    plots.mkdir()
    Figure().savefig(plots / "loss.png")
    own = (plots / "loss.png").read_bytes()
    page.write_text("<!doctype html>\n<title>my notes</title>")
    with pytest.raises(distrain.InputError, match=r"report\.html was not written by distrain"):
        report(str(project.dir))
    assert "my notes" in page.read_text()
    for _ in range(2):
        page.unlink()
        report(str(project.dir))
    assert (plots / "loss.png").read_bytes() == own
    assert {file.name for file in plots.glob("l*")} == {"loss.png", "loss-2.png", "lr.png"}
    page.write_bytes(page.read_bytes() + base64.b64encode(own))  # a plot with no mark is known by being on the page
    report(str(project.dir))
    assert (plots / "loss.png").read_bytes() != own
