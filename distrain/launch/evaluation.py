"""A checkpoint's metrics on any data: launches the evaluation job, with a scratch folder for its prepared data."""

import os
import tempfile
import uuid
from dataclasses import replace
from typing import Any

from distrain import layout
from distrain.config.overrides import check_evaluation, check_placement
from distrain.config.sections.run import Config
from distrain.config.throwaway import for_throwaway_run
from distrain.console.progress import Console
from distrain.errors import InputError
from distrain.launch import preflight, torchrun, training
from distrain.results.run import Run, Which
from distrain.runs import code_digests
from distrain.runs.attempt import Evaluating
from distrain.runs.config_file import stored_config
from distrain.runs.horizon import length_at
from distrain.storage import Location


def evaluate(run: Run, overrides: dict[str, Any], which: Which, on_ray: training.Launcher) -> dict[str, Any]:
    """With `init_from` among the overrides, those weights stand in for the checkpoint's."""
    folder = Location.given(run.dir)
    metadata = run.metadata
    stored, _ = stored_config(folder, metadata)
    config, base = stored_config(folder, metadata, _implied(overrides) | overrides)
    other_dir = overrides.get("dir") and Location.given(str(overrides["dir"]))
    check_evaluation(stored, replace(config, dir=str(other_dir or folder)))
    check_placement(config, overrides, torchrun.is_active())
    other_weights = config.init_from if "init_from" in overrides else None
    if other_weights and which:
        raise InputError("init_from: it names the weights to score, and so does --which; leave one of them out")
    checkpoint = run.checkpoint(which)
    own_fraction = isinstance(config.data.valid, float) and "data.valid" not in overrides
    held_out = metadata.data.get("data.valid") if own_fraction else None
    position = checkpoint.manifest.position
    cache = _prepared_data_of(folder, config) if own_fraction else None
    where = Evaluating(checkpoint.step, position.epoch, length_at(checkpoint.step, metadata), held_out, cache)
    if config.micro_batch_size == "auto":
        config = replace(config, micro_batch_size=position.micro_batch_size)
    config = _for_validation(config, other_weights or checkpoint.path)
    edited = code_digests.edited(metadata.code or {}, code_digests.digests(preflight.check_code(config)))
    if edited and torchrun.is_first():
        Console(quiet=True).warn(f"code has been edited since this run was trained: {', '.join(edited)}")
    try:
        outcome = training.run_to_end(config, base, on_ray, where)
    finally:
        if torchrun.is_first():
            Location(str(config.dir)).remove()
    return dict(outcome.metrics or {})


def _prepared_data_of(run: Location, config: Config) -> Location | None:
    """The run's own, or its sweep's, if finding its held-out rows would mean mapping all its data again."""
    if not any(data.map for data in config.data.in_force.values()):
        return None
    caches = [run / layout.PREPARED, Location(str(run).rsplit("/", 2)[0]) / layout.PREPARED]
    return next((each for each in caches if each.exists() and (not each.local or os.access(each.path, os.W_OK))), None)


def _implied(overrides: dict[str, Any]) -> dict[str, Any]:
    """What the overrides need in order to take effect, unless they say otherwise."""
    implied: dict[str, Any] = {"cluster.workers": 0}
    if "batch_size" in overrides:
        implied["micro_batch_size"] = None
    if "validate.metric" in overrides:
        implied["validate.mode"] = "min"  # nothing is ranked
    return implied


def _for_validation(config: Config, weights: str) -> Config:
    if not config.data.valid:
        raise InputError(f"{config.dir} was trained with no data.valid; say what to evaluate on, with --data")
    shared, alone = Location(str(config.dir)), config.cluster.workers == 0 and not torchrun.is_active()
    name = f"distrain-eval-{os.environ['MASTER_PORT'] if torchrun.is_active() else uuid.uuid4().hex[:8]}"
    folder = (Location(tempfile.gettempdir()) if alone else shared) / name
    data = config.data
    if data.valid and not isinstance(data.valid, float):  # then the training data need not be within reach
        first = next(iter(data.valid.values())) if isinstance(data.valid, dict) else data.valid
        data = replace(data, train=first, weights=None, group_by_length=None, exclude=None)
    # A checkpoint's weights are the averaged ones already.
    config = replace(for_throwaway_run(config, str(folder)), ema=None, init_from=weights)
    return replace(config, data=replace(data, drop_last=False), callbacks=[])
