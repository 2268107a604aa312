"""The functions that a program calls. Each imports torch or Ray only when it needs them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distrain.config.loading import (
    Given,
    Overrides,
    given_in_python,
    load_config,
    map_uses,
    parse_overrides,
    with_given,
)
from distrain.config.overrides import check_placement, check_single_run
from distrain.config.references import Use
from distrain.config.schema import is_within
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.results.choice import Which
from distrain.results.run import Run, open_run
from distrain.results.sweep import Sweep
from distrain.runs.config_file import stored_config
from distrain.runs.metadata import SweepMetadata
from distrain.storage import Location

if TYPE_CHECKING:
    from distrain.checking.finding import Finding
    from distrain.console.progress import Console
    from distrain.launch.signals import Signals
    from distrain.runs.outcome import Outcome
    from distrain.runs.owner import OwnedRun

Dir = str | os.PathLike[str]


def train(config: Given, overrides: Overrides = ()) -> Run:
    """Start the run in the config's `dir`, or continue it.

    `config` is a YAML file's path, a mapping or a `Config`. `overrides` are `"KEY=VALUE"` strings, or a mapping from
    dotted keys to values. Raises `InputError`, `RunFailed`, `SpikeError` or, after saving, `Interrupted`.
    """
    overrides = parse_overrides(overrides)
    check_single_run(overrides)
    return _train(replace(load_config(config, overrides), tune=None), _base(config), overrides)


def tune(config: Given, overrides: Overrides = ()) -> Sweep:
    """Start the sweep in the config's `dir`, or continue it. It raises `RunFailed` only if every trial fails."""
    return _tune(load_config(config, overrides), _base(config))


def resume(dir: Dir | Run | Sweep, overrides: Overrides = ()) -> Run | Sweep:
    """Continue a run or a sweep, failed trials included, under the config stored with it.

    Here and in `evaluate` and `predict`, `dir` may be what `train` or `tune` returned, which has its objects still.
    """
    (folder, given), overrides = _folder_and_given(dir), parse_overrides(overrides)
    if (other := overrides.get("dir")) and Location.given(str(other)) != folder:
        raise InputError(f"dir: a run goes on in its own folder; copy {folder} to {other}, and resume that")
    if metadata := SweepMetadata.read(folder):
        config, base = stored_config(folder, metadata, overrides)
        return _tune(with_given(config, given), base)
    check_single_run(overrides)
    run = open_run(folder)
    if run.latest and overrides.get("micro_batch_size", 1) in (None, "auto"):
        raise InputError("micro_batch_size: it is worked out only for a new run; give a number, or leave it out")
    if not run.latest and not run.metadata.micro_batch_size_is_set and run.config.micro_batch_size != "auto":
        overrides = {"micro_batch_size": None} | overrides  # the stored one was worked out, and is not the user's
    config, base = stored_config(folder, run.metadata, overrides)
    return _train(with_given(config, given), base, overrides)


def open(dir: Dir) -> Run | Sweep:
    """Read a run's or a sweep's folder. It works while training goes on, starts nothing, and runs no stored code."""
    folder = Location.given(dir)
    metadata = SweepMetadata.read(folder)
    return Sweep(folder, metadata) if metadata else open_run(folder)


def evaluate(
    dir: Dir | Run | Sweep,
    overrides: Overrides = (),
    *,
    which: Which = None,
    average: int | None = None,
    data: Any = None,
) -> dict[str, float]:
    """A checkpoint's exact metrics on `data`, or on the run's validation data. For a sweep, the best trial's.

    `which` is best, latest or a step, and `average` asks for the mean of that many of the best checkpoints.
    It runs in this process, unless `overrides` give `cluster.workers`. A named set's metrics are keyed `set/metric`.
    `init_from` among them scores those weights, and one that would have no effect is refused.
    """
    from distrain.launch import evaluation

    run = _best_run(dir)
    changes = parse_overrides(overrides)
    if data is not None:
        if "data.valid" in changes:
            raise InputError("data.valid: it names what to evaluate on, and so does --data; leave one of them out")
        changes = {"data.valid": data} | changes
    return evaluation.evaluate(run, changes, which, average, _on_ray)


def predict(
    dir: Dir | Run | Sweep,
    overrides: Overrides = (),
    *,
    data: Any,
    out: str | os.PathLike[str],
    which: Which = None,
    average: int | None = None,
) -> str:
    """Write what the task's `predict` gives for each row of `data` to the Parquet file `out`, and return its path.

    After a kill, the same call goes on where it was. The other arguments are as for `evaluate`.
    """
    from distrain.launch import prediction

    changes, file = parse_overrides(overrides), Location.given(out)
    if os.fspath(out).lower().endswith(("/", ".csv", ".tsv", ".json", ".jsonl", ".txt", ".npy", ".pt")):
        raise InputError(f"--out: predictions are one Parquet file; name it so, and not {out}")
    for key in (
        key
        for key in changes
        if is_within(key, ["dir", "data.train", "data.valid", "callbacks", "derived", "validate"])
    ):
        raise InputError(
            f"{key}: this would have no effect, as predict reads only --data, calls no callbacks and scores nothing"
        )
    origin = {"rows": data} if isinstance(data, dict) and "from" in data and "use" not in data else data
    prediction.predict(_best_run(dir), {"data.valid": origin} | changes, which, average, file, _on_ray)
    return str(file)


def check(config: Given, overrides: Overrides = ()) -> "list[Finding]":
    """Run a few steps of the task in this process, and say whether it keeps the Split and Resume promises."""
    from distrain import checking

    return checking.check(load_config(config, overrides), _base(config))


def _folder_and_given(dir: Dir | Run | Sweep) -> tuple[Location, dict[str, Any]]:
    return (Location(dir.dir), dir.given) if isinstance(dir, Run | Sweep) else (Location.given(dir), {})


def _best_run(dir: Dir | Run | Sweep) -> Run:
    """A run as its folder is now, or a sweep's best."""
    folder, given = _folder_and_given(dir)
    opened = open(str(folder))
    run = opened if isinstance(opened, Run) else opened.best_run()
    run.given = given
    return run


def _base(config: Given) -> str:
    return os.path.abspath(
        Path(os.path.expanduser(config)).parent if isinstance(config, str | os.PathLike) else Path.cwd()
    )


def _train(config: Config, base: str, overrides: dict[str, Any]) -> Run:
    from distrain.launch import torchrun, training

    check_placement(config, overrides, torchrun.is_active())
    return training.train(config, base, _on_ray)


def _on_ray(run: "OwnedRun", console: "Console", signals: "Signals") -> "Outcome":
    from distrain.ray.training import train_on_ray

    return train_on_ray(run, console, signals)


def _tune(config: Config, base: str) -> Sweep:
    from distrain.sweeps import trials

    config = trials.with_inherited_space(map_uses(config, Use.with_outside_paths), base)
    typical = trials.check(config, base)

    from distrain.ray.tune.sweep import run_sweep

    sweep, searched = run_sweep(config, typical, base), config.tune.space if config.tune else {}
    sweep.keep_given({key: each for key, each in given_in_python(config).items() if not is_within(key, searched)})
    return sweep
