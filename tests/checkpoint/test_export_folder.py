"""`export DIR FOLDER/`: the task's own files, and none of the user's lost."""

import os

import pytest
import torch
from kit import Project
from safetensors.torch import load_file

import distrain
from distrain.checkpoint.export_folder import RECORD, write_folder
from distrain.storage import Location

TASKS = """
import torch, distrain

class Plain(distrain.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def loss(self, batch, ctx):
        return self.net(batch["v"][:, None]).square().mean()

class Own(Plain):
    def export(self, folder):
        (folder / "bias.txt").write_text(f"{self.net.bias.item()} {self.training}")
"""


def writing(**files):
    def fill(folder):
        for name, text in files.items():
            (file := folder / name.replace("__", "/")).parent.mkdir(exist_ok=True)
            file.write_text(text)

    return fill


def held(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != RECORD)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def test_a_folder_gets_the_tasks_own_export_or_else_its_weights(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    project = Project(tmp_path, task="tasks.py:Own", data={"train": "t.parquet"}, epochs=2, batch_size=1).table(v=[1.0])
    run = project.train()
    run.export(f"{tmp_path}/own/")
    assert held(tmp_path / "own") == {"bias.txt": f"{run.weights()['net.bias'].item()} False"}
    run.export(tmp_path / "own", module="net")  # it is a folder by now
    assert sorted(os.listdir(tmp_path / "own")) == [RECORD, "model.safetensors"]
    assert load_file(tmp_path / "own/model.safetensors")["bias"] == run.weights()["net.bias"]

    plain = project.train(f"task={tmp_path}/tasks.py:Plain", f"dir={tmp_path}/other")
    plain.export(f"{plain.dir}/final/")
    torch.testing.assert_close(load_file(f"{plain.dir}/final/model.safetensors"), plain.weights())
    assert os.stat(f"{plain.dir}/final/model.safetensors").st_mode == (tmp_path / "tasks.py").stat().st_mode
    for inside in ("", "checkpoints/step-9/", "prepared/"):
        with pytest.raises(distrain.InputError, match=r"the run in that folder needs|not an export"):
            plain.export(f"{plain.dir}/{inside}")


def test_an_export_replaces_an_earlier_one_and_leaves_what_the_user_added(tmp_path):
    out = Location(str(tmp_path))
    (tmp_path / ".gitattributes").write_text("mine")
    write_folder(out, writing(a="1", stale="1", sub__b="1"))
    (tmp_path / "sub/notes").write_text("mine")
    write_folder(out, writing(a="2", sub__b="2"))
    assert held(tmp_path) == {".gitattributes": "mine", "a": "2", "sub/b": "2", "sub/notes": "mine"}


@pytest.mark.parametrize("own", ["rewritten", "dropped", "new"])
def test_a_file_that_the_user_wrote_or_edited_stops_the_export(tmp_path, own):
    write_folder(Location(str(tmp_path)), writing(a="1", rewritten="1", dropped="1"))
    (tmp_path / own).write_text("mine")
    before = held(tmp_path)
    with pytest.raises(distrain.InputError, match=f"{own} is not as an export wrote it"):
        write_folder(Location(str(tmp_path)), writing(a="2", rewritten="2", new="2"))
    assert held(tmp_path) == before


def test_other_folders_and_failed_exports_stay_as_they_were(tmp_path):
    def fail(folder):
        writing(a="half")(folder)
        raise ZeroDivisionError

    write_folder(Location(str(tmp_path / "earlier")), writing(a="1"))
    for name in ("earlier", "new"):
        with pytest.raises(ZeroDivisionError):
            write_folder(Location(str(tmp_path / name)), fail)
    for name, problem in (("", "holds earlier"), ("earlier/a", "is a file"), ("new", "wrote no file")):
        with pytest.raises(distrain.InputError, match=problem):
            write_folder(Location(str(tmp_path / name)), writing())
    assert os.listdir(tmp_path) == ["earlier"] and held(tmp_path) == {"earlier/a": "1"}


def test_the_next_export_clears_up_after_one_that_stopped_halfway(tmp_path, monkeypatch):
    out, replace = Location(str(tmp_path)), os.replace

    def replace_until_b(source, target):
        if str(target).endswith("/b"):
            raise KeyboardInterrupt
        replace(source, target)

    write_folder(out, writing(a="1", b="1"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_until_b)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # a kill leaves the draft too
        write_folder(out, writing(a="2", b="2"))
    assert held(tmp_path).items() > {"a": "2", "b": "1"}.items()
    write_folder(out, writing(b="3"))
    assert held(tmp_path) == {"b": "3"}


def test_a_folder_may_be_on_object_storage(s3):
    out = Location(f"{s3}/model/")
    write_folder(out, writing(a="1", stale="1"))
    write_folder(out, writing(a="2", sub__b="2"))
    assert out.names() == [RECORD, "a", "sub"] and (out / "sub/b").read() == b"2"
    (out / "a").write(b"mine")
    with pytest.raises(distrain.InputError, match="not as an export wrote it"):
        write_folder(out, writing(a="3"))
