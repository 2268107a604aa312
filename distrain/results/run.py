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
from distrain.runs.status import RunStatus
from distrain.storage import Location

if TYPE_CHECKING:
    import torch


class Run:
    """What a run's folder held when it was opened.

    `status` is running, finished, stopped_early, interrupted or failed. `step` counts the steps taken, and `epoch`
    is that of the last one, from 0. `best` and `latest` are checkpoints, with `step`, `value` and `path`.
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
        self.progress: dict[str, Any] = status.progress
        self.sources = status.sources
        self.changes: list[dict[str, Any]] = metadata.changes
        self.attempts: list[dict[str, Any]] = metadata.attempts
        self.metric: str = metadata.metric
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
        return stored_config(self._folder, self.metadata)[0]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return list(journal.read(self._folder, layout.METRICS))

    @cached_property
    def history(self) -> pa.Table:
        """One row for each record: phase, set, summary, step and epoch, then a column for each metric and timing."""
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
        """Alarms, rollbacks and warnings, in order."""
        return list(journal.read(self._folder, layout.EVENTS))

    def ranking(self) -> list[dict[str, Any]]:
        """The watched set's validations as {step, epoch, value}, best first: item n - 1 is the nth best."""
        lines = watched(self.records)
        scores = [{"step": x["step"], "epoch": x["epoch"], "value": x["metrics"].get(self.metric)} for x in lines]
        return ranked(scores, lambda score: score["value"], self.metadata.mode)

    def choose(self, which: Which = None, average: int | None = None) -> ChosenWeights:
        """`which` is best, latest or a step: by default the best, or the latest if no validation has given a score.

        `average` asks for the mean of that many of the best checkpoints.
        """
        return choose(self, self._aside, which, average)

    def checkpoint(self, which: Which = None) -> Checkpoint:
        return self.choose(which).checkpoint

    def weights(self, which: Which = None, *, average: int | None = None) -> "dict[str, torch.Tensor]":
        """The task's `state_dict`."""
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
        """The task in eval mode, with its weights. This imports its code.

        If the run was opened from its folder, pass as `use` a task that was given as an object, which is copied, or
        a class that is in no file. Pass any `arguments` that were Python objects, or are secrets which you cannot read.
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
        """Write the `state_dict` of the task, or of one `module` in it, as safetensors.

        If `out` is a folder, or text that ends with a slash, it gets what the task's own `export` writes, or else the
        module's `model.safetensors`. Returns the checkpoint used, or the best of those averaged.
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
        """What `show --json` prints. Paths are relative to the run's folder."""

        def path(checkpoint: Checkpoint) -> str:
            return f"{layout.CHECKPOINTS}/{checkpoint.folder.name}"

        counts = ("status", "reason", "step", "steps", "epoch", "updates", "skipped", "rollbacks", "metric")
        return {name: getattr(self, name) for name in counts} | {
            "best": self.best and {"step": self.best.step, "value": self.best.value, "path": path(self.best)},
            "latest": self.latest and {"step": self.latest.step, "path": path(self.latest)},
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
