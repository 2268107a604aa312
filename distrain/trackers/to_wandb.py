"""Weights & Biases, online or offline as its own settings say."""

import contextlib
import glob
import os
import shutil

import wandb

from distrain.trackers.client import LoggedValues, TrackedRun

# W&B takes each of its own steps once and in rising order, and a run may be cut between two lines of one step. So
# each line gets a W&B step to itself, which is the same in every attempt, and charts are drawn against `step`.
LINES_PER_STEP = 1000


class Client:
    def __init__(self, tracked: TrackedRun) -> None:
        with contextlib.suppress(Exception):
            wandb.teardown()  # after a failure, W&B's background process may be dead
        name = tracked.notes["id"]
        self._run = wandb.init(
            id=name,
            resume="allow",
            project=tracked.project("WANDB_PROJECT"),
            name=os.environ.get("WANDB_NAME") or tracked.name,
            group=os.environ.get("WANDB_RUN_GROUP") or tracked.sweep,
            dir=os.environ.get("WANDB_DIR") or (tracked.folder.path if tracked.folder.local else None),
            # What W&B would gather by itself describes this process, and not the workers.
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, save_code=False),
        )
        self._run.config.update(tracked.config, allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._wanted_from = self._run.step
        self._place = 0
        if self._run.offline:
            # wandb 0.32 cannot resume offline. This recording gets the whole history, and replaces the earlier ones.
            recording = os.path.dirname(self._run.dir)
            for other in glob.glob(f"{glob.escape(os.path.dirname(recording))}/offline-run-*-{name}*"):
                if not os.path.samefile(other, recording):
                    shutil.rmtree(other)

    def send(self, batch: list[LoggedValues]) -> None:
        for logged in batch:
            self._place = max(self._place + 1, logged.step * LINES_PER_STEP)
            if self._place >= self._wanted_from:
                where = {"step": logged.step, "epoch": logged.line["epoch"]}
                self._run.log(logged.flat | where, step=self._place, commit=True)

    def close(self, status: str) -> None:
        self._run.finish(exit_code={"finished": 0, "failed": 1, "interrupted": 255}[status])
        wandb.teardown()
