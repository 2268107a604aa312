"""What distrain did not write stays as it is, and so does history."""

import errno
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from forks import finish, launch
from kit import Project, fragile, series, wait_until
from safetensors.torch import load_file, save_file

import distrain
from distrain import layout
from distrain.checkpoint import export
from distrain.checkpoint.lazy import read_all
from distrain.checkpoint.serialization import pack
from distrain.storage import Location


def level(folder, **config):
    settings = {"task": "samples.py:Level", "data": {"train": "t.parquet"}, "batch_size": 1, "steps": 2}
    return Project(folder, **settings | config).table(v=[1.0])


def put(file, content="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content)
    return file


def test_export_replaces_only_an_earlier_export(tmp_path):
    run = (project := level(tmp_path)).train()
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors", {"format": "pt"})
    others = [tmp_path / "model.safetensors", tmp_path / "t.parquet", project.config]
    for file in [*others, project.dir / "checkpoints/step-2/weights.worker-0.safetensors"]:
        before = file.read_bytes()
        with pytest.raises(distrain.InputError, match="is not an export of distrain's"):
            run.export(file)
        assert file.read_bytes() == before
    for name in ("events.jsonl", "error.txt"):  # one is empty, and one is not there
        with pytest.raises(distrain.InputError, match="the run in that folder needs"):
            run.export(project.dir / name)
    run.export(out := project.dir / "checkpoints/step-2/kept.safetensors")
    (longer := project.train("steps=3", "checkpoint.keep=1")).export(out)
    project.train("steps=5", "checkpoint.keep=1")
    assert os.listdir(out.parent) == [out.name] and longer.step == 3
    assert load_file(out).keys() == project.open().weights().keys()


@pytest.mark.filterwarnings("ignore")  # torch's, about sparse and quantized tensors
@pytest.mark.parametrize("most_dense", [0, 100])
def test_an_export_gives_back_what_safetensors_cannot_hold(tmp_path, monkeypatch, most_dense):
    monkeypatch.setattr(export, "_MAX_MADE_DENSE", most_dense)
    tensors = {
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128),
        "small": torch.tensor([1 + 2j]),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "whole": torch.quantize_per_tensor(torch.tensor([0.3, -1.0]), 0.1, 2, torch.qint8),
        "rows": torch.quantize_per_channel(torch.eye(2), torch.tensor([0.5, 0.1]), torch.arange(2), 0, torch.qint8),
    }
    extra = {"gain": float("inf"), (1, 2): Counter("aab"), "bank": [torch.ones(2), np.arange(3)], "tuple": ("a", None)}
    packed = pack(tensors | {"net._extra_state": extra}, "")
    export.write_safetensors(packed, out := Location(str(tmp_path / "w")), step=1)
    found = read_all(export.open_safetensors(out))
    assert found.keys() == packed.keys() and repr(found["net._extra_state"]) == repr(packed["net._extra_state"])
    torch.testing.assert_close({name: found[name] for name in tensors}, tensors, rtol=0, atol=0)


class Gained(distrain.Task):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def loss(self, batch, ctx):
        self.gain /= 2
        return self.w * self.gain

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


def test_a_run_starts_from_an_export_with_its_extra_state(tmp_path):
    (project := level(tmp_path, task="test_users_files:Gained")).train().export(tmp_path / "w")
    assert project.train(f"init_from={tmp_path}/w", f"dir={tmp_path}/next").task().gain == 1 / 16


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("config.yaml", {}),
        ("ray.log", {}),
        ("lease/1", {}),
        ("run.json", {}),
        ("outputs/sample.png", {"callbacks": ["samples.py:Tally"]}),
        ("profiles/steps-1-1.worker-0.json", {"profile": [1, 1]}),
        ("trackers/tensorboard.json", {"log": {"to": ["tensorboard"]}}),
    ],
)
def test_a_dir_whose_files_would_be_replaced_is_refused_untouched(tmp_path, name, config):
    file = put((project := level(tmp_path, **config)).dir / name)
    with pytest.raises(distrain.InputError, match=name.partition("/")[0]):
        project.train()
    assert [each for each in project.dir.rglob("*") if each.is_file()] == [file] and file.read_text() == "mine"


def test_a_dir_may_hold_files_that_are_in_nobodys_way(tmp_path):
    project = level(tmp_path)
    files = [put(project.dir / name) for name in ("outputs/a.txt", "wandb/debug.log", "notes.txt", ".notes.tmp")]
    assert project.train().status == "finished" and all(file.read_text() == "mine" for file in files)


def test_the_copy_of_the_skips_replaces_only_an_earlier_copy(tmp_path):
    project, labels = level(tmp_path), put(tmp_path / "labels.json", '[{"rows": [1]}]')
    for path in (labels, project.dir / "run.json"):
        with pytest.raises(distrain.InputError, match="exclude_batches_path"):
            project.train(f"spike.exclude_batches_path={path}")
    for steps in (2, 3):
        assert project.train(f"spike.exclude_batches_path={tmp_path}/copy.json", f"steps={steps}").step == steps
    assert labels.read_text() == '[{"rows": [1]}]'


def test_a_refused_run_leaves_a_new_folder_that_the_users_code_has_written_in(tmp_path):
    project = level(tmp_path, freeze=["nothing"])

    def downloads():
        put(project.dir / "vocabulary.txt")
        return Gained()

    with pytest.raises(distrain.InputError, match="freeze"):
        project.train()
    assert not project.dir.exists()
    with pytest.raises(distrain.InputError, match="freeze"):
        distrain.train(project.config, {"task": {"use": downloads}})
    assert (project.dir / "vocabulary.txt").read_text() == "mine" and project.train("freeze=[]").step == 2


@pytest.mark.processes
def test_a_run_with_no_checkpoint_keeps_its_history_when_another_config_starts_over(tmp_path, capsys):
    project = fragile(tmp_path, {"at": [2], "fate": "kill"}, checkpoint={"every": 100}, log={"every": 1})
    launch(project, before=write_history_at_once).wait()
    before = project.open().records
    assert before and not project.open().checkpoints
    run, earlier = project.train("seed=6"), distrain.open(project.dir / "earlier/1")
    assert (earlier.records, earlier.config.seed) == (before, 5) and series(run)[0] != series(earlier)[0]
    assert "earlier/1" in capsys.readouterr().out


def write_history_at_once():
    """A kill would otherwise race with the hub's thread."""
    from distrain.launch.hub_thread import HostLink

    send = HostLink.send

    def send_and_wait(link, report):
        send(link, report)
        wait_until(lambda: link._hub._next > report.index)

    HostLink.send = send_and_wait


def die_with_drafts():
    replace = os.replace

    def fatal(source, target):
        if target.endswith("step-2/weights.worker-0.safetensors"):
            put(Path(target).parents[2] / ".status.json.0123abcd.tmp")
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal


@pytest.mark.processes
def test_the_next_start_removes_the_drafts_that_a_kill_left(tmp_path):
    launch(project := level(tmp_path), before=die_with_drafts).wait()
    assert len(list(project.dir.rglob("*.tmp"))) == 2
    finish(project, "steps=1")
    assert not list(project.dir.rglob("*.tmp"))


def test_a_disk_that_fills_at_any_write_gives_a_message_and_the_run_goes_on_later(tmp_path, monkeypatch):
    replace, room = os.replace, 0

    def until_full(source, target):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    for writes in range(100):
        project, room = level(tmp_path / str(writes)), writes
        with monkeypatch.context() as full:
            full.setattr(os, "replace", until_full)
            try:
                project.train()
                break
            except distrain.DistrainError as error:
                assert os.strerror(errno.ENOSPC) in str(error) and "Traceback" not in str(error)
        assert project.train().step == 2
    assert 8 < writes < 99


def test_a_refused_runs_folder_goes_even_if_a_worker_writes_its_error_meanwhile(tmp_path, monkeypatch):
    def overtaken(folder):
        monkeypatch.undo()
        (tmp_path / "out" / layout.ERROR).write_text("refused")
        raise OSError("Directory not empty")

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(Location, "remove", overtaken)
    layout.remove_own(Location(str(tmp_path / "out")))
    assert not (tmp_path / "out").exists()
