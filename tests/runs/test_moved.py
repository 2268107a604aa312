"""A run finds its code and its data again, whichever of them have moved."""

import shutil

import pytest
from kit import Project

import distrain


def trained(top, dir="../runs/a", train="../t.parquet"):
    """The config is in a subfolder, and the code and the table are above it."""
    Project(top).table(v=[1, 2])
    data = {"train": str(train), "valid": str(train)}
    project = Project(top / "configs", task="../samples.py:Level", data=data, batch_size=1, epochs=1, dir=dir)
    return project.train()


@pytest.mark.parametrize(
    ("dir", "train"), [("../runs/a", "../t.parquet"), ("../runs/a", "../*.parquet"), ("out", "../t.parquet")]
)
def test_a_project_whose_config_is_in_a_subfolder_goes_on_where_it_was_moved(tmp_path, dir, train):
    trained(tmp_path / "old", dir=dir, train=train)
    new = (tmp_path / "old").rename(tmp_path / "new")
    folder = new / "configs" / dir
    assert type(distrain.open(folder).task()).__name__ == "Level"
    assert distrain.evaluate(folder) == {"loss": pytest.approx(1.5)}
    assert distrain.resume(folder, ["epochs=2"]).step == 4
    new.rename(tmp_path / "newer")
    run = distrain.train(tmp_path / "newer/configs/run.yaml", ["epochs=3"])
    assert run.step == 6 and {change["key"] for change in run.changes} == {"epochs"}


@pytest.mark.parametrize("namesake", [False, True])
def test_what_stayed_behind_is_not_looked_for_in_the_new_place(tmp_path, namesake):
    table = Project(tmp_path / "home/data").table(v=[1, 2]).folder / "t.parquet"
    if namesake:
        Project(tmp_path / "away/data").table(v=[100, 200])
    trained(tmp_path / "home/project", dir="../../runs/a", train=table)
    for name in ("project", "runs"):
        shutil.move(tmp_path / "home" / name, tmp_path / "away" / name)
    run = distrain.resume(tmp_path / "away/runs/a", ["epochs=2"])
    assert (run.config.data.train, run.config.task.use) == (str(table), f"{tmp_path}/away/project/samples.py:Level")


def test_a_run_that_moves_alone_keeps_to_its_own_project(tmp_path):
    before = trained(tmp_path / "one").config
    trained(tmp_path / "other", dir="../runs/b")
    after = distrain.open(shutil.move(tmp_path / "one/runs/a", tmp_path / "other/runs/a")).config
    assert (after.task, after.data) == (before.task, before.data)
