"""`data.map`: what it is given, what it may return, and when it runs."""

import os
import random

import datasets
import numpy as np
import psutil
import pytest
import torch
from kit import Project
from stagekit import joined, steps_of, unpadded, validation_batches, values
from tablekit import prepared, write

import distrain
from distrain.errors import InputError

WORDS = [f"word{number}" for number in range(2500)]
SPELL = """
import os
from pathlib import Path

def letters(text, shift):
    return [ord(letter) + shift for letter in text]

def spell(batch, log: Path, shift: Path):
    with open(log, "a") as file:
        file.write(f"{os.getpid()} {len(batch['text'])}\\n")
    return {"tokens": [letters(text, int(shift.read_text())) for text in batch["text"]]}
"""


def rows(tmp_path, function, columns=None, **settings):
    table = write(tmp_path / "t.parquet", **columns or {"id": range(2500)})
    return joined(steps_of(prepared(tmp_path, str(table), map=function, shuffle=False, batch_size=5000, **settings)))


class Spelling:
    """A project whose map notes each of its calls."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "spell.py").write_text(SPELL)
        (folder / "shift.txt").write_text("0")
        write(folder / "t.parquet", text=WORDS)
        write(folder / "v.parquet", text=["valid"])

    def prepare(self, **settings):
        """The words that come out, and the number of rows that were mapped for them."""
        log = self.folder / "calls.log"
        before = log.read_text() if log.exists() else ""
        use = {"use": f"{self.folder}/spell.py:spell", "log": str(log), "shift": str(self.folder / "shift.txt")}
        train, valid = (str(self.folder / name) for name in ("t.parquet", "v.parquet"))
        config = prepared(self.folder, train, valid=valid, map=use, shuffle=False, batch_size=5000, **settings)
        self.calls = [tuple(map(int, line.split())) for line in log.read_text().removeprefix(before).splitlines()]
        return [bytes(row).decode() for row in unpadded(joined(steps_of(config)))], sum(n for _, n in self.calls)


def test_it_runs_once_in_other_processes_whatever_the_seed(tmp_path):
    project = Spelling(tmp_path)
    words, mapped = project.prepare()
    assert words == WORDS and 2500 < mapped < 2700
    pids = {pid for pid, count in project.calls if count > 64}
    assert os.getpid() not in pids and len(pids) == min(len(os.sched_getaffinity(0)), 3)
    assert project.prepare() == project.prepare(seed=7) == (WORDS, 2 * 64 + 2)  # the first rows of each set, twice


def test_it_runs_again_when_its_table_or_a_file_that_it_names_changes(tmp_path):
    project = Spelling(tmp_path)
    project.prepare()
    write(tmp_path / "t.parquet", text=["abc"])
    assert project.prepare()[0] == ["abc"]
    (tmp_path / "shift.txt").write_text("1")
    assert project.prepare()[0] == ["bcd"]


@pytest.mark.processes
def test_an_edit_maps_again_and_the_run_goes_on_only_if_the_rows_are_the_same(tmp_path):
    data = {"train": "t.parquet", "map": "code.py:double"}
    project = Project(tmp_path, task="samples.py:Level", data=data, epochs=1, batch_size=2).table(v=[1, 2])
    code = "def times(v): return {}\ndef double(batch): return {{'v': [times(v) for v in batch['v']]}}"
    for epochs, (body, status) in enumerate([("2 * v", 0), ("v + v", 0), ("3 * v", 2), ("2 * v", 0)], 1):
        (tmp_path / "code.py").write_text(code.format(body))
        done = project.run(f"epochs={epochs}")
        assert done.returncode == status, done.stderr
        assert ("the data is not what the run was trained with" in done.stderr) == bool(status)


def test_a_closure_with_another_value_is_not_taken_for_the_same_function(tmp_path):
    def adding(amount):
        return lambda batch: {"id": [each + amount for each in batch["id"]]}

    assert [values(rows(tmp_path, adding(amount)))[0] for amount in (1, 2)] == [1, 2]


def test_it_may_drop_and_add_rows(tmp_path):
    found = rows(tmp_path, lambda batch: {"id": [each for each in batch["id"] if each > 2200 for _ in "ab"]})
    assert values(found) == [each for each in range(2201, 2500) for _ in "ab"]


def test_it_gets_lists_with_nulls_and_full_precision(tmp_path):
    def recent(batch):
        return {"age": [time - 1_700_000_000 for time in batch["time"] if time is not None]}

    assert values(rows(tmp_path, recent, {"time": [1_700_000_000.5, None, 1_700_000_010.5]}), "age") == [0.5, 10.5]


def test_it_may_return_arrays_and_tensors(tmp_path):
    def arrays(batch):
        ids = torch.tensor(batch["id"])
        return {"id": ids, "grid": np.ones((len(ids), 2, 3)), "ragged": [torch.arange(each + 1) for each in ids]}

    [batch] = rows(tmp_path, arrays, {"id": [0, 1]})
    assert (batch["id"], batch["grid"], batch["ragged"]) == ([0, 1], [[[1] * 3] * 2] * 2, [[0, 0], [0, 1]])


def test_a_later_piece_may_need_a_wider_type(tmp_path):
    found = rows(tmp_path, lambda batch: {"id": [each if each < 2400 else each + 0.5 for each in batch["id"]]})
    assert values(found) == [each if each < 2400 else each + 0.5 for each in range(2500)]


def test_random_numbers_do_not_depend_on_the_cores(tmp_path, monkeypatch):
    def noisy(batch):
        return {"id": [random.randrange(10**9) + int(np.random.default_rng().integers(10**9)) for _ in batch["id"]]}

    found = []
    for cores in (1, 3):
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _, cores=cores: list(range(cores)))
        found.append(values(rows(tmp_path / str(cores), noisy)))
    assert found[0] == found[1] and len(set(found[0])) == 2500


def test_a_set_may_have_a_map_of_its_own_or_none(tmp_path):
    table = str(write(tmp_path / "t.parquet", id=[1]))
    valid = {"same": table, "own": {"from": table, "map": lambda b: {"id": [3]}}, "none": {"from": table, "map": None}}
    config = prepared(tmp_path, table, valid=valid, map=lambda batch: {"id": [2]})
    assert [values(validation_batches(config, name)) for name in valid] == [[2], [3], [1]]


@pytest.mark.parametrize(
    "build", [lambda: datasets.Dataset.from_dict({"text": WORDS}), lambda: [{"text": w} for w in WORDS]]
)
def test_a_dataset_is_mapped_and_packed_like_a_table(tmp_path, build):
    def spell(batch):
        return {"tokens": [list(text.encode()) for text in batch["text"]]}

    config = prepared(tmp_path, build, map=spell, pack={"column": "tokens", "length": 50}, shuffle=False)
    assert bytes(joined(unpadded(joined(steps_of(config))))).decode() == "".join(WORDS)


def deduplicate(batch, seen=set()):  # noqa: B006
    return {"id": [each for each in batch["id"] if each not in seen and not seen.add(each)]}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: None, "gave None; it must give a dict of columns"),
        (lambda batch: {"a": [1], "b": [1, 2]}, "different numbers of rows: 1 for a, 2 for b"),
        (lambda batch: {"a": "text"}, "gave a str for a; a column is a list"),
        (lambda batch: {"a": [object()]}, "values for a that no table can hold"),
        (lambda batch: {"a": []}, "left no row of data.train"),
        (lambda batch: {"a": [None, 1]}, "column a has a null"),
        (
            lambda batch: {"a": [1 / (each - 1500) for each in batch["id"]]},
            r"ZeroDivisionError.*test_map.py, line.*rows from row 1000",
        ),
        (deduplicate, "other rows when it was called again"),
    ],
)
def test_a_mistake_is_named(tmp_path, function, message):
    with pytest.raises(InputError, match=message):
        rows(tmp_path, function)


def test_eval_scores_the_held_out_rows_without_mapping_them_again(tmp_path):
    (tmp_path / "code.py").write_text(
        "def double(batch):\n    open(__file__ + '.calls', 'a').write('.' * len(batch['v']))\n"
        "    return {'v': [2 * v for v in batch['v']]}"
    )
    data = {"train": "t.parquet", "valid": 0.5, "map": "code.py:double"}
    run = Project(tmp_path, task="samples.py:Level", data=data, steps=1, batch_size=500).table(v=range(2000)).train()
    calls = (tmp_path / "code.py.calls").read_text()
    assert distrain.evaluate(run.dir) == run.records[-1]["metrics"]
    assert (tmp_path / "code.py.calls").read_text().removeprefix(calls).count(".") < 300


# Each changes only rows past the first, which are tried at every start.
EDITS = {
    "a set": ("DROP = {{{}}}\ndef f(b): return {{'id': [i for i in b['id'] if i not in DROP]}}", "2400", "2401"),
    "two values swapped": (
        "A, B = {}\ndef f(b): return {{'id': [i + (A - B) * (i > 99) for i in b['id']]}}",
        "1, 2",
        "2, 1",
    ),
    "a method called": ("D = set()\nD.add({})\ndef f(b): return {{'id': sorted(set(b['id']) - D)}}", "2400", "2401"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_what_makes_its_globals_is_seen_and_one_elsewhere_is_not(tmp_path, edit):
    code, *versions = EDITS[edit]
    found = []
    for number, text in enumerate([*map(code.format, versions), code.format(versions[1]) + "\nRATE = 3  # other"]):
        (file := tmp_path / f"code{number}.py").write_text(text)
        found.append(values(rows(tmp_path, f"{file}:f")))
    assert found[0] != found[1] == found[2]
    assert len([path for path in (tmp_path / "run/prepared").iterdir() if path.is_dir()]) == 2


def test_an_edit_to_a_module_that_it_imports_when_called_is_seen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "code.py").write_text(
        "def f(b):\n    import late\n    return {'id': [i for i in b['id'] if i < late.END]}"
    )
    for end in (200, 3000):
        (tmp_path / "late.py").write_text(f"END = {end}")
        assert len(values(rows(tmp_path, f"{tmp_path}/code.py:f"))) == min(end, 2500)


def test_a_changed_hugging_face_dataset_is_mapped_again(tmp_path):
    for last in (1.0, 2.0):
        datasets.Dataset.from_dict({"id": [0.0] * 999 + [last]}).save_to_disk(tmp_path / "saved")
        config = prepared(tmp_path, lambda: datasets.load_from_disk(tmp_path / "saved"), map=lambda b: b, shuffle=False)
        assert values(joined(steps_of(config)))[-1] == last


@pytest.mark.parametrize("first_copied", [0, 100], ids=["from the first row on", "only later"])
def test_a_rows_copies_are_never_on_both_sides_of_the_held_out_fraction(tmp_path, first_copied):
    def copies(batch):
        return {"id": [each for each in batch["id"] for _ in range(3 if each >= first_copied else 1)]}

    config = prepared(tmp_path, str(write(tmp_path / "t.parquet", id=range(300))), map=copies, valid=0.1)
    train, valid = values(joined(steps_of(config))), values(validation_batches(config))
    assert sorted(train + valid) == copies({"id": range(300)})["id"]
    assert len(set(valid)) == 30 and not set(train) & set(valid)


def test_held_out_rows_are_mapped_as_validation(tmp_path):
    table = str(write(tmp_path / "t.parquet", id=range(10)))
    config = prepared(tmp_path, table, map=lambda batch, training: {"id": [training] * len(batch["id"])}, valid=0.2)
    assert (values(joined(steps_of(config))), values(validation_batches(config))) == ([True] * 8, [False] * 2)


def test_a_function_that_makes_rows_large_is_given_few_at_a_time(tmp_path):
    def decode(batch):
        return {"given": [len(batch["id"])] * len(batch["id"]), "wave": np.zeros((len(batch["id"]), 5000), np.float32)}

    assert max(values(rows(tmp_path, decode, {"id": range(100)}, memory="20MB"), "given")) * 20_000 < 20e6 / 100


def test_columns_chooses_among_a_datasets_too(tmp_path):
    config = prepared(tmp_path, lambda: [{"id": 1, "other": 2}], map=lambda batch: batch, columns=["id"])
    assert joined(steps_of(config)) == [{"id": [1]}]


def test_eval_maps_other_data_as_the_training_source_was(tmp_path):
    (tmp_path / "code.py").write_text("def double(batch): return {'v': [2 * v for v in batch['v']]}")
    data = {"train": {"from": "t.parquet", "map": "code.py:double"}}
    run = Project(tmp_path, task="samples.py:Level", data=data, epochs=1, batch_size=2).table(v=[1, 2]).train()
    assert distrain.evaluate(run.dir, data=str(tmp_path / "t.parquet"))["loss"] == 3


def test_fill_and_dtypes_may_name_columns_of_the_input_or_of_the_output(tmp_path):
    def late(batch):
        return {"labels": batch["label"], "time": [1_700_000_000.5, 1_700_000_001.5]}

    with pytest.raises(InputError, match="time seems to hold Unix times"):
        rows(tmp_path, late, {"label": [1, None]}, fill={"label": 7})
    found = rows(tmp_path, late, {"label": [1, None]}, fill={"label": 7}, dtypes={"time": "float64"})
    assert found == [{"labels": [1, 7], "time": [1_700_000_000.5, 1_700_000_001.5]}]
