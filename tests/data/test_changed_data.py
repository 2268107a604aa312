import importlib
import io
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Project
from tablekit import cache_of, prepared

import distrain
from distrain import data
from distrain.config.references import Use
from distrain.data.datasets import sketching
from distrain.data.formats import file_digests
from distrain.data.loading import content
from distrain.data.tables.lineage import lineage_of
from distrain.errors import InputError
from distrain.storage import Location


def fingerprint(folder, train, **settings):
    config = prepared(folder, train, **settings)
    return data.fingerprints(config, cache_of(config))["data.train"]


def change(folder, before, after):
    return data.change_in(fingerprint(folder, lambda: before), fingerprint(folder, lambda: after))


def sketch(rows):
    return content.sketch(len(rows), rows.__getitem__, lambda: False)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(count=st.integers(1, 300), scale=st.sampled_from([1e-6, 1, 1e3]), seed=st.integers(0, 99))
def test_one_changed_row_is_seen_and_rounding_is_not(count, scale, seed):
    rng = np.random.default_rng(seed)
    x = (scale * rng.normal(size=(count, 8))).astype("f4")
    rounded = x * (1 + 1e-6 * rng.normal(size=x.shape)).astype("f4")
    edited = x.copy()
    edited[rng.integers(count), rng.integers(8)] += scale
    before, same, other = (sketch([{"x": row, "time": 1.7e9} for row in each]) for each in (x, rounded, edited))
    assert content.changed_rows(before, same) is None and content.changed_rows(before, other)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(rows=st.integers(1, 3000) | st.integers(10**5, 10**12))
def test_small_datasets_are_covered_whole_and_large_ones_evenly_from_the_first_few_rows_on(rows):
    ids = content.spread(rows)
    if rows <= 3000:
        assert sorted(ids) == list(range(rows))
    else:
        assert len(ids) < 2100 and {10 * row // rows for row in ids[:25]} == set(range(10))


def test_the_changed_row_is_named_whatever_it_holds(tmp_path):
    from PIL import Image

    def rows(text="b", label=1, shade=0):
        return [("a", 0, Image.new("L", (2, 2))), (text, label, Image.new("L", (2, 2), shade))]

    assert change(tmp_path, rows(), rows()) is None
    for other in (rows(text="c"), rows(label=2), rows(shade=1), [rows()[0], None]):
        assert change(tmp_path, rows(), other).startswith("row 1 has changed")


class Photos:
    def __init__(self, root: Path):
        self.files, self.rng = sorted(root.iterdir()), np.random.default_rng()

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return {"path": str(self.files[index]), "noise": torch.randn(3) + self.rng.random(), "by": os.getpid()}


def test_noise_and_a_move_are_no_change_but_other_content_behind_a_path_is(tmp_path):
    (tmp_path / "a").mkdir()
    for name in "xyz":
        (tmp_path / "a" / name).write_text(name)
    before = fingerprint(tmp_path, {"use": Photos, "root": str(tmp_path / "a")})
    moved = {"use": Photos, "root": str(shutil.move(tmp_path / "a", tmp_path / "new place"))}
    assert data.change_in(before, fingerprint(tmp_path, moved)) is None
    (tmp_path / "new place" / "y").write_text("Y")
    assert "row 1 has changed" in data.change_in(before, fingerprint(tmp_path, moved))


class Logged:
    def __init__(self, log, values):
        self.log, self.values = log, values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(".")
        time.sleep(0.05)
        return 1 / self.values[index]


def test_few_slow_rows_are_read_and_they_are_still_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(sketching, "SECONDS", 0.1)
    assert change(tmp_path, Logged(tmp_path / "log", [1] * 5000), Logged(tmp_path / "log", [2] * 5000))
    assert len((tmp_path / "log").read_text()) < 100


def test_a_row_that_could_not_be_read_may_be_mended(tmp_path):
    assert change(tmp_path, Logged(tmp_path / "log", [1, 0]), Logged(tmp_path / "log", [1, 3])) is None
    assert change(tmp_path, [1, None, 3], [1, 2, 3]) is None and change(tmp_path, [1, None, 3], [1, 2, 4])


def test_floats_and_images_of_a_hugging_face_dataset_count(tmp_path):
    datasets = pytest.importorskip("datasets")
    from PIL import Image

    def rows(x=0.5, shade=0):
        Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
        columns = {"x": [0.25] * 100 + [x] + [0.25] * 100, "image": [{"bytes": file.getvalue(), "path": None}] * 201}
        return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())

    assert change(tmp_path, rows(), rows(x=0.5000001)) is None
    assert change(tmp_path, rows(), rows(x=0.6)) and change(tmp_path, rows(), rows(shade=9))


@pytest.mark.parametrize("most, width", [(1024, 1), (8, 600_000)])
def test_a_change_in_the_middle_of_a_large_parquet_file_is_seen(tmp_path, monkeypatch, most, width):
    monkeypatch.setattr(file_digests, "_PIECES", most)
    values = np.arange(4_300_000)

    def written(name):
        pq.write_table(pa.table({"v": values}), tmp_path / name, compression="none", use_dictionary=False)
        os.utime(tmp_path / name, (0, 0))
        return fingerprint(tmp_path, tmp_path / name)

    before = written("a.parquet")
    assert data.change_in(before, written("moved.parquet")) is None
    values[2_200_000 : 2_200_000 + width] += 1  # within the row group's statistics
    assert "the content of its files has changed" in data.change_in(before, written("a.parquet"))


class Pull(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch, ctx):
        return (self.w - batch).square().mean()


def stored_rows(path: Path):
    return [float(line) for line in path.read_text().split()]


def test_a_run_refuses_changed_rows_and_goes_on_with_them_once_for_each_revision(tmp_path):
    def train(rows, steps, **overrides):
        (tmp_path / "rows").write_text(rows)
        config = {"task": Pull, "optimizer": {"use": "torch.optim:SGD", "lr": 0.5}, "dir": str(tmp_path / "run")}
        config |= {"data": {"train": {"use": stored_rows, "path": str(tmp_path / "rows")}, **overrides}}
        run = distrain.train(config | {"steps": steps, "batch_size": 2, "cluster": {"workers": 0}})
        return run.weights("latest")["w"].item()

    assert train("1 3", 1) == 2
    with pytest.raises(InputError, match=r"data\.train: .*row 1 has changed.* add data\.revision=1") as refused:
        train("1 5", 2)
    assert "restore the data" in str(refused.value) and "distrain resume" not in str(refused.value)
    assert train("1 5", 2, revision=1) == 3 == train("1 5", 3)
    with pytest.raises(InputError, match=r"add data\.revision=2"):
        train("1 7", 4, revision=1)
    with pytest.raises(InputError, match="its size or its content has changed"):
        train("1 5 6", 4, revision=2)


def test_a_fingerprint_without_its_second_part_still_fits_and_gains_it(tmp_path):
    present = fingerprint(tmp_path, lambda: [1, 2])
    stored = present.partition(" ")[0]
    assert data.change_in(stored, present) is None and data.to_keep(stored, present) == present
    assert data.change_in(stored, fingerprint(tmp_path, lambda: [1, 2, 3]))


PIPELINE = """
LIMIT = 8
def clip(row):
    return min(row, LIMIT)
def rows(path):
    return read(path).map(clip)
def unrelated():
    return 1
"""


def test_a_ray_datasets_lineage_follows_the_code_that_it_reaches_and_its_input(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "input").mkdir()
    made = []

    def lineage(old="", new="", text="a"):
        made.append(name := f"pipeline_{len(made)}")
        (tmp_path / f"{name}.py").write_text(PIPELINE.replace(old, new))
        (tmp_path / "input" / "part.txt").write_text(text)
        importlib.invalidate_caches()
        return lineage_of(Use(f"{name}:rows", {"path": str(tmp_path / "input")}), Location(str(tmp_path / "run")))

    assert lineage() == lineage("return 1", "return 2") == lineage("LIMIT)", "LIMIT)  # at most")
    assert len({lineage(), lineage("min", "max"), lineage("8", "9"), lineage(text="b")}) == 4


def test_how_a_file_is_read_may_change_only_if_its_rows_stay_the_same(tmp_path):
    (tmp_path / "t.csv").write_text("v;w\n1.500;1\n2.250;2\n")
    data = {"train": "t.csv", "csv": {"decimal": "."}}
    project = Project(tmp_path, task="samples.py:Level", data=data, epochs=1, batch_size=2)
    project.train()
    assert project.train("epochs=2", "data.csv.separator=;", "data.fill={w: 0}").step == 2
    for change in ("data.csv.decimal=','", "data.dtypes={v: float64}"):
        with pytest.raises(InputError, match=r"other rows under the new data\.csv"):
            project.train("epochs=3", change)
