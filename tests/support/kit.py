"""Drives distrain as a user would: in this process where that will do, or through the command."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

import distrain

SUPPORT = Path(__file__).resolve().parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
COMMAND = [sys.executable, "-m", "distrain"]
SGD = {"use": "torch.optim:SGD", "lr": 0.05, "momentum": 0.9}


def vectors(name):
    return json.loads((TESTS / "vectors" / f"{name}.json").read_text())


def cli(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def output(done):
    return done.stdout + done.stderr


def succeeded(done):
    assert done.returncode == 0, output(done)[-4000:]
    return done


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


def living(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def running(word, processes):
    """Those with `word` in their command line. Any of them may be ending just now."""
    found = []
    for process in living(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *place]


class Project:
    """A user's folder with samples.py and run.yaml. Its run goes into `out`, and by default needs no Ray."""

    def __init__(self, folder, **config):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.dir, self.config = self.folder / "out", self.folder / "run.yaml"
        shutil.copy(SUPPORT / "samples.py", self.folder)
        defaults = {"dir": "out", "optimizer": SGD, "cluster": {"workers": 0, "gpus": 0}}
        self.config.write_text(yaml.safe_dump(defaults | config, sort_keys=False))

    def table(self, name="t.parquet", **columns):
        pq.write_table(pa.table(columns), self.folder / name)
        return self

    def train(self, *overrides):
        return distrain.train(self.config, overrides)

    def command(self, *overrides, ranks=0, verb="train"):
        start = [*torchrun(ranks), "-m", "distrain"] if ranks else COMMAND
        return [*start, verb, str(self.config), *overrides]

    def run(self, *overrides, **how):
        return subprocess.run(self.command(*overrides, **how), capture_output=True, text=True)

    def start(self, *overrides, **how):
        """In a process group of its own; `log` has what it prints."""
        with open(self.folder / "log", "w") as log:
            return subprocess.Popen(self.command(*overrides, **how), stdout=log, stderr=log, start_new_session=True)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def open(self):
        return distrain.open(self.dir)

    def skips(self):
        return json.loads((self.dir / "skip_batches.json").read_text())


def series(run, name="loss", phase="train"):
    lines = [line for line in run.records if line["phase"] == phase and not line.get("summary")]
    return [(line["step"], line["metrics"][name]) for line in lines]


def assert_same_run(a, b):
    """Bit for bit, but for timings."""
    torch.testing.assert_close(a.weights("latest"), b.weights("latest"), rtol=0, atol=0, equal_nan=True)
    timeless = [[{k: v for k, v in line.items() if k != "time"} for line in run.records] for run in (a, b)]
    assert timeless[0] and timeless[0] == timeless[1]
    facts = [(run.status, run.step, run.updates, run.skipped, run.events) for run in (a, b)]
    assert facts[0] == facts[1]
    assert (a.best and (a.best.step, a.best.value)) == (b.best and (b.best.step, b.best.value))


def fragile(folder, task=(), **config):
    """Ten steps: 36 rows in 3, 3, 2 and 2 steps, with all the kinds of state that a resume must carry over."""
    settings = {
        "task": {"use": "samples.py:Fragile", "notes": ".", **dict(task)},
        "data": {"train": {"use": "samples.py:Noisy", "rows": 36}, "valid": {"use": "samples.py:Noisy", "rows": 7}},
        "epochs": 4,
        "batch_size": 12,
        "micro_batch_size": 4,
        "accumulate": {2: 2},
        "seed": 5,
        "optimizer": {"use": "torch.optim:AdamW", "lr": {"cosine": [0.02, 0.002], "warmup": 2}},
        "callbacks": ["samples.py:Tally"],
        "log": {"every": 4},
        "checkpoint": {"every": 1},
    }
    return Project(folder, **settings | config)


def seen(project):
    """The row ids of each training step, as often as they were computed."""
    steps = {}
    for line in (project.folder / "seen").read_text().splitlines():
        step, *rows = line.split()
        if step.isdecimal():
            steps.setdefault(int(step), []).extend(map(int, rows))
    return {step: sorted(rows) for step, rows in steps.items()}
