"""A trial's config from the sweep's and its params, and the checks that can be made before any trial starts."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from distrain import extras, layout
from distrain.checkpoint.file_backed import large_tensors_in_files
from distrain.config.changes import may_change
from distrain.config.decoding import read_value
from distrain.config.loading import assign, storable
from distrain.config.objects.given import with_objects_marked
from distrain.config.paths import texts
from distrain.config.schema import Place, plain
from distrain.config.sections.cluster import Cluster
from distrain.config.sections.run import Config
from distrain.config.sections.tune import Axis, Tune
from distrain.errors import InputError
from distrain.launch import preflight
from distrain.runs.branching.trunk import open_trunk
from distrain.seeding import seed_globals
from distrain.storage import Location

MAX_CHECKED = 16
MUTABLE = ("optimizer", "optimizers", "params", "clip", "ema", "spike", "task")
STRUCTURAL = {"use", "module", "match"}


def trial_config(config: Config, base: str, params: Mapping[str, Any], folder: str | None = None) -> Config:
    return _read_trial(config, params, folder, Place(base=Path(base)))


def _read_trial(config: Config, params: Mapping[str, Any], folder: str | None, place: Place) -> Config:
    values = plain(replace(config, tune=None, dir=folder or config.dir))
    for key, value in params.items():
        assign(values, key, plain(with_objects_marked(value, key)))
    trial = read_value(Config, values, place)
    if trial.cluster.workers == 0:
        raise InputError("cluster.workers: trials run on Ray, so a sweep needs at least 1")
    return preflight.check_code(trial)


def _examples(axis: Axis) -> list[Any]:
    if axis.kind == "tune":
        bounded = hasattr(axis.values[0], "lower")
        return [axis.values[0].lower, axis.values[0].sample(random_state=0)] if bounded else []
    return axis.values[:MAX_CHECKED]


def _first_params(tune: Tune) -> dict[str, Any]:
    return {key: values[0] for key, axis in tune.space.items() if (values := _examples(axis))}


def with_inherited_space(config: Config, base: str) -> Config:
    """Makes absolute the paths among the values that an extended file lists, since trials start from `base`."""
    if not (tune := config.tune):
        return config
    written = config.task.place
    origins = {key: replace(written, key=f"tune.space.{key}.{axis.kind}").origin for key, axis in tune.space.items()}
    place = Place(base=Path(base), extended=written.extended, origins=tuple(origins.items()))

    def resolved(key: str, value: Any) -> Any:
        if not any(texts(value)):
            return value
        found = storable(_read_trial(config, _first_params(tune) | {key: value}, None, place))
        for part in key.split("."):
            found = found[int(part) if part.isdecimal() else part]
        return found if any(os.path.isabs(text) for _, text, _ in texts(found)) else value

    inherited = {key: axis for key, axis in tune.space.items() if os.path.dirname(origins[key])}
    space = {key: Axis(axis.kind, [resolved(key, each) for each in axis.values]) for key, axis in inherited.items()}
    return replace(config, tune=replace(tune, space=tune.space | space))


def check(config: Config, base: str) -> Config:
    """Tries each key's values or ends in turn. Returns the config of a typical trial."""
    tune = config.tune
    if tune is None:
        raise InputError("tune: a sweep needs this section, such as tune: {space: {seed: {grid: [1, 2, 3]}}}")
    if not config.data.valid and "data.valid" not in tune.space:
        raise InputError("data.valid: trials are ranked by their validations, so a sweep needs validation data")
    tune.refuse_ignored(config.task.place.overridden)
    _check_objects(tune)
    first = _first_params(tune)
    typical = trial_config(config, base, first)
    preflight.check(typical)
    if typical.branch_from and not (Location(str(config.dir)) / layout.SWEEP).exists():
        open_trunk(typical, base)
    for key, axis in tune.space.items():
        for value in _examples(axis)[1:]:
            try:
                other = trial_config(config, base, first | {key: value})
            except InputError as error:
                raise InputError(f"tune.space: with {key} = {value}, {error}") from None
            if other.data != typical.data:
                preflight.check(other)
    return typical


def check_mutable(config: Config, base: str, keys: Iterable[str]) -> None:
    """Refuses those of the `keys` that PBT could not change in the middle of a run."""
    assert config.tune
    space, first = config.tune.space, _first_params(config.tune)
    for key in keys:
        if not _may_mutate(key):
            raise InputError(f"tune.space: {key} cannot change mid-run, as pbt needs; search it with asha or median")
        if key.startswith("task.") and key in space:
            variants = [trial_config(config, base, first | {key: value}) for value in _examples(space[key])]
            if not all(_same_state(variants[0], other) for other in variants[1:]):
                raise InputError(
                    f"tune.space: {key} shapes the task's weights, so it cannot change mid-run, as pbt needs; "
                    "search it with asha or median"
                )


def largest_cluster(tune: Tune, typical: Config, base: str) -> Cluster:
    """The `cluster` settings of the trial that needs the most CPUs."""

    def cpus(trial: Config) -> float:
        return trial.cluster.places * trial.cluster.cpus

    largest = typical
    for key, axis in tune.space.items():
        if key in ("cluster", "cluster.workers", "cluster.spares", "cluster.cpus"):
            values = axis.values
            if axis.kind == "tune":
                values = [domain.upper for domain in values if hasattr(domain, "upper")]
            largest = max([largest, *(trial_config(largest, base, {key: value}) for value in values)], key=cpus)
    return largest.cluster


def _check_objects(tune: Tune) -> None:
    given = [tune.search, tune.scheduler, *(axis.values[0] for axis in tune.space.values() if axis.kind == "tune")]
    if stored := [each for each in given if isinstance(each, str) and ":" in each]:
        name = stored[0].rpartition(":")[2].rstrip(">")
        raise InputError(f"this sweep was given a {name} object in Python; to go on, call distrain.tune with it again")
    if tune.search == "optuna":
        extras.require("optuna", "tune.search: optuna")


def _may_mutate(key: str) -> bool:
    parts = key.split(".")
    if may_change(key) and parts[0] not in ("epochs", "steps", "time_limit", "cluster"):
        return True
    is_structural = key in ("optimizer", "optimizers", "task") or parts[-1] == "groups" or STRUCTURAL & set(parts)
    return parts[0] in MUTABLE and not is_structural


def _same_state(a: Config, b: Config) -> bool:
    """Whether their tasks start with equal weights. An argument that shows there would clash with a donor's."""
    states = []
    for config in (a, b):
        seed_globals(0)
        with large_tensors_in_files(bool(config.shard)):
            task = config.task.build()
        states.append({k: v for k, v in task.state_dict().items() if isinstance(v, torch.Tensor)})
    return states[0].keys() == states[1].keys() and all(torch.equal(v, states[1][k]) for k, v in states[0].items())
