"""A checkpoint's metrics on any data: launches the evaluation job, with a scratch folder for its prepared data."""

import os
import tempfile
import uuid
from dataclasses import replace
from typing import Any

from distrain import layout
from distrain.config.loading import storable
from distrain.config.schema import is_within
from distrain.config.sections.run import Config, Validate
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
    called = _callbacks_to_call(run, config, overrides)
    if not trained.other_weights:
        where = where._replace(checkpoint=trained.chosen.checkpoint, callback_states=_with_state(run, config, called))
    config = replace(_for_validation(config), callbacks=[config.callbacks[number] for number in called])
    if _gives_callbacks(overrides) and "validate.metric" not in overrides:
        config = replace(config, validate=Validate())  # the run's own metric may have come from another callback
    scratch = Location(str(config.dir))
    try:
        outcome = trained.launch(config, where, scratch, on_ray)
    finally:
        if torchrun.is_first():
            scratch.remove()
    return dict(outcome.metrics or {})


def _gives_callbacks(overrides: dict[str, Any]) -> bool:
    return any(is_within(key, ["callbacks"]) for key in overrides)


def _callbacks_to_call(run: Run, config: Config, overrides: dict[str, Any]) -> list[int]:
    """The places of those that gave the run metrics, and of those that an override has added or changed."""
    if not config.callbacks:
        return []
    scored_by = {number for line in run.records for number in line.get("callbacks", ())}
    wanted = storable(config)["callbacks"]
    own = dict(enumerate(storable(run.config)["callbacks"] if _gives_callbacks(overrides) else wanted))
    return [number for number, use in enumerate(wanted) if number in scored_by or use != own.get(number)]


def _with_state(run: Run, config: Config, called: list[int]) -> tuple[tuple[int, int], ...]:
    """A callback takes its state from the checkpoint if the run had one of its class in its place."""
    own, wanted = (dict(enumerate(use["use"] for use in storable(each)["callbacks"])) for each in (run.config, config))
    return tuple((place, number) for place, number in enumerate(called) if own.get(number) == wanted[number])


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
    return replace(config, data=replace(data, drop_last=False))
