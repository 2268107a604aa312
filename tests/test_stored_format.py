"""What is stored, value by value. A rename that changed any of these would stop runs of an earlier release."""

import json

import pyarrow as pa
import pytest
from kit import TESTS, fragile

from distrain.checkpoint.manifest import Manifest
from distrain.config.loading import load_config
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.table import InMemoryTable
from distrain.data.sampling.selection import Split
from distrain.data.tables.cache import name_for
from distrain.data.tables.held_out import HeldOutTable
from distrain.engine.optim.loss_scale import LossScale
from distrain.errors import InputError
from distrain.runs.metadata import RunMetadata, SweepMetadata
from distrain.runs.status import RunStatus
from distrain.storage import Location

RUN, SWEEP = TESTS / "stored/format-1/run", TESTS / "stored/format-1-sweep/sweep"


def read(file):
    return json.loads(file.read_text())


def csv_settings(**csv):
    data = {"train": "/t.csv", "csv": csv}
    settings = {"task": "a.b:C", "optimizer": "torch.optim:SGD", "epochs": 1, "batch_size": 1, "dir": "/x"}
    return load_config(settings | {"data": data}).data.csv


def test_fingerprints_and_the_names_of_prepared_copies_are_those_of_format_1():
    table, budget = InMemoryTable(pa.record_batch({"x": range(10)}), "abc"), Budget(32_000_000)
    assert HeldOutTable(table, Split(10, 2, 3)).digest == "abc Split(rows=10, count=2, seed=3)"
    assert name_for("text", budget, csv_settings(separator=";", text=["zip"])) == "text-504d4c6c8ac53f5fce496543"
    assert name_for("text", budget, csv_settings()) == "text-f1a78e80f6c365933ed4fca4"
    assert name_for("weights", "f", Split(10, 2, 3), "w") == "weights-466aff477e12412a02345b46"


@pytest.mark.parametrize("file", sorted((TESTS / "stored").rglob("manifest.json")), ids=lambda file: file.parent.name)
def test_a_manifest_is_written_back_as_it_was(file):
    stored = read(file)
    del stored["sha256"]
    assert json.loads(json.dumps(Manifest.from_json(stored).to_json())) == stored


@pytest.mark.parametrize(
    ("record", "file", "added"),
    [
        (RunMetadata, RUN / "run.json", {"micro_batch_size_is_set": True}),
        (RunStatus, RUN / "status.json", {}),
        (SweepMetadata, SWEEP / "sweep.json", {"changes": []}),
    ],
)
def test_a_folders_records_of_format_1_are_written_back_as_they_were(tmp_path, record, file, added):
    record.read(Location(str(file.parent))).write(Location(str(tmp_path)))
    stored = read(file)
    for trial in stored.get("trials", []):
        del trial["told"]  # format 1 wrote it, and nothing reads it
    assert read(tmp_path / file.name) == stored | added | ({"format": 2} if "format" in stored else {})


def test_a_record_that_lacks_a_key_is_called_damaged(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match=r"run\.json is damaged: it lacks 'base'"):
        RunMetadata.read(Location(str(tmp_path)))


def test_the_training_state_has_its_keys(tmp_path):
    run = fragile(tmp_path, epochs=1, ema=0.9, precision="fp16").train()
    state = run.latest.load("training")
    assert set(state) == {"average", "turns", "objects", "modes", "callbacks", "recovery", "attributes", "frozen"}
    assert set(state["average"]) == {"trained", "updates"}
    assert set(state["recovery"]) == {"snapshots", "proven", "movement", "edited", "way_back"}
    assert set(state["turns"][""]) == {"stepper", "guard", "scale", "gradient_order"}
    assert set(state["turns"][""]["stepper"]) == {"optimizer", "scheduler", "configured"}
    assert LossScale(8.0, 3, 1.5).state_dict() == {"scale": 8.0, "good_steps": 3, "count_per_row": 1.5}
