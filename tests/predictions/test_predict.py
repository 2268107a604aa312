"""`distrain predict`, from a trained run to its Parquet file."""

import os
import shutil
import signal

import forks
import numpy as np
import predictors
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import SUPPORT, Project

import distrain
from distrain.data.loading import content
from distrain.predictions import parts
from distrain.storage import Location

X = np.random.default_rng(0).normal(size=(61, 2)).astype("f4")


def project_with(folder, task, **config):
    project = Project(folder, **{"task": task, "steps": 2, "batch_size": 4, "checkpoint": {"every": 1}} | config)
    shutil.copy(SUPPORT / "predictors.py", folder)
    return project


def guessing(folder, **config):
    data = {"train": "t.parquet", "valid": "t.parquet", "columns": ["id", "x", "y"], "dtypes": {"y": "float32"}}
    task = {"use": "predictors.py:Guess", "notes": str(folder)}
    project = project_with(folder, task, data=data, validate={"every": 1}, **config)
    project.table(id=range(8), x=X[:8].tolist(), y=X[:8, 0]).train()
    return project.table("new.parquet", id=range(61), x=X.tolist(), unread=[None] * 61)


def predict(project, *overrides, data="new.parquet", out="p.parquet", **options):
    data = data if ":" in data else project.folder / data
    return pq.read_table(distrain.predict(project.dir, overrides, data=data, out=project.folder / out, **options))


def words(project, *overrides):
    return [
        "predict",
        project.dir,
        "--data",
        project.folder / "new.parquet",
        "--out",
        project.folder / "p.parquet",
        *overrides,
    ]


def take_predicted(project):
    rows = sorted(map(int, (project.folder / "predicted").read_text().split()))
    (project.folder / "predicted").unlink()
    return rows


def expected(weights):
    task = predictors.Guess("").eval()
    task.load_state_dict(weights)
    return pytest.approx(task.net(torch.tensor(X))[:, 0].tolist(), abs=1e-6)


def test_predictions_are_the_chosen_weights_in_row_order_and_leave_nothing_behind(tmp_path, capsys):
    project = guessing(tmp_path, checkpoint={"keep_best": 2})
    before = {*tmp_path.rglob("*")}
    found = predict(project, which=1)
    assert found["id"].to_pylist() == list(range(61))
    assert found["guess"].to_pylist() == expected(project.open().weights(1))
    assert found["late"].to_pylist() == [None] * 30 + [[row] for row in range(30, 61)]
    assert len({tuple(each) for each in found["drawn"].to_pylist()}) == 61
    assert "Predicting: 61 of 61 rows" in capsys.readouterr().err
    assert {each.name for each in {*tmp_path.rglob("*")} - before} == {"p.parquet", "predicted"}
    one, two = (project.open().weights(step) for step in (1, 2))
    mean = {name: (one[name] + two[name]) / 2 for name in one}
    assert predict(project, average=2)["guess"].to_pylist() == expected(mean)


def test_it_goes_on_after_an_error_but_never_from_other_weights_settings_or_data(tmp_path, capsys):
    project = guessing(tmp_path)
    whole = predict(project, out="whole.parquet", which=2)

    def rows_done_again(*overrides, between=lambda: None, which=2):
        (tmp_path / "fate").write_text("raise 40")
        with pytest.raises(ValueError, match="a bad row"):
            predict(project, which=2)
        take_predicted(project)
        between()
        return predict(project, *overrides, which=which), take_predicted(project)

    found, again = rows_done_again()
    assert found == whole and again == list(range(40, 61))
    found, again = rows_done_again(which=1)
    assert found["guess"].to_pylist() == expected(project.open().weights(1)) and len(again) == 61
    assert "had other weights, so this starts anew" in capsys.readouterr().err
    assert len(rows_done_again("seed=1")[1]) == 61
    found, _ = rows_done_again(between=lambda: project.table("new.parquet", id=range(61), x=X[::-1].tolist()))
    assert found["guess"].to_pylist()[::-1] == expected(project.open().weights(2))


@pytest.mark.parametrize("is_built", [False, True])
def test_it_starts_anew_if_a_datasets_file_changed_in_a_row_that_no_sample_shows(tmp_path, monkeypatch, is_built):
    monkeypatch.setattr(content, "_WHOLE", 2)
    monkeypatch.setattr(content, "_SAMPLED", 2)
    project, file, out = guessing(tmp_path), tmp_path / "x.npy", tmp_path / "p.parquet"
    data = predictors.Stored(str(file)) if is_built else {"use": predictors.Stored, "file": str(file)}
    earlier = X.copy()
    earlier[5] = 0
    np.save(file, earlier)
    os.utime(file, (0, 0))
    (tmp_path / "fate").write_text("raise 40")
    with pytest.raises(ValueError, match="a bad row"):
        distrain.predict(project.dir, data=data, out=out)
    np.save(file, X)
    found = pq.read_table(distrain.predict(project.dir, data=data, out=out))
    assert 5 not in content.spread(len(X)) and found["guess"].to_pylist() == expected(project.open().weights())


def test_no_file_of_the_users_is_replaced(tmp_path):
    project = guessing(tmp_path)
    predict(project)
    added = pq.ParquetFile(tmp_path / "p.parquet").read().append_column("checked", pa.array([True] * 61))
    pq.write_table(added, tmp_path / "checked.parquet")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for out in ("t.parquet", "new.parquet", "checked.parquet", "run.yaml", "out", "p.csv", "run.yaml/p.parquet"):
        with pytest.raises(
            distrain.InputError, match=r"--out: .* (a folder|did not write|name it so|name another place)"
        ):
            predict(project, out=out)
    for override, message in (("optimizer.lr=1", "no effect"), ("data.columns=[id, z]", "no column called z")):
        with pytest.raises(distrain.InputError, match=message):
            predict(project, override)
    with pytest.raises(distrain.InputError, match="among the files of --data"):
        predict(project, data="p.parquet")
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def echoing(folder, **data):
    config = {"batch_size": data.pop("batch_size", 4), "data": {"train": "t.parquet", **data}}
    return project_with(folder, "predictors.py:Echo", **config)


def test_a_map_and_a_transform_that_read_labels_give_all_that_does_not_depend_on_them(tmp_path):
    project = echoing(tmp_path, map="predictors.py:encode", columns=["text", "label"], transform="predictors.py:scale")
    project.table(text=["ab"] * 200, label=["cat"] * 199 + ["dog"]).train()
    project.table("new.parquet", text=["a", "b", "c"]).table("nulls.parquet", text=["d"], label=[None])
    assert predict(project).to_pydict() == {"tokens": [[194], [196], [198]]}
    assert predict(project, "data.transform=null").column_names == ["tokens", "noise", "tokens_length"]
    assert predict(project, data="nulls.parquet").to_pydict() == {"tokens": [[200]]}
    with pytest.raises(KeyError, match="The batch has tokens"):
        predict(project, "task.gives=batch['y']")
    (tmp_path / "t.parquet").unlink()
    with pytest.raises(distrain.InputError, match="encode raised KeyError: 'label'"):
        predict(project)


@pytest.mark.parametrize(
    ("data", "rows_at_once"),
    [
        ({"pack": {"column": "tokens", "length": 4}}, 4),
        ({"batch_size": {"total": 12, "of": "tokens"}}, 2),
        ({"batch_size": {"total": 12, "of": "labels"}}, 4),
        ({"weights": "label", "fill": {"label": 1}, "drop_last": True}, 4),
    ],
)
def test_rows_stay_whole_and_in_order_however_the_run_batched_them(tmp_path, data, rows_at_once):
    project = echoing(tmp_path, **data)
    project.table(tokens=[[1, 2, 3]] * 8, labels=[[1, 2, 3]] * 8, label=[1] * 8).train()
    lengths = [5, 1, 3, 6, 2]
    (tmp_path / "new.jsonl").write_text("".join(f'{{"tokens": {[7] * n}, "labelz": null}}\n' for n in lengths))
    gives = "dict(length=batch['tokens_length'], rows=[len(batch['tokens'])] * len(batch['tokens']))"
    found = predict(project, f"task.gives={gives}", data="new.jsonl")
    assert found["length"].to_pylist() == lengths and found["rows"][0].as_py() == rows_at_once


def test_a_dropped_row_keeps_its_place_and_a_wrong_predict_is_named(tmp_path):
    project = echoing(tmp_path).table(id=range(8))
    run = project.train()
    found = pq.read_table(distrain.predict(run, data=predictors.with_gaps(), out=tmp_path / "p.parquet"))
    assert found.to_pydict() == {"id": [0, None, 2, 3, None, None, None, None, 8, 9]}
    wrong = {
        "task.gives=batch['id']": "Echo.predict gave a Tensor; it must give a dict",
        "task.gives=dict(a=[1])": "gave 1 rows for a batch of 4",
        "task.gives=dict(a=[1 if batch['id'][0] else 'one'] * 4)": "no one Parquet file can hold",
        f"task={tmp_path}/samples.py:Level": "Level has no predict method",
    }
    for override, message in wrong.items():
        with pytest.raises(distrain.InputError, match=message):
            predict(project, override, data="t.parquet")


@given(
    st.integers(1, 400),
    st.integers(1, 9),
    st.integers(1, 5),
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9))),
)
def test_the_workers_shares_are_the_missing_rows_once_each_in_whole_micro_batches(rows, size, workers, begun):
    done = [parts.Stretch(at * size, min((at + count) * size, rows)) for at, count in begun if at * size < rows]
    shares = [parts.deal_stretches(parts.missing(done, rows), size, rank, workers) for rank in range(workers)]
    dealt = sorted(row for share in shares for stretch in share for row in range(*stretch))
    assert dealt == [row for row in range(rows) if not any(start <= row < stop for start, stop in done)]
    assert all(stretch.start % size == 0 for share in shares for stretch in share)


@pytest.mark.processes
def test_a_prediction_that_is_killed_or_stopped_goes_on_with_any_workers_to_the_same_file(tmp_path):
    project = guessing(tmp_path)
    whole = predict(project, out="whole.parquet")
    take_predicted(project)
    for fate, ranks, statuses in (("SIGKILL 12", 0, [-9]), ("SIGTERM 20", 0, [143]), ("raise 28", 2, [1, 1])):
        (tmp_path / "fate").write_text(fate)
        started = forks.launch(project, ranks=ranks, words=list(map(str, words(project))))
        assert started.wait() == statuses and not (tmp_path / "p.parquet").exists(), started.output
    assert "a bad row" in started.output
    forks.finish(project, ranks=3, words=list(map(str, words(project, "shard=true"))))
    assert pq.read_table(tmp_path / "p.parquet") == whole
    assert take_predicted(project) == list(range(61))


@pytest.mark.ray
def test_a_notebooks_objects_predict_on_ray_as_they_do_here_although_a_worker_dies(tmp_path, capfd):
    class Local(distrain.Task):
        def __init__(self):
            super().__init__()
            self.scale, self.w = torch.randn(()), torch.nn.Parameter(torch.randn(2))

        def loss(self, batch, ctx):
            return (batch["x"] @ self.w).square().mean()

        def predict(self, batch, ctx):
            if 44 in batch["id"] and (tmp_path / "fate").exists():
                (tmp_path / "fate").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return {"id": batch["id"], "guess": batch["x"] @ self.w * self.scale, "drawn": torch.rand(len(batch["x"]))}

    rows = [{"id": number, "x": x} for number, x in enumerate(X)]
    run = distrain.train(project_with(tmp_path, None).config, {"task": Local(), "data.train": rows})
    here = distrain.predict(run, data=rows, out=tmp_path / "here.parquet")
    (tmp_path / "fate").touch()
    there = distrain.predict(run, ["cluster.workers=2"], data=rows, out=tmp_path / "there.parquet")
    assert pq.read_table(there) == pq.read_table(here) and "died" in capfd.readouterr().err


def test_the_file_may_be_on_object_storage(tmp_path, s3):
    project = guessing(tmp_path)
    (tmp_path / "fate").write_text("raise 40")
    with pytest.raises(ValueError, match="a bad row"):
        distrain.predict(project.dir, data=tmp_path / "new.parquet", out=f"{s3}/p.parquet")
    written = distrain.predict(project.dir, data=tmp_path / "new.parquet", out=f"{s3}/p.parquet")
    assert take_predicted(project) == list(range(61))
    assert pq.read_table(written) == predict(project) and Location(s3).names() == ["p.parquet"]
