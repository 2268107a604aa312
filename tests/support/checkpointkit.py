"""Projects for the checkpoint tests."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from kit import TESTS, series
from spikekit import regression, rollbacks

TASKS = Path(__file__).with_name("checkpoint_tasks.py")


def own(name, **arguments):
    return {"use": f"{TASKS}:{name}", **arguments}


def adapted(folder, steps, spoil=None, **config):
    return regression(folder, 12 * steps, spoil, **{"task": own("Adapted"), "batch_size": 12} | config)


def frozen_folders(top):
    return sorted(each.name for each in Path(top).glob("frozen-*"))


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


STORED_IN_DOUBT = ["format-1-in-doubt", "format-2"]


def copy_of_stored(name, top):
    """The run's folder."""
    return shutil.copytree(TESTS / "stored" / name, top / name) / "run"


def assert_ended_as_if_unbroken(run):
    expected = json.loads((Path(run.dir).parent / "expected.json").read_text())
    assert ([attempt["step"] for attempt in run.attempts], rollbacks(run)) == ([0, 10], [(11, 8)])
    assert series(run) == [(step, pytest.approx(loss, rel=1e-4)) for step, loss in expected["loss"]]
    weights = {name: torch.tensor(value) for name, value in expected["weights"].items()}
    torch.testing.assert_close(run.weights("latest"), weights, rtol=1e-4, atol=1e-5)
    assert run.latest.manifest.format == 2
