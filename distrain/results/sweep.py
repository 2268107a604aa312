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
from distrain.storage import Location

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep. `run` is None until it has begun. `value` and `best_step` are of its best validation.

    `params` are the values that gave that validation, which under PBT may since have been replaced.
    """

    name: str
    params: dict[str, Any]
    run: Run | None
    error: str | None = None

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        return self.run.status if self.run else "pending"

    @property
    def reason(self) -> str:
        if self.error:
            return self.error.partition("\n")[0]
        return self.run.reason if self.run else ""

    @property
    def value(self) -> float | None:
        return self.run.best.value if self.run and self.run.best else None

    @property
    def best_step(self) -> int | None:
        return self.run.best.step if self.run and self.run.best else None

    def summary(self, metric: str) -> dict[str, Any]:
        """What `show --json` prints of it: a run's fields, even if it has no run. Paths are relative to its `dir`."""
        blank: dict[str, Any] = {"step": 0, "steps": None, "epoch": 0, "updates": 0, "skipped": 0, "rollbacks": 0}
        blank |= {"metric": metric, "best": None, "latest": None, "progress": {}, "sources": {}}
        blank |= {"changes": [], "attempts": []}
        return (self.run.summary() if self.run else blank) | {
            "status": self.status,
            "reason": self.reason,
            "error": self.error or (self.run.error if self.run else None),
            "dir": f"{layout.TRIALS}/{self.name}",
            "params": self.params,
        }


class Sweep:
    """What a sweep's folder held when it was opened. `best` is the trial with the best validation of all.

    `changes` are those of its settings and its code between starts, each with the `trials` that came before it.
    """

    def __init__(self, folder: Location, metadata: SweepMetadata) -> None:
        self.dir = str(folder)
        register_secrets(folder)
        gone = metadata.status == "running" and not lease.is_held(folder)
        if gone:  # it may have ended well since `metadata` was read
            metadata = SweepMetadata.read(folder) or metadata
        self.status: str = "interrupted" if gone and metadata.status == "running" else metadata.status
        self.reason: str = redact(metadata.reason)
        self.metric: str = metadata.metric
        self.mode: str = metadata.mode
        self.seconds: float = metadata.seconds
        self.changes: list[dict[str, Any]] = metadata.changes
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
        """One row for each trial: name, status, value, best_step and step, then a column for each searched key."""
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
        if not self.best or not self.best.run:
            raise InputError(f"{self.dir} has no best trial, as no validation has given a score yet")
        return self.best.run

    def choose(self, which: Which = None, average: int | None = None) -> ChosenWeights:
        return self.best_run().choose(which, average)

    def weights(self, which: Which = None, *, average: int | None = None) -> "dict[str, torch.Tensor]":
        return self.best_run().weights(which, average=average)

    def task(self, which: Which = None, *, average: int | None = None, use: Any = None, **arguments: Any) -> Any:
        return self.best_run().task(which, average=average, use=use, **arguments)

    def export(
        self, out: str | os.PathLike[str], which: Which = None, *, average: int | None = None, module: str | None = None
    ) -> Checkpoint:
        return self.best_run().export(out, which, average=average, module=module)

    def summary(self) -> dict[str, Any]:
        """What `show --json` prints."""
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
