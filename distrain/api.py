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
"""The folder of a run or a sweep, as a path or a URL."""


def train(config: Given, overrides: Overrides = ()) -> Run:
    """Train the run that a config describes, and return its results.

    If the config's `dir` holds this run already, it continues from its newest checkpoint.

    Raises `InputError` for a bad config, data or task, and `RunFailed` or `SpikeError` if training fails. After Ctrl-C
    or SIGTERM it saves, and raises `Interrupted`. With `cluster.workers: 0`, an exception in your own code reaches you
    as it is.
    """
    overrides = parse_overrides(overrides)
    check_single_run(overrides)
    return _train(replace(load_config(config, overrides), tune=None), _base(config), overrides)


def tune(config: Given, overrides: Overrides = ()) -> Sweep:
    """Run the sweep that a config's `tune` section describes, and return its results.

    If the config's `dir` holds this sweep already, it continues. It raises `RunFailed` only if every trial fails.
    """
    return _tune(load_config(config, overrides), _base(config))


def resume(dir: Dir | Run | Sweep, overrides: Overrides = ()) -> Run | Sweep:
    """Continue a run or a sweep, with the config that is stored in its folder. A sweep's failed trials are retried.

    `dir` may also be what `train` or `tune` returned. That still has any Python objects that the config held, which a
    folder does not store.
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
    """Read the results of a run or a sweep from its folder.

    It works while training goes on, starts nothing, and runs none of the run's code.
    """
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
    """Compute a checkpoint's validation metrics, and return them by name. For a sweep, it takes the best trial.

    - `dir`: as for `resume`.
    - `overrides`: it runs in this process, unless these give `cluster.workers`. With `init_from`, it scores those
      weights instead. An override that would have no effect is refused.
    - `which`: the checkpoint.
    - `average`: use the mean of the weights of this many of the best checkpoints.
    - `data`: a table's path, a `use` or a Dataset. The default is the run's `data.valid`.

    The metrics of a named validation set have keys such as `test/loss`.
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
    """Call the task's `predict` on all the rows of `data`, write the results in order, and return the file's path.

    `out` is the Parquet file to write. The other arguments are as for `evaluate`. If it is killed, the same call
    continues where it stopped.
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
    """Try a few steps of the task in this process, and return a `Finding` for each of two promises.

    Split holds if the loss and the gradient do not depend on how a batch is divided. Resume holds if a run that is
    stopped and continued ends like an unbroken one.
    """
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
