"""A run, read back from its folder."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.config.loading import with_given
from distrain.config.objects.given import DESCRIPTION, with_objects_marked
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.metrics.ranking import ranked, watched
from distrain.redaction import redact
from distrain.results.choice import ChosenWeights, Which, choose
from distrain.runs import exploit, journal, lease
from distrain.runs.config_file import register_secrets, stored_config
from distrain.runs.metadata import RunMetadata
from distrain.runs.status import RunStatus, SlowWorker
from distrain.storage import Location

if TYPE_CHECKING:
    import torch


class Run:
    """The results of a run, as `train` and `open` return them.

    It does not follow a run that is still training: open the folder again for newer results.
    """

    dir: str
    """The run's folder."""
    status: str
    """`running`, `finished`, `stopped_early`, `interrupted` or `failed`."""
    reason: str
    """Why it stopped early, was interrupted or failed."""
    error: str | None
    """The text of `error.txt`, if the run failed."""
    step: int
    """The number of steps taken."""
    steps: int | None
    """The number of steps in the whole run, once that is known."""
    epoch: int
    """The epoch of the last step, counting from 0."""
    updates: int
    """The number of steps whose update was applied, summed over the optimizers."""
    skipped: int
    """The number of steps whose update was skipped, summed over the optimizers."""
    rollbacks: int
    """How often the spike guard went back to earlier weights."""
    seconds: float
    """The training time, summed over restarts."""
    time_spent: dict[str, float]
    """Seconds of `training`, waiting for `data`, `validating`, `saving`, `starting`, `healing`, and work `redone`."""
    slow_worker: SlowWorker | None
    """The `rank` and `host` of a worker that is steadily slower than the rest, and how many `times` slower."""
    metric: str
    """The metric that ranks checkpoints: the config's `validate.metric`."""
    checkpoints: list[Checkpoint]
    """The kept checkpoints, oldest first."""
    best: Checkpoint | None
    """The checkpoint with the best score, if any validation has given one."""
    latest: Checkpoint | None
    """The newest checkpoint, if there is one."""
    progress: dict[str, Any]
    """Counters of epochs, batches and updates, as `progress[event][scope][stage]`."""
    sources: dict[str, dict[str, float]]
    """For each source of a mixture: the `rows` that it holds, how many were `drawn`, and the `passes` that makes."""
    changes: list[dict[str, Any]]
    """What was changed on resume, each with `step`, `key`, `old` and `new`. Edited code has the key `code`."""
    attempts: list[dict[str, Any]]
    """Each start of the workers, with its `step`, its number of `workers`, when it `started`, and its `reason`.

    One that kept the survivors' state also has `in_place`.
    """

    def __init__(self, folder: Location, metadata: RunMetadata) -> None:
        self._folder, self.metadata = folder, metadata
        is_live = lease.is_held(folder)  # first: a run that ends now writes its status before it lets go
        status = RunStatus.read(folder)
        self.dir = str(folder)
        self.given: dict[str, Any] = {}  # the classes and objects that `train` had, if that is what returned this
        error = folder / layout.ERROR
        self.error = error.read().decode(errors="replace") if error.exists() else None
        if self.error:
            register_secrets(folder)  # the error of an older run may quote them
            self.error = redact(self.error)
        self.status = status.status
        if self.status == "running" and not is_live:
            self.status = "failed" if self.error else "interrupted"
        self.reason = redact(status.reason) if self.error else status.reason
        self.steps, self.step, self.epoch = status.steps, status.step, status.epoch
        self.updates, self.skipped, self.rollbacks = status.updates, status.skipped, status.rollbacks
        self.seconds = status.seconds
        self.time_spent = status.spent.with_training(status.seconds)
        self.slow_worker = status.slow
        self.progress = status.progress
        self.sources = status.sources
        self.changes = metadata.changes
        self.attempts = metadata.attempts
        self.metric = metadata.metric
        self.checkpoints = store.committed(folder)
        self.latest = self.checkpoints[-1] if self.checkpoints else None
        self._aside = exploit.set_aside(folder)
        self.best = next(iter(store.best([*self.checkpoints, *self._aside], metadata.mode)), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"given": {}}  # they need not be picklable

    def __repr__(self) -> str:
        return f"Run({self.dir!r}, status={self.status!r}, step={self.step}, best={self.best})"

    @cached_property
    def config(self) -> Config:
        """The config that is stored with the run, with its overrides and defaults filled in."""
        return stored_config(self._folder, self.metadata)[0]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, as dicts."""
        return list(journal.read(self._folder, layout.METRICS))

    @cached_property
    def history(self) -> pa.Table:
        """The logged metrics as an Arrow table, with a row for each line of `metrics.jsonl`.

        The columns are `phase`, `set`, `summary`, `step` and `epoch`, and then one for each metric and timing. A value
        that is absent or was not finite is null.
        """
        kinds = {"phase": pa.string(), "set": pa.string(), "summary": pa.bool_(), "step": pa.int64()}
        kinds["epoch"] = pa.int64()
        records: list[dict[str, Any]] = [{"summary": False} | record for record in self.records]
        columns = {name: pa.array([record.get(name) for record in records], kind) for name, kind in kinds.items()}
        for part in ("metrics", "time", "totals"):
            for name in dict.fromkeys(name for record in records for name in record.get(part, ())):
                values = pa.array([record.get(part, {}).get(name) for record in records], pa.float64())
                columns[f"{part}/{name}" if name in columns else name] = values
        return pa.table(columns)

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        """The lines of `events.jsonl`, as dicts: alarms, rollbacks and warnings, in order."""
        return list(journal.read(self._folder, layout.EVENTS))

    def ranking(self) -> list[dict[str, Any]]:
        """The validations of the first validation set, best first, each with `step`, `epoch` and `value`."""
        lines = watched(self.records)
        scores = [{"step": x["step"], "epoch": x["epoch"], "value": x["metrics"].get(self.metric)} for x in lines]
        return ranked(scores, lambda score: score["value"], self.metadata.mode)

    def choose(self, which: Which = None, average: int | None = None) -> ChosenWeights:
        """`which` is best, latest or a step: by default the best, or the latest if no validation has given a score.

        `average` asks for the mean of that many of the best checkpoints.
        """
        return choose(self, self._aside, which, average)

    def checkpoint(self, which: Which = None) -> Checkpoint:
        """The kept checkpoint that `which` names."""
        return self.choose(which).checkpoint

    def weights(self, which: Which = None, *, average: int | None = None) -> "dict[str, torch.Tensor]":
        """The task's `state_dict` from a checkpoint, on the CPU. It imports none of the run's code.

        `average` gives the mean of that many of the best checkpoints, here and in `task` and `export`.
        """
        from distrain.checkpoint.serialization import unpack

        return dict(unpack(self.choose(which, average).load()))

    def task(
        self,
        which: Which = None,
        *,
        average: int | None = None,
        use: Any = None,
        **arguments: Any,
    ) -> Any:
        """Build the task, load a checkpoint's weights into it, and return it in eval mode. This imports its code.

        A folder stores no Python objects, so a run that came from `open` may need them again:

        - `use`: the task, if it was given as an object or as a class that is in no file, such as a notebook's. An
          object is copied.
        - `arguments`: those of the task's arguments that were Python objects, or are secrets that you cannot read.
        """
        from distrain.checkpoint.weights import load_into

        reference = with_given(self.config, self.given).task
        if use is not None:
            reference = reference.of(with_objects_marked(use, "task"))
        is_in_no_file = isinstance(reference.use, str) and ("__main__:" in reference.use or "<" in reference.use)
        if is_in_no_file and DESCRIPTION not in reference.args:
            raise InputError(f"{reference.name} was given as a class, not in a file; pass it again: task(use=...)")
        chosen = self.choose(which, average)
        built = replace(reference, args=reference.args | arguments).build()
        load_into(built, chosen.open(), chosen.checkpoint.path)
        return built.eval()

    def export(
        self, out: str | os.PathLike[str], which: Which = None, *, average: int | None = None, module: str | None = None
    ) -> Checkpoint:
        """Write a checkpoint's weights for other programs, as `distrain export` does.

        - `out`: a safetensors file, which gets the task's `state_dict`. If it is a folder, or text that ends with a
          slash, it gets what the task's own `export` writes.
        - `module`: write only this submodule of the task, with names relative to it. In a folder, the file is
          `model.safetensors`.

        Returns the checkpoint that was used, or the best of those averaged.
        """
        from distrain.checkpoint.export import part_of, write_safetensors
        from distrain.checkpoint.export_folder import names_a_folder, write_folder
        from distrain.checkpoint.file_backed import large_tensors_in_files

        chosen = self.choose(which, average)

        def write_weights(file: Location) -> None:
            weights = chosen.open()
            write_safetensors(part_of(weights, module) if module else weights, file, chosen.checkpoint.step)

        def let_the_task_write(folder: Path) -> None:
            with large_tensors_in_files(bool(self.config.shard)):
                task = self.task(which, average=average)
            task.export(folder)

        if not names_a_folder(out):
            write_weights(Location.given(out))
        elif module:
            write_folder(Location.given(out), lambda folder: write_weights(Location(str(folder)) / "model.safetensors"))
        else:
            write_folder(Location.given(out), let_the_task_write)
        return chosen.checkpoint

    def summary(self) -> dict[str, Any]:
        """What `distrain show --json` prints: the status, the counts, `best`, `latest` and more, as plain values.

        Its paths are relative to the run's folder.
        """

        def path(checkpoint: Checkpoint) -> str:
            return f"{layout.CHECKPOINTS}/{checkpoint.folder.name}"

        counts = ("status", "reason", "step", "steps", "epoch", "updates", "skipped", "rollbacks", "metric")
        return {name: getattr(self, name) for name in counts} | {
            "best": self.best and {"step": self.best.step, "value": self.best.value, "path": path(self.best)},
            "latest": self.latest and {"step": self.latest.step, "path": path(self.latest)},
            "seconds": self.time_spent,
            "slow_worker": self.slow_worker and self.slow_worker._asdict(),
            "progress": self.progress,
            "sources": self.sources,
            "changes": self.changes,
            "attempts": self.attempts,
            "error": self.error,
        }


def open_run(folder: Location) -> Run:
    metadata = RunMetadata.read(folder)
    if metadata is None:
        problem = f"it has no {layout.METADATA}" if folder.exists() else "there is no such folder"
        raise InputError(f"{folder} is not a run: {problem}")
    return Run(folder, metadata)
