"""Runs on a pretend Ray, whose workers meet faults at chosen calls within distrain."""

import ctypes
import functools
import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import forks
import pytest
import torch
from kit import ROOT, SUPPORT, Project, assert_same_run, fragile, wait_until

import distrain

PACKAGE = str(ROOT / "distrain")
SILENT_SECONDS = 2.0


class Fault(NamedTuple):
    """It comes when worker `rank` makes its `nth` call of the function `at`, or of any, and it comes once.

    `victims` are ranks and "hub", by default that worker. With `after`, calls count once the fault of that place in the
    list has come. `closes` leaves no room for new workers.
    """

    rank: int
    at: str | None = None
    nth: int = 1
    fate: str = "kill"
    victims: tuple = ()
    after: int | None = None
    closes: bool = False


class Tracer:
    """Counts a worker's calls, and brings the faults about."""

    def __init__(self, folder, faults):
        self.folder, self.faults, self.counts, self.rank = folder, dict(enumerate(faults)), [0] * len(faults), None
        self.calls = 0

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return
        name, self.calls = frame.f_code.co_qualname, self.calls + 1
        if name == "Worker.run":
            self.rank = frame.f_locals["order"].rank
            (self.folder / f"pid-{self.rank}").write_text(str(os.getpid()))
        elif name in ("TrainingLoop._after_step", "ActorLink.end"):
            with open(self.folder / f"calls-{self.rank}", "a") as file:
                print(self.calls, file=file)
        for number, fault in self.faults.items():
            if fault.rank == self.rank and fault.at in (None, name) and self.is_armed(fault):
                self.counts[number] += 1
                if self.counts[number] == fault.nth:
                    self.strike(number, fault, frame)

    def is_armed(self, fault):
        return fault.after is None or (self.folder / f"struck-{fault.after}").exists()

    def strike(self, number, fault, frame):
        try:
            with open(self.folder / f"struck-{number}", "x") as file:
                file.writelines(f"{each.f_code.co_qualname}\n" for each, _ in traceback.walk_stack(frame))
        except FileExistsError:
            return
        if fault.closes:
            (self.folder / "no-room").touch()
        if fault.fate == "stick":
            threading.Event().wait()
        elif fault.fate == "hold the GIL":
            ctypes.PyDLL(None).sleep(int(3 * SILENT_SECONDS))
        elif fault.fate == "garble":  # as NCCL leaves an aborted all-reduce: unfinished, and with no error
            reducer = frame.f_locals["self"]
            for parameter in reducer._parameters:
                parameter.grad.neg_()
            reducer._world.fence.close()
        elif fault.fate == "make room":
            (self.folder / "no-room").unlink()
        else:
            for victim in sorted(fault.victims or [self.rank], key=lambda each: each == self.rank):
                pid = int((self.folder / f"pid-{victim}").read_text())
                os.kill(pid, signal.SIGKILL if fault.fate == "kill" else signal.SIGSTOP)


def _prepare_actor(folder, faults, kind):
    _print_to(folder / "actors.log")
    if kind.__name__ == "HubActor":
        (folder / "pid-hub").write_text(str(os.getpid()))
        return
    wait_until(lambda: not (folder / "no-room").exists())
    (folder / f"worker-{os.getpid()}").touch()
    sys.settrace(Tracer(folder, faults))


def _print_to(log):
    sys.stdout.flush()
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _drive_each(jobs, scratch):
    from pretend_ray import PretendRay

    pretend = PretendRay(scratch)
    from distrain.hub import stragglers
    from distrain.ray import training  # noqa: F401
    from distrain.ray.workers import hub_handle, liveness, process_group, running_attempt, worker  # noqa: F401

    liveness.SILENT_SECONDS = hub_handle.SILENT_SECONDS = SILENT_SECONDS
    liveness.ASK_HOST_EVERY, process_group.FORMING_SECONDS = 0.5, 3.0
    stragglers.WINDOW_SECONDS = 0
    running_attempt.UNLIKELY_ROOM_SECONDS = 1.0
    pretend.start()
    for config, faults, overrides in jobs:
        folder, began = Path(config).parent, time.monotonic()
        pretend.prepare = functools.partial(_prepare_actor, folder, faults)
        _print_to(folder / "log")
        try:
            distrain.train(config, overrides)
            error = None
        except distrain.DistrainError as raised:
            error = str(raised)
        (folder / "ended").write_text(json.dumps({"error": error, "seconds": time.monotonic() - began}))
    sys.stdout.flush()
    os._exit(0)


class Case:
    """A project, and the faults that its run on `workers` is to meet."""

    def __init__(self, project, *faults, workers=3, overrides=()):
        self.project, self.faults, self.overrides = project, faults, [f"cluster.workers={workers}", *overrides]
        self.folder = project.folder

    @property
    def error(self):
        return json.loads((self.folder / "ended").read_text())["error"]

    @property
    def run(self):
        assert self.error is None, self.project.log
        assert len(list(self.folder.glob("struck-*"))) == len(self.faults), "a fault never came"
        return self.project.open()

    @property
    def restarts(self):
        return [each["reason"] for each in self.run.attempts[1:] if "in_place" not in each]

    @property
    def processes(self):
        return len(list(self.folder.glob("worker-*")))

    def calls(self, rank):
        """Those after the first step, in a run with no fault."""
        first, *_, last = map(int, (self.folder / f"calls-{rank}").read_text().split())
        return range(first, last)

    def assert_equals(self, unbroken):
        try:
            assert_same(self.run, unbroken)
        except AssertionError as error:
            places = [file.read_text().split()[:6] for file in sorted(self.folder.glob("struck-*"))]
            pytest.fail(f"{self.faults} in {places}\n{self.project.log}\n{error}")


def assert_same(run, unbroken):
    """With the best weights, and the state that a callback writes at the end."""
    assert_same_run(run, unbroken)
    torch.testing.assert_close(run.weights("best"), unbroken.weights("best"), rtol=0, atol=0)
    assert len({Path(each.dir, "outputs/diary.json").read_text() for each in (run, unbroken)}) == 1


def drive(cases, scratch):
    """One after another, from one driver."""
    jobs = [(str(case.project.config), case.faults, case.overrides) for case in cases]
    started = forks.launch(Project(scratch), before=functools.partial(_drive_each, jobs, scratch))
    assert started.wait() == [0], started.output + "".join(case.project.log for case in cases if _has_crashed(case))


def _has_crashed(case):
    return (case.folder / "log").exists() and not (case.folder / "ended").exists()


def _use(name, **arguments):
    return {"use": f"survivors.py:{name}", **arguments}


def project(folder, kind="plain", **config):
    """Most kinds have ten steps. Checkpoints are saved only at validations."""
    callbacks = ["samples.py:Tally", _use("Diary")]
    settings = {"task": {"norm": True}, "checkpoint": {"every": 1000}, "callbacks": callbacks}
    if kind == "turns":
        optimizers = {name: {"use": "torch.optim:Adam", "lr": 0.01, "module": name} for name in ("net", "critic")}
        settings |= {"task": _use("Rivals"), "optimizer": None, "optimizers": optimizers, "ema": 0.9}
    elif kind == "scoring":
        plateau = {"use": "torch.optim.lr_scheduler:ReduceLROnPlateau", "patience": 0, "threshold": 0.5}
        settings |= {
            "callbacks": [*callbacks, _use("Scorer")],
            "validate": {"metric": "score", "mode": "min", "every": 2},
        }
        settings |= {"optimizer": {"use": "torch.optim:SGD", "lr": 0.05}, "lr_scheduler": plateau}
    elif kind == "rollback":
        rows = {"train": {"use": "samples.py:Noisy", "rows": 360}, "valid": {"use": "samples.py:Noisy", "rows": 7}}
        settings |= {"data": rows, "epochs": 1, "accumulate": 1, "callbacks": [_use("Diary"), _use("Wrecker", at=24)]}
    elif kind == "fused":
        rows = {"train": {"use": "samples.py:Noisy", "rows": 480}, "valid": {"use": "samples.py:Noisy", "rows": 7}}
        settings |= {"data": rows, "epochs": 1, "accumulate": 1, "callbacks": [_use("Diary")]}
        settings |= {"optimizer": {"use": "torch.optim:AdamW", "lr": 0.001, "fused": True}}
    elif kind == "sharded":
        settings |= {"task": {}, "shard": True, "callbacks": [_use("Diary")]}
    elif kind == "uneven":
        settings |= {"task": _use("Uneven", slow=1), "epochs": 12, "accumulate": 1, "log": {"every": 1}}
    elif kind == "exact":
        settings |= {"exact": True, "callbacks": [*callbacks, _use("Patient", workers=3, after=7)]}
    built = fragile(folder, **settings | config)
    shutil.copy(SUPPORT / "survivors.py", built.folder)
    return built
