"""Checkpoints that are torn, damaged or cannot be written; the lease; object storage; stored formats."""

import errno
import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from checkpointkit import STORED_IN_DOUBT, assert_ended_as_if_unbroken, copy_of_stored, flip
from forks import finish, launch
from kit import TESTS, assert_same_run, fragile, series, wait_until
from pyarrow import fs
from safetensors.torch import load_file

import distrain
from distrain.checkpoint import store
from distrain.runs import lease
from distrain.storage import Location


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return fragile(tmp_path_factory.mktemp("calm")).train()


def crashed(folder, **config):
    project = fragile(folder, {"at": [8]}, **config)
    with pytest.raises(KeyError):
        project.train()
    return project


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: flip(folder / "weights.worker-0.safetensors"),
        lambda folder: flip(folder / "manifest.json"),
        lambda folder: os.truncate(folder / "training.worker-0.safetensors", 100),
        lambda folder: (folder / "training.worker-0.safetensors").unlink(),
        lambda folder: flip(folder / "training.outline.json"),
        lambda folder: (folder / "manifest.json").unlink(),
    ],
    ids=["flipped", "manifest", "truncated", "missing", "outline", "uncommitted"],
)
@pytest.mark.slow
def test_a_bad_checkpoint_is_named_and_passed_over(tmp_path, calm, capsys, harm):
    project = crashed(tmp_path)
    harm(project.dir / "checkpoints/step-8")
    capsys.readouterr()
    run = project.train()
    assert "checkpoints/step-8:" in capsys.readouterr().out and run.attempts[-1]["step"] == 7
    assert_same_run(calm, run)
    assert [each.folder.name for each in run.checkpoints if each.step == 8] == ["step-8.1"]


def die_while_saving_step_8():
    replace = os.replace

    def fatal(source, target):
        if target.endswith("step-8/training.worker-0.safetensors"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = fatal


@pytest.mark.processes
def test_a_kill_in_the_middle_of_saving_goes_back_to_the_checkpoint_before(tmp_path):
    calm, hit = fragile(tmp_path / "a"), fragile(tmp_path / "b", checkpoint={"every": 4})
    assert launch(hit, before=die_while_saving_step_8).wait() == [-signal.SIGKILL]
    assert (hit.open().status, hit.open().latest.step) == ("interrupted", 6)
    assert_same_run(finish(calm), finish(hit))
    assert "never completely written" in hit.log and not (hit.dir / "checkpoints/step-8").exists()


@pytest.mark.parametrize("gone", [False, True])
@pytest.mark.slow
def test_a_run_never_starts_again_from_zero_silently(tmp_path, gone):
    project = crashed(tmp_path)
    for folder in (project.dir / "checkpoints").iterdir():
        shutil.rmtree(folder) if gone else flip(folder / "weights.worker-0.safetensors")
    history = (project.dir / "metrics.jsonl").read_text()
    for _ in range(2):
        with pytest.raises(distrain.InputError, match="no usable checkpoint"):
            project.train()
    assert (project.dir / "metrics.jsonl").read_text() == history


def leave_room_for_small_files_only():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


@pytest.mark.processes
def test_a_full_disk_stops_every_worker_and_keeps_the_previous_checkpoint(tmp_path):
    project = fragile(tmp_path, checkpoint={"every": 1, "keep": 1})
    before = finish(project, "steps=2", ranks=2).weights("latest")
    started = launch(project, ranks=2, before=leave_room_for_small_files_only)
    assert started.wait() == [1, 1]
    assert (
        started.output.count("cannot write the checkpoint of step 3") == 2
        and os.strerror(errno.EFBIG) in started.output
    )
    run = project.open()
    assert (run.status, os.listdir(project.dir / "checkpoints")) == ("failed", ["step-2"])
    torch.testing.assert_close(run.weights("latest"), before, rtol=0, atol=0)
    assert finish(project, ranks=2).step == 10


class Bomb:
    def __reduce__(self):
        return (os.mkdir, (os.environ["BOMB"],))


def test_every_file_is_json_or_safetensors(calm):
    folder = Path(calm.latest.path)
    assert all(
        load_file(file) if file.suffix == ".safetensors" else json.loads(file.read_text()) for file in folder.iterdir()
    )
    torch.testing.assert_close(
        load_file(folder / "weights.worker-0.safetensors"), calm.weights("latest"), rtol=0, atol=0
    )


def test_a_pickle_that_is_planted_in_format_1_is_not_run(tmp_path, monkeypatch):
    run = distrain.open(shutil.copytree(TESTS / "stored/format-1", tmp_path / "project") / "run")
    monkeypatch.setenv("BOMB", str(tmp_path / "boom"))
    torch.save(Bomb(), (run.latest.folder / "weights.pt").path)
    with pytest.raises(distrain.InputError, match="damaged"):
        run.weights("latest")
    with pytest.raises(distrain.InputError, match="holds more than tensors"):
        run.latest.load(store.WEIGHTS, check=False)
    assert not (tmp_path / "boom").exists()


@pytest.mark.processes
def test_a_run_on_s3_resumes_exactly_and_can_be_copied_home(tmp_path, s3, calm):
    project = crashed(tmp_path, dir=f"{s3}/run")
    assert distrain.open(f"{s3}/run").status == "failed"
    assert_same_run(calm, distrain.resume(f"{s3}/run"))
    bucket = Location(f"{s3}/run")
    assert [json.loads(line) for line in (bucket / "metrics.jsonl").read().splitlines()] == distrain.open(
        str(bucket)
    ).records
    project.dir.mkdir()
    fs.copy_files(bucket.path, str(project.dir), bucket.filesystem, fs.LocalFileSystem())
    assert distrain.resume(project.dir, ["epochs=5"]).step == 12


@pytest.mark.processes
def test_a_file_on_s3_that_is_replaced_while_it_is_read_is_not_taken_for_torn(s3, monkeypatch):
    file, opened, renewals = Location(s3) / "lease", Location.open, [{"renewed": 1.25}]
    file.write(b'{"renewed": 1.5}')

    def open_then_replace(location):
        stream = opened(location)
        if renewals:
            location.write_json(renewals.pop())
        return stream

    monkeypatch.setattr(Location, "open", open_then_replace)
    assert file.read_json() == {"renewed": 1.25}
    file.write(b'{"renewed": ')
    with pytest.raises(ValueError):
        file.read_json()


@pytest.mark.processes
def test_history_segments_left_on_s3_by_a_kill_are_cut_back(tmp_path, s3):
    calm, hit = fragile(tmp_path / "a"), fragile(tmp_path / "b", {"at": [5, 8], "fate": "kill"}, dir=f"{s3}/run")
    for _ in range(2):
        assert launch(hit).wait() == [-signal.SIGKILL]
    assert Location(f"{s3}/run/metrics.jsonl.segments").names()
    assert launch(hit).wait() == [0]
    assert_same_run(finish(calm), distrain.open(f"{s3}/run"))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A lease held as from another host, on a quicker clock."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 4.0)
    with monkeypatch.context() as other_host:
        other_host.setattr(lease, "_process_table", lambda: "far away")
        held = lease.Lease(Location(str(tmp_path)), print)
    held.acquire()
    yield held
    held.release()


def test_a_live_lease_on_another_host_is_respected(tmp_path, elsewhere):
    with pytest.raises(distrain.InputError, match="in use"):
        lease.Lease(Location(str(tmp_path)), print).acquire()
    assert lease.is_held(Location(str(tmp_path)))


@pytest.mark.slow
def test_a_silent_lease_on_another_host_expires_and_its_holder_may_not_write(tmp_path, elsewhere):
    elsewhere._done.set()
    elsewhere._renewer.join()
    folder, began = Location(str(tmp_path)), time.time()
    renewed = json.loads((tmp_path / "lease/1").read_text())["renewed"]
    taker = lease.Lease(folder, print)
    taker.acquire()
    assert began < renewed + lease.EXPIRY_SECONDS <= time.time()
    assert lease.holds(folder, taker.token) and not lease.holds(folder, elsewhere.token)
    taker.release()


@pytest.mark.processes
def test_of_many_that_start_at_once_one_trains(tmp_path):
    project = fragile(tmp_path, {"at": [0], "fate": "wait"})
    rivals = [launch(project) for _ in range(4)]
    wait_until(lambda: sum(rival.processes[0].is_alive() for rival in rivals) == 1)
    (tmp_path / "go").touch()
    assert sorted(rival.wait()[0] for rival in rivals) == [0, 2, 2, 2]


def test_a_run_stored_in_format_1_opens_and_goes_on(tmp_path):
    shutil.copytree(TESTS / "stored/format-1", tmp_path / "project")
    run = distrain.open(tmp_path / "project/run")
    expected = json.loads((tmp_path / "project/expected.json").read_text())
    assert {name: run.summary()[name] for name in expected["summary"]} == expected["summary"]
    assert all(each.damage() is None for each in store.committed(Location(run.dir)))
    done = distrain.resume(run.dir)
    assert [list(pair) for pair in series(done)] == [
        [step, pytest.approx(loss, rel=1e-4)] for step, loss in expected["loss"]
    ]
    weights = {name: torch.tensor(value) for name, value in expected["weights"].items()}
    torch.testing.assert_close(done.weights("latest"), weights, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", STORED_IN_DOUBT)
def test_a_stored_run_of_either_format_goes_on_and_takes_its_way_back(tmp_path, name):
    assert_ended_as_if_unbroken(distrain.resume(copy_of_stored(name, tmp_path)))


def test_a_sweep_stored_in_format_1_opens(tmp_path):
    sweep = distrain.open(shutil.copytree(TESTS / "stored/format-1-sweep", tmp_path / "project") / "sweep")
    assert [(each.params["optimizer.lr"], each.status, each.value, each.best_step) for each in sweep.ranking()] == [
        (0.5, "finished", -2, 4),
        (1, "failed", -2, 2),
        (0.25, "stopped_early", -0.25, 1),
    ]
    assert sweep.task().w == -2 and series(sweep.best.run, phase="valid") == [(1, -0.5), (2, -1), (3, -1.5), (4, -2)]


def test_a_moved_project_is_followed_although_another_folder_has_taken_its_name(tmp_path, calm):
    crashed(tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "old").mkdir()
    assert_same_run(calm, distrain.resume(tmp_path / "new/out"))


def test_the_advice_for_a_lost_config_works(tmp_path):
    project = fragile(tmp_path)
    project.train("epochs=1")
    (project.dir / "config.yaml").unlink()
    with pytest.raises(distrain.InputError, match="is missing") as caught:
        project.train()
    advised = str(caught.value).partition("distrain train CONFIG ")[2].rstrip("`")
    assert project.train(*advised.replace("NEW_FOLDER", f"{tmp_path}/new").split()).status == "finished"


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    with pytest.raises(distrain.InputError, match="has format 3"):
        distrain.open(tmp_path)
