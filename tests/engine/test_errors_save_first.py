"""An error in validation or a callback costs no training: mended, the run ends as if it had never failed."""

import sys
from pathlib import Path

import pytest
import torch
from forks import finish, launch
from habitkit import Base, project
from kit import assert_same_run, output

import distrain
from distrain.engine import deferred_errors


def slip(folder, place, rank):
    """Raises if a file names this place and worker."""
    if (Path(folder) / f"{place}-{rank}").exists():
        raise KeyError("walrus")


class Slipping(Base):
    """`how` is its folder. It notes each training step that it computes."""

    def loss(self, batch, ctx):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if not self.training and ctx.step == 5:
            slip(self.how, "validation", rank)
        assert self.inner.training == self.training
        if self.training and not rank:
            with open(Path(self.how) / "steps", "a") as steps:
                steps.write(f"{ctx.step}\n")
        return super().loss(batch, ctx)


class Nudge(distrain.Callback):
    """Each call shows in the weights, so one that is missed or repeated would be seen."""

    def __init__(self, folder: str = ""):
        self.folder, self.calls = folder, 0

    def act(self, state, hook):
        if self.folder and state.step == 6:
            slip(self.folder, hook, state.rank)
        self.calls += 1
        state.task.outer.bias.data += self.calls / 1000

    def on_epoch_start(self, state):
        self.act(state, "on_epoch_start")

    def on_step(self, state, loss, applied):
        if self.folder and state.step == 4 and (Path(self.folder) / f"mid-epoch-{state.rank}").exists():
            state.task.inner.eval()
            slip(self.folder, "mid-epoch", state.rank)  # before it could undo that
        self.act(state, "on_step")
        state.task.inner.bias.data += loss / 100

    def on_validation(self, state, metrics):
        self.act(state, "on_validation")
        state.task.inner.bias.data += metrics["loss"] / 100

    def on_epoch_end(self, state):
        self.act(state, "on_epoch_end")

    def on_end(self, state):
        self.act(state, "on_end")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def slipping(folder, **config):
    callbacks = [f"{__name__}:Nudge", {"use": f"{__name__}:Nudge", "folder": str(folder)}]
    scheduler = {"use": "torch.optim.lr_scheduler:ExponentialLR", "gamma": 0.5, "every": "epoch"}
    settings = {"callbacks": callbacks, "lr_scheduler": scheduler, "steps": 9, "log": {"every": 4}}
    return project(folder, Slipping, str(folder), **settings | config)


PLACES = ["validation", "mid-epoch", "on_step", "on_validation", "on_epoch_end", "on_epoch_start", "on_end"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_in_one_process_the_exception_is_the_users_own_and_no_step_is_taken_twice(tmp_path, place):
    steps = 6 if place == "on_end" else 9
    calm, hit = (slipping(tmp_path / name, steps=steps) for name in "ab")
    (marker := hit.folder / f"{place}-0").touch()
    for _ in range(2):
        with pytest.raises(KeyError, match="walrus"):
            hit.train()
    assert (hit.open().status, hit.open().latest.step) == ("failed", 4 if place == "mid-epoch" else 6)
    marker.unlink()
    assert_same_run(calm.train(), hit.train())
    assert (hit.folder / "steps").read_text().split() == [str(step) for step in range(steps)]


@pytest.fixture(scope="module")
def calm_pair(tmp_path_factory):
    return finish(slipping(tmp_path_factory.mktemp("calm")), ranks=2)


@pytest.mark.parametrize(
    ("place", "rank"), [("validation", 1), ("mid-epoch", 0), ("mid-epoch", 1), ("on_step", 1), ("on_epoch_end", 0)]
)
@pytest.mark.processes
def test_an_error_on_one_worker_is_saved_by_all(tmp_path, calm_pair, place, rank):
    hit = slipping(tmp_path)
    (marker := tmp_path / f"{place}-{rank}").touch()
    started = launch(hit, ranks=2)
    assert started.wait() == [1, 1] and "walrus" in hit.open().error and f"worker {rank} on" in hit.open().error
    assert hit.open().latest.step == (4 if place == "mid-epoch" else 6)
    marker.unlink()
    assert_same_run(calm_pair, finish(hit, ranks=2))


def test_an_early_stop_outlasts_an_error_in_the_hook_that_follows_it(tmp_path):
    rising = {"validate": {"mode": "max", "patience": 0}, "optimizer": {"use": "torch.optim:SGD", "lr": 0.1}}
    calm, hit = (slipping(tmp_path / name, **rising) for name in "ab")
    (marker := hit.folder / "on_validation-0").touch()
    with pytest.raises(KeyError):
        hit.train()
    marker.unlink()
    assert_same_run(run := calm.train(), hit.train())
    assert (run.status, run.step) == ("stopped_early", 6)


class BeforeBarrier(distrain.Callback):
    def on_step(self, state, loss, applied):
        if state.step == 4:
            slip(Path(state.dir).parent, "barrier", state.rank)
        torch.distributed.barrier()


def be_impatient():
    deferred_errors.PATIENCE_SECONDS = 1


@pytest.mark.processes
def test_an_error_that_leaves_the_others_at_a_barrier_of_the_users_is_saved_and_ends_the_run(tmp_path):
    calm, hit = (project(tmp_path / name, Base, callbacks=[f"{__name__}:BeforeBarrier"]) for name in "ab")
    (marker := hit.folder / "barrier-0").touch()
    started = launch(hit, ranks=2, before=be_impatient)
    assert started.wait() == [1, 1] and "walrus" in started.output and hit.open().latest.step == 4
    marker.unlink()
    torch.testing.assert_close(*(finish(job, ranks=2).weights("latest") for job in (calm, hit)), rtol=0, atol=0)


class Unsavable(distrain.Callback):
    kept = 0

    def on_validation(self, state, metrics):
        self.kept = object()

    def state_dict(self):
        return {"kept": self.kept}


def test_a_callback_whose_state_turns_unsavable_costs_no_training(tmp_path):
    job = project(tmp_path, Base, callbacks=[f"{__name__}:Unsavable"])
    with pytest.raises(distrain.InputError, match=r"Unsavable.state_dict\(\)\['kept'\]"):
        job.train()
    assert job.open().latest.step in (3, 4)


class Exit(distrain.Callback):
    def on_step(self, state, loss, applied):
        if state.step == 2:
            sys.exit(7)


@pytest.mark.processes
def test_a_callback_that_exits_is_saved_too(tmp_path):
    job = project(tmp_path, Base, callbacks=[f"{__name__}:Exit"])
    assert launch(job).wait() == [7] and job.open().latest.step == 2


@pytest.mark.ray
def test_on_ray_the_error_is_shown_once_and_not_retried(tmp_path, calm_pair, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=":")
    hit = slipping(tmp_path)
    (marker := tmp_path / "mid-epoch-1").touch()
    done = hit.run("cluster.workers=2")
    assert done.returncode == 1 and output(done).count("KeyError: 'walrus'") == 1
    assert (hit.open().latest.step, len(hit.open().attempts)) == (4, 1)
    marker.unlink()
    assert_same_run(calm_pair, finish(hit, ranks=2))
