"""A sweep, read back from its folder."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from distrain import layout
from distrain.checkpoint.store import Checkpoint
from distrain.errors import InputError
from distrain.metrics.ranking import ranked
from distrain.redaction import redact, redacted
from distrain.results.choice import ChosenWeights, Which
from distrain.results.run import Run
from distrain.runs import lease
from distrain.runs.config_file import register_secrets
from distrain.runs.metadata import RunMetadata, SweepMetadata, TrialRecord
from distrain.runs.time_spent import TimeSpent
from distrain.storage import Location

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep."""

    name: str
    """Its number as text, such as `005`, which is also its folder's name under `trials/`."""
    params: dict[str, Any]
    """Its values of the searched settings, by dotted key. Under PBT, those that gave its best validation."""
    run: Run | None
    """Its results as an ordinary run, or `None` until it has begun."""
    error: str | None = None
    """Why it failed, if that was before it had a run. Otherwise, see `run.error`."""

    @property
    def status(self) -> str:
        """The status of its run, or `pending` until it has begun."""
        if self.error:
            return "failed"
        return self.run.status if self.run else "pending"

    @property
    def reason(self) -> str:
        """Why it stopped early, was interrupted or failed."""
        if self.error:
            return self.error.partition("\n")[0]
        return self.run.reason if self.run else ""

    @property
    def value(self) -> float | None:
        """Its best validation score, if it has one."""
        return self.run.best.value if self.run and self.run.best else None

    @property
    def best_step(self) -> int | None:
        """The step of that validation."""
        return self.run.best.step if self.run and self.run.best else None

    def summary(self, metric: str) -> dict[str, Any]:
        """What `show --json` prints of it: a run's fields, even if it has no run. Paths are relative to its `dir`."""
        blank: dict[str, Any] = {"step": 0, "steps": None, "epoch": 0, "updates": 0, "skipped": 0, "rollbacks": 0}
        blank |= {"metric": metric, "best": None, "latest": None, "progress": {}, "sources": {}}
        blank |= {"seconds": TimeSpent().with_training(0), "slow_worker": None, "changes": [], "attempts": []}
        return (self.run.summary() if self.run else blank) | {
            "status": self.status,
            "reason": self.reason,
            "error": self.error or (self.run.error if self.run else None),
            "dir": f"{layout.TRIALS}/{self.name}",
            "params": self.params,
        }


class Sweep:
    """The results of a sweep, as `tune` and `open` return them.

    It does not follow a sweep that is still running: open the folder again for newer results.
    """

    dir: str
    """The sweep's folder."""
    status: str
    """`running`, `finished`, `interrupted` or `failed`."""
    reason: str
    """Why it ended, if that was not after its last trial."""
    metric: str
    """The metric that ranks the trials: the config's `validate.metric`."""
    mode: str
    """`min` if a lower value of that metric is better, or else `max`."""
    seconds: float
    """The time spent, summed over restarts."""
    keys: list[str]
    """The dotted keys of the searched settings."""
    best: Trial | None
    """The trial with the best validation of all, if any has a score."""
    changes: list[dict[str, Any]]
    """The changes of its settings and its code between starts, each with the `trials` that came before it."""

    def __init__(self, folder: Location, metadata: SweepMetadata) -> None:
        self.dir = str(folder)
        register_secrets(folder)
        gone = metadata.status == "running" and not lease.is_held(folder)
        if gone:  # it may have ended well since `metadata` was read
            metadata = SweepMetadata.read(folder) or metadata
        self.status = "interrupted" if gone and metadata.status == "running" else metadata.status
        self.reason = redact(metadata.reason)
        self.metric = metadata.metric
        self.mode = metadata.mode
        self.seconds = metadata.seconds
        self.changes = metadata.changes
        self._trials = [self._open(folder / layout.TRIALS / record.name, record) for record in metadata.trials]
        self.keys = list(dict.fromkeys([*metadata.keys, *(key for trial in self._trials for key in trial.params)]))
        self.best = next((trial for trial in self.ranking() if trial.value is not None), None)

    @staticmethod
    def _open(folder: Location, record: TrialRecord) -> Trial:
        metadata = RunMetadata.read(folder)
        run = Run(folder, metadata) if metadata else None
        params = record.params
        if run and run.best:  # one that was set aside is of no step in the run's present history
            params = run.best.manifest.params or record.params_at(run.best.step)
        return Trial(record.name, redacted(params, arguments=True), run, record.error and redact(record.error))

    def __repr__(self) -> str:
        return f"Sweep({self.dir!r}, status={self.status!r}, trials={len(self._trials)})"

    def ranking(self) -> list[Trial]:
        """All trials, best first. Those with no score come last."""
        return ranked(self._trials, lambda trial: trial.value, self.mode)

    @cached_property
    def trials(self) -> pa.Table:
        """The trials as an Arrow table, with a row for each.

        The columns are `name`, `status`, `value`, `best_step` and `step`, and then one for each searched key.
        """
        trials = self._trials
        columns = {
            "name": pa.array([trial.name for trial in trials], pa.string()),
            "status": pa.array([trial.status for trial in trials], pa.string()),
            "value": pa.array([trial.value for trial in trials], pa.float64()),
            "best_step": pa.array([trial.best_step for trial in trials], pa.int64()),
            "step": pa.array([trial.run.step if trial.run else 0 for trial in trials], pa.int64()),
        }
        return pa.table(columns | {key: _column([trial.params.get(key) for trial in trials]) for key in self.keys})

    @property
    def given(self) -> dict[str, Any]:
        return next((trial.run.given for trial in self._trials if trial.run), {})

    def keep_given(self, given: dict[str, Any]) -> None:
        """The classes and objects that `tune` had, for each trial's run."""
        for trial in self._trials:
            if trial.run:
                trial.run.given = given

    def best_run(self) -> Run:
        """The best trial's run. It raises `InputError` if no trial has a score yet."""
        if not self.best or not self.best.run:
            raise InputError(f"{self.dir} has no best trial, as no validation has given a score yet")
        return self.best.run

    def choose(self, which: Which = None, average: int | None = None) -> ChosenWeights:
        return self.best_run().choose(which, average)

    def weights(self, which: Which = None, *, average: int | None = None) -> "dict[str, torch.Tensor]":
        """`Run.weights` of the best trial."""
        return self.best_run().weights(which, average=average)

    def task(self, which: Which = None, *, average: int | None = None, use: Any = None, **arguments: Any) -> Any:
        """`Run.task` of the best trial."""
        return self.best_run().task(which, average=average, use=use, **arguments)

    def export(
        self, out: str | os.PathLike[str], which: Which = None, *, average: int | None = None, module: str | None = None
    ) -> Checkpoint:
        """`Run.export` of the best trial."""
        return self.best_run().export(out, which, average=average, module=module)

    def summary(self) -> dict[str, Any]:
        """What `distrain show --json` prints."""
        best = self.best
        return {
            "status": self.status,
            "reason": self.reason,
            "metric": self.metric,
            "changes": self.changes,
            "trials": [trial.summary(self.metric) for trial in self._trials],
            "best": best
            and {
                "dir": f"{layout.TRIALS}/{best.name}",
                "params": best.params,
                "step": best.best_step,
                "value": best.value,
            },
        }


def named(trials: list[str]) -> str:
    """A phrase for some trials, such as `trials 000, 001`."""
    noun = "trials" if len(trials) > 1 else "trial"
    more = f" and {len(trials) - 8} more" if len(trials) > 8 else ""
    return f"{noun} {', '.join(trials[:8])}{more}"


def _column(values: list[Any]) -> pa.Array:
    """An Arrow column. Values of mixed or nested kinds become JSON text."""
    kinds = {type(value) for value in values if value is not None}
    uniform = kinds <= {int, float} or kinds in ({str}, {bool})
    return pa.array(values if uniform else [json.dumps(value) for value in values])
