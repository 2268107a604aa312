import json
import math
import subprocess
import sys

import pytest
from outputkit import levels, long_run

import distrain
from distrain.console import summary
from distrain.results import excerpts
from distrain.runs.journal import Journal
from distrain.storage import Location


def curve(run, label):
    (line,) = [line for line in summary.details(run) if line.startswith(f"  {label} ")]
    return line.removeprefix(f"  {label}").strip()


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts all that is read from runs' folders from now on."""
    sizes, open_file = [], Location.open

    class Counting:
        def __init__(self, location):
            self.file = open_file(location)
            self.seek = self.file.seek

        def __enter__(self):
            return self

        def __exit__(self, *details):
            self.file.close()

        def read(self, *size):
            sizes.append(len(content := self.file.read(*size)))
            return content

    def start():
        monkeypatch.setattr(Location, "open", lambda location: Counting(location))
        return sizes

    return start


def test_a_curve_follows_the_values_and_marks_those_that_are_not_finite(tmp_path):
    run = levels(tmp_path, [8, 7, 6, 5, math.nan, 3, 2, 1.0]).train()
    assert curve(run, "train loss") == "".join(block * 5 for block in "█▇▆▅?▃▂▁") + "  8 -> 1"
    assert curve(run, "lr") == "▁" * 40 + "  0.05000 -> 0.05000"


def test_a_curve_that_would_lie_flat_is_drawn_on_a_log_scale(tmp_path):
    run = levels(tmp_path, [10.0**power for power in range(7, -1, -1)]).train()
    assert curve(run, "train loss") == "".join(block * 5 for block in "█▇▆▅▄▃▂▁") + "  1.000e+07 -> 1 (log)"


@pytest.mark.processes
def test_show_needs_no_heavy_package_and_no_unicode(tmp_path, monkeypatch):
    project = levels(tmp_path, [2.0, 1.0])
    project.train()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-X", "importtime", "-m", "distrain", "show", str(project.dir)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{'#' * 20}{'_' * 20}  2 -> 1" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "distrain.console.sparklines" in imported
    assert not imported & {"torch", "ray", "matplotlib"}


@pytest.mark.parametrize("every", [None, 13_001])
def test_a_long_history_is_sampled_and_its_rare_validations_are_found(tmp_path, bytes_read, every):
    run = long_run(tmp_path, 80_000, 20_000, lambda step: step, validate={"every": every}).open()
    sizes = bytes_read()
    lines = excerpts.sample(run, 80)
    assert sum(sizes) < (tmp_path / "out" / "metrics.jsonl").stat().st_size / 8
    wanted = sorted({*range(20_000, 80_001, 20_000), *(range(every, 80_001, every) if every else ())})
    assert [line["step"] for line in lines if line["phase"] == "valid"] == wanted
    blocks, _, ends = curve(run, "train loss").partition("  ")
    assert (list(blocks), len(set(blocks)), ends) == (sorted(blocks), 8, "1 -> 80000")


def test_of_very_many_events_only_the_last_are_read(tmp_path, bytes_read):
    project = levels(tmp_path, [1.0])
    project.train()
    events = ({"kind": "empty", "step": step, "message": "x" * 1000} for step in range(1, 20_001))
    (project.dir / "events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events) + '{"kind": "to')
    sizes = bytes_read()
    lines = summary.details(project.open())
    assert sum(sizes) < 3e6
    first = lines.index("The last of many events:") + 1
    assert [line.split()[1] for line in lines[first : first + 8]] == [f"{step}:" for step in range(19_993, 20_001)]


def test_a_rollback_is_not_crowded_out_by_later_steps_that_had_nothing_to_learn(tmp_path):
    project = levels(tmp_path, [1.0])
    project.train()
    kinds = ["rollback", *["empty"] * 30]
    events = ({"kind": kind, "step": step, "message": kind} for step, kind in enumerate(kinds, 1))
    (project.dir / "events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))
    assert summary.details(project.open())[-2:] == ["Before those:", "  step 1: rollback"]


@pytest.mark.processes
def test_a_run_that_is_going_on_an_object_store_is_read_from_its_segments(tmp_path, s3):
    levels(tmp_path, [1.0], dir=f"{s3}/run").train()
    history, events = (Journal(Location(f"{s3}/run"), name, 0) for name in ("metrics.jsonl", "events.jsonl"))
    for step in (1, 2):
        history.append({"phase": "train", "step": step, "epoch": 0, "metrics": {"loss": step}})
        events.append({"kind": "empty", "step": step, "message": "nothing"})
        history.store()
        events.store()
    run = distrain.open(f"{s3}/run")
    assert curve(run, "train loss") == "▁" * 20 + "█" * 20 + "  1 -> 2"
    assert summary.details(run)[-3:] == ["Events:", "  step 1: nothing", "  step 2: nothing"]
