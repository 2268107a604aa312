"""Whether a user's task keeps the Split and Resume promises, found by running a few steps of it in this process."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from distrain import data, layout
from distrain.checking.finding import Finding
from distrain.checking.resume import Afresh, check_resume
from distrain.checking.split import check_split
from distrain.config.formulas import with_derived
from distrain.config.references import Use
from distrain.config.sections.run import Config, Validate
from distrain.config.throwaway import for_throwaway_run
from distrain.data.loading.functions import building
from distrain.engine.metrics.loss_outputs import LossOutputs
from distrain.engine.metrics.torchmetrics import TorchMetrics
from distrain.engine.model.forward import Forward, validation_context
from distrain.engine.model.model import build_task
from distrain.engine.model.object_snapshot import ObjectSnapshot
from distrain.engine.parallel.world import World
from distrain.errors import InputError, suggest
from distrain.launch import preflight
from distrain.launch.in_process import pick_device
from distrain.schedule.plan import MicroBatch
from distrain.storage import Location

MIN_ROWS, MAX_ROWS = 4, 16


def check(config: Config, base: str) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="distrain-check-") as scratch, building(config.seed):
        rows = _rows_to_try(config)
        config = preflight.check(replace(for_throwaway_run(config, scratch), compile=False))
        if data.needs_ray(config):
            raise InputError("data: `check` runs without Ray; for it, give a sample as data.train=FILE data.valid=FILE")
        cache, device = Location(scratch) / layout.PREPARED, pick_device(config.cluster)
        data.prepare(config, cache)
        afresh = _snapshots_of_given_objects(config)
        with afresh():
            _try_validation(config, cache, device, rows)
        scheduler = config.lr_scheduler if config.lr_scheduler and config.lr_scheduler.every != "validation" else None
        config = replace(config, data=replace(config.data, valid=None, loaders=0, drop_last=False), validate=Validate())
        config = replace(config, batch_size=rows, micro_batch_size=rows, accumulate=1, lr_scheduler=scheduler)
        data.prepare(config, cache)
        with afresh():
            split = check_split(config, cache, device)
        return [split, check_resume(config, base, cache, device, afresh)]


def _rows_to_try(config: Config) -> int:
    """No more than are known to fit, which under a budget is not known."""
    if not isinstance(config.batch_size, int):
        return MIN_ROWS
    fitting = config.micro_batch_size if isinstance(config.micro_batch_size, int) else MAX_ROWS
    return max(min(config.batch_size, fitting, MAX_ROWS), MIN_ROWS)


def _snapshots_of_given_objects(config: Config) -> Afresh:
    """A model that is passed as an argument would be trained by the check, and each try would start from the last."""

    def objects(*uses: Use) -> list[Any]:
        return [each for use in uses for each in (use.load(), use.args)]

    loading = [*(getattr(each, "origin", each) for each in config.data.sources.values()), *config.data.functions]
    learning = ObjectSnapshot(*objects(config.task, *config.callbacks, *config.optimizer_makers))
    data_objects = ObjectSnapshot(*objects(*(each for each in loading if isinstance(each, Use))), lazy=True)

    @contextlib.contextmanager
    def afresh() -> Iterator[None]:
        with learning.restored(), data_objects.restored():
            yield

    return afresh


def _try_validation(config: Config, cache: Location, device: torch.device, rows: int) -> None:
    """A mistake here would otherwise show only after an epoch."""
    for source in list(data.open_valid(config, cache).values())[:1]:
        task, where = build_task(config, device).to(device).eval(), MicroBatch(-1, 0, -1, 0, min(rows, source.rows))
        outputs, [batch] = LossOutputs(config.task.name), source.read([where])
        with torch.no_grad():
            Forward(task, config, device).alone(batch, where, validation_context(config), outputs)
            totals = outputs.drain()
            TorchMetrics(task).add_to(totals, outputs.torchmetrics, World(device))
        found, metric = with_derived(totals.means(), config.derived), config.validate.metric
        if metric not in found:
            raise InputError(f"validate.metric: a validation batch gives no {metric}; {suggest(metric, found)}")
