"""A checkpoint's metrics on any data: launches the evaluation job, with a scratch folder for its prepared data."""

import os
import tempfile
import uuid
from dataclasses import replace
from typing import Any

from distrain import layout
from distrain.config.sections.run import Config
from distrain.config.throwaway import for_throwaway_run
from distrain.errors import InputError
from distrain.launch import torchrun, training
from distrain.launch.trained import one_row, open_trained
from distrain.results.choice import Which
from distrain.results.run import Run
from distrain.storage import Location


def evaluate(
    run: Run, overrides: dict[str, Any], which: Which, average: int | None, on_ray: training.Launcher
) -> dict[str, Any]:
    """With `init_from` among the overrides, those weights stand in for the checkpoint's."""
    trained = open_trained(run, overrides, which, average)
    config, where = trained.config, trained.where
    if isinstance(config.data.valid, float) and "data.valid" not in overrides:
        cache = _prepared_data_of(Location.given(run.dir), config)
        where = where._replace(held_out=run.metadata.data.get("data.valid"), cache=cache)
    config = _for_validation(config)
    scratch = Location(str(config.dir))
    try:
        outcome = trained.launch(config, where, scratch, on_ray)
    finally:
        if torchrun.is_first():
            scratch.remove()
    return dict(outcome.metrics or {})


def _prepared_data_of(run: Location, config: Config) -> Location | None:
    """The run's own, or its sweep's, if finding its held-out rows would mean mapping or packing all its data again."""
    if not any(data.map or data.pack for data in config.data.in_force.values()):
        return None
    caches = [run / layout.PREPARED, Location(str(run).rsplit("/", 2)[0]) / layout.PREPARED]
    return next((each for each in caches if each.exists() and (not each.local or os.access(each.path, os.W_OK))), None)


def _for_validation(config: Config) -> Config:
    if not config.data.valid:
        raise InputError(f"{config.dir} was trained with no data.valid; say what to evaluate on, with --data")
    shared, alone = Location(str(config.dir)), config.cluster.workers == 0 and not torchrun.is_active()
    name = f"distrain-eval-{os.environ['MASTER_PORT'] if torchrun.is_active() else uuid.uuid4().hex[:8]}"
    folder = (Location(tempfile.gettempdir()) if alone else shared) / name
    data = config.data
    if data.valid and not isinstance(data.valid, float):  # then the training data need not be within reach
        first = next(iter(data.valid.values())) if isinstance(data.valid, dict) else data.valid
        if not isinstance(config.batch_size, int):  # a training row may not be over the budget, as these may
            first = one_row(folder, config.batch_size.of)
        data = replace(data, train=first, weights=None, group_by_length=None, exclude=None)
    # A checkpoint's weights are the averaged ones already.
    config = replace(for_throwaway_run(config, str(folder)), ema=None)
    return replace(config, data=replace(data, drop_last=False), callbacks=[])
