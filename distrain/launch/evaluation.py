"""A checkpoint's metrics on any data: launches the evaluation job, with a scratch folder for its prepared data."""

import json
import os
import tempfile
import uuid
from dataclasses import replace
from typing import Any

from distrain import layout
from distrain.config.loading import with_given
from distrain.config.overrides import check_evaluation, check_placement
from distrain.config.sections.data import Data, From
from distrain.config.sections.run import Config
from distrain.config.throwaway import for_throwaway_run
from distrain.console.progress import Console
from distrain.errors import InputError
from distrain.launch import preflight, torchrun, training
from distrain.results.choice import Which
from distrain.results.run import Run
from distrain.runs import code_digests
from distrain.runs.attempt import Evaluating
from distrain.runs.config_file import stored_config
from distrain.runs.horizon import length_at
from distrain.storage import Location


def evaluate(
    run: Run, overrides: dict[str, Any], which: Which, average: int | None, on_ray: training.Launcher
) -> dict[str, Any]:
    """With `init_from` among the overrides, those weights stand in for the checkpoint's."""
    folder = Location.given(run.dir)
    metadata = run.metadata
    stored, _ = stored_config(folder, metadata)
    config, base = stored_config(folder, metadata, _implied(overrides) | overrides)
    config = with_given(config, run.given)
    other_dir = overrides.get("dir") and Location.given(str(overrides["dir"]))
    check_evaluation(stored, replace(config, dir=str(other_dir or folder)))
    check_placement(config, overrides, torchrun.is_active())
    if "data.valid" in overrides:
        config = replace(config, data=_read_as_in_training(config.data))
    other_weights = config.init_from if "init_from" in overrides else None
    if other_weights and (which is not None or average is not None):
        option = "--average" if which is None else "--which"
        raise InputError(f"init_from: it names the weights to score, and so does {option}; leave one of them out")
    chosen = run.choose(which, average)
    checkpoint = chosen.checkpoint
    own_fraction = isinstance(config.data.valid, float) and "data.valid" not in overrides
    held_out = metadata.data.get("data.valid") if own_fraction else None
    position = checkpoint.manifest.position
    cache = _prepared_data_of(folder, config) if own_fraction else None
    where = Evaluating(checkpoint.step, position.epoch, length_at(checkpoint.step, metadata), held_out, cache)
    if config.micro_batch_size == "auto":
        config = replace(config, micro_batch_size=position.micro_batch_size)
    config = _for_validation(config)
    edited = code_digests.edited(metadata.code or {}, code_digests.digests(preflight.check_code(config)))
    if edited and torchrun.is_first():
        Console(quiet=True).warn(f"code has been edited since this run was trained: {', '.join(edited)}")
    try:
        weights = other_weights or chosen.as_init_from(Location(str(config.dir)), write=torchrun.is_first())
        outcome = training.run_to_end(replace(config, init_from=weights), base, on_ray, where)
    finally:
        if torchrun.is_first():
            Location(str(config.dir)).remove()
    return dict(outcome.metrics or {})


def _read_as_in_training(data: Data) -> Data:
    """For `--data`: if the training sources all have a `map` or the like of their own, it is wanted here too."""
    sources = [given for key, given in data.sources.items() if key.startswith("data.train")]
    given = [each for key, each in data.sources.items() if not key.startswith("data.train")]
    for name in ("columns", "csv", "dtypes", "fill", "map", "pack"):
        own = [each.settings[name] for each in sources if isinstance(each, From) and name in each.settings]
        if len(own) < len(sources):
            continue
        if all(each == own[0] for each in own):
            data = replace(data, **{name: own[0]})
        elif name in ("map", "pack") and not all(isinstance(each, From) for each in given):
            raise InputError(
                f"data.valid: the run's sources each have their own {name}; say which this data needs, "
                f"as in --data '{{test: {{from: FILE, {name}: ...}}}}'"
            )
    return data


def _prepared_data_of(run: Location, config: Config) -> Location | None:
    """The run's own, or its sweep's, if finding its held-out rows would mean mapping or packing all its data again."""
    if not any(data.map or data.pack for data in config.data.in_force.values()):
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
            first = _one_row(folder, config.batch_size.of)
        data = replace(data, train=first, weights=None, group_by_length=None, exclude=None)
    # A checkpoint's weights are the averaged ones already.
    config = replace(for_throwaway_run(config, str(folder)), ema=None)
    return replace(config, data=replace(data, drop_last=False), callbacks=[])


def _one_row(folder: Location, column: str) -> From:
    """A table that stands in for the training data, which a launch needs and evaluation does not read."""
    file = folder / "one-row.jsonl"
    file.write(json.dumps({column: 1}).encode())
    return From(str(file), {"columns": None, "dtypes": {}, "map": None})
