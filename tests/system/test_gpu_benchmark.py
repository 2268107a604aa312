"""benchmarks/gpu, in its mode for a host with no GPU."""

import os
import re
import subprocess
import sys
import tomllib

import psutil
import pytest
import torch
from kit import ROOT, living, succeeded, wait_until

BENCHMARK = ROOT / "benchmarks/gpu"


def benchmark(folder, *words, **environment):
    command = [sys.executable, BENCHMARK, f"--out={folder}", *words]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def tables(folder):
    """The rows of each, by its first heading and their first cells."""
    found = {}
    for block in (folder / "report.md").read_text().strip().split("\n\n")[1:]:
        heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        found[heading[0]] = {row[0]: row[1:] for row in rows}
    return found


def number(cell):
    return float(re.match(r"[\d,.]+", cell)[0].replace(",", ""))


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="only a CPU build of torch can pretend")
def test_every_part_runs_and_every_switch_reaches_the_code_that_it_turns_off(tmp_path):
    done = succeeded(benchmark(tmp_path, "--cpu", "--peak-tflops=1e-4"))
    found = tables(tmp_path)
    assert (tmp_path / "report.md").read_text() in done.stdout
    assert found["CUDA tests"] == {"All 3": ["3 passed"]}
    assert len(found["GPT-2 small"]) == 7 and all(number(row[0]) > 0 for row in found["GPT-2 small"].values())
    assert len(found["Optimisation"]) == 12 and all(number(row[-1]) > 0 for row in found["Optimisation"].values())

    step, ratio, tokens, mfu = map(number, found["GPT-2 small"]["distrain"][:4])
    weights = 64 * (192 + 64 + 256 + 256 + 32)  # of the matrix products in the one layer, and in the head
    assert ratio == pytest.approx(step / number(found["GPT-2 small"]["A bare DDP loop"][0]), rel=0.05)
    assert tokens == pytest.approx(2 * 4 / step * 1e3, rel=0.05)
    assert mfu / 100 == pytest.approx(tokens * (6 * weights + 12 * 64 * 4) / 1e8, rel=0.05)


HOST = """
import os, subprocess, sys, time
from pathlib import Path

name, table, *_ = [word.removeprefix("--table=") for word in sys.argv[1:]] + ["", ""]
if name == "tests":
    Path(table).write_text("| So far | Outcome |\\n|---|---|\\n| one | passed |")
    Path(os.environ["CHILD"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
if name in ("machine", "defaults", "exact"):
    Path(table).write_text("A host." if name == "machine" else f"| Timed | A step |\\n|---|---|\\n| {name} | 1 ms |")
    os._exit(name == "defaults")
"""


def test_a_part_that_hangs_or_fails_keeps_its_results_and_costs_the_others_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOST)  # it takes over each part's process
    words = ["tests", "defaults", "exact", "--seconds=4"]
    done = benchmark(tmp_path, *words, PYTHONPATH=str(tmp_path), CHILD=str(tmp_path / "child"))
    found = tables(tmp_path)
    assert (found["So far"], found["Timed"]) == ({"one": ["passed"]}, {"defaults": ["1 ms"], "exact": ["1 ms"]})
    endings = [row[0] for row in found["Part"].values()]
    assert done.returncode == 1 and endings == [
        "Done",
        "Out of time: see tests.log",
        "Failed: see defaults.log",
        "Done",
    ]
    child = int((tmp_path / "child").read_text())
    wait_until(lambda: not living(each for each in psutil.process_iter() if each.pid == child), 5)


def test_its_wheels_are_all_that_distrain_needs_but_for_torch_numpy_and_ray():
    def names(requirements):
        return {found[0] for each in requirements if (found := re.match(r"[\w-]+", each))}

    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert needed - names((BENCHMARK / "requirements.txt").read_text().splitlines()) == {"torch", "numpy", "ray"}
