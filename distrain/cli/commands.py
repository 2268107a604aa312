"""The commands, except `submit`. A function's docstring is its command's help."""

import json
import shutil
from importlib import resources
from typing import Annotated

import typer

import distrain
from distrain.cli.arguments import AsJson, Average, ConfigFile, Folder, OtherFolders, Overrides, Which

_DATA = "a table, `file.py:Name` or `{use: ...}`"


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train the run that a config describes.

    If the config's `dir` holds this run already, it continues from its newest checkpoint.
    """
    distrain.train(config, overrides or ())


def tune(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the sweep that a config's `tune` section describes.

    If the config's `dir` holds this sweep already, it continues.
    """
    distrain.tune(config, overrides or ())


def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run or a sweep from its folder.

    It uses the config that is stored there, with any changes that you give. A sweep's failed trials are retried.
    """
    distrain.resume(folder, overrides or ())


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Test whether a task gives the same result when a batch is split, and when a run is resumed.

    It tries a few steps in this process. If a result differs, it names the likely cause and exits with status 1.
    """
    from distrain.console.formatting import printable

    findings = distrain.check(config, overrides or ())
    for finding in findings:
        verdict = "BROKEN"
        if finding.kept:
            verdict = "kept" if finding.tried else "not tried"
        print(printable(f"{finding.promise}: {verdict}. {finding.detail}"))
    raise typer.Exit(0 if all(finding.kept for finding in findings) else 1)


def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    which: Which = None,
    average: Average = None,
    data: Annotated[
        str | None,
        typer.Option(
            "--data", metavar="DATA", help=f"The data to score: {_DATA}. The default is the run's `data.valid`."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a checkpoint's validation metrics.

    For a sweep, it takes the best trial. It runs in this process, unless you add `cluster.workers=N`.
    """
    from distrain.config import text
    from distrain.console.formatting import printable
    from distrain.launch import torchrun
    from distrain.metrics.totals import finite_or_none

    origin = text.parse(data, "--data") if data and data.startswith("{") else data
    metrics = distrain.evaluate(folder, overrides or (), which=which, average=average, data=origin)
    if torchrun.is_first():
        lines = "\n".join(f"{name}  {value:.6g}" for name, value in metrics.items())
        print(json.dumps(finite_or_none(metrics), indent=2) if as_json else printable(lines))


def predict(
    folder: Folder,
    overrides: Overrides = None,
    *,
    data: Annotated[
        str, typer.Option("--data", metavar="DATA", help=f"The rows to predict for: {_DATA}.", show_default=False)
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The Parquet file to write.", show_default=False)],
    which: Which = None,
    average: Average = None,
) -> None:
    """Write a checkpoint's predictions for new rows to a Parquet file.

    The task needs a `predict` method. It runs in this process, unless you add `cluster.workers=N`. If it is killed, the
    same command continues where it stopped.
    """
    from distrain.config import text

    origin = text.parse(data, "--data") if data.startswith("{") else data
    distrain.predict(folder, overrides or (), data=origin, out=out, which=which, average=average)


def show(folder: Folder, as_json: AsJson = False, others: OtherFolders = None) -> None:
    """Print the status, the best result and the curves of a run or a sweep.

    Several runs are shown side by side, with the settings that differ. It works while training goes on.
    """
    from distrain.console import formatting, side_by_side, summary, trial_table
    from distrain.results.comparison import Comparison

    run = Comparison([distrain.open(each) for each in (folder, *others)]) if others else distrain.open(folder)
    if as_json:
        print(json.dumps(run.summary(), indent=2))
    elif isinstance(run, Comparison):
        print("\n".join(side_by_side.lines(run, shutil.get_terminal_size((120, 0)).columns)))
    elif isinstance(run, distrain.Sweep):
        print(formatting.printable("\n".join(trial_table.outcome(run)[1:])))
    else:
        print(formatting.printable("\n".join([*summary.outcome(run), *summary.details(run)])))


def export(
    folder: Folder,
    out: Annotated[
        str,
        typer.Argument(metavar="OUT", help="A safetensors file, or a folder, written as `NAME/`.", show_default=False),
    ],
    which: Which = None,
    average: Average = None,
    module: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Export only this submodule of the task, with names relative to it."),
    ] = None,
) -> None:
    """Write a checkpoint's weights for other programs.

    A file gets the task's `state_dict` as safetensors. A folder gets what the task's own `export` method writes, such
    as a Hugging Face model. For a sweep, it takes the best trial.
    """
    opened = distrain.open(folder)
    opened.export(out, which, average=average, module=module)
    print(f"wrote {opened.choose(which, average)} to {out}")


def report(
    folder: Folder,
    others: OtherFolders = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where a comparison goes. The default is `comparison.html`.")
    ] = None,
) -> None:
    """Write a web page with the plots of a run or a sweep.

    The page is `DIR/report.html`, which needs no other file, and its plots are also in `DIR/plots/`. Several runs are
    compared on one page. It needs the `plots` extra.
    """
    from distrain import extras
    from distrain.console import formatting
    from distrain.results.comparison import Comparison
    from distrain.storage import Location

    if out and not others:
        raise distrain.InputError("--out: it names the page of several runs; the report of one goes into its folder")
    opened = [distrain.open(each) for each in (folder, *(others or ()))]
    extras.require("plots", "a report")
    from distrain.report import write_comparison, write_report

    if others:
        write_comparison(Comparison(opened), file := Location.given(out or "comparison.html"))
        print(formatting.printable(f"wrote {formatting.short_path(str(file))}"))
        return
    page, plots = write_report(opened[0])
    print(formatting.printable(f"wrote {formatting.short_path(page)} and {formatting.counted(plots, 'plot')}"))


def schema() -> None:
    """Print the config's JSON Schema, with which an editor completes and checks configs."""
    print(resources.files(distrain).joinpath("config.schema.json").read_text(encoding="utf-8"), end="")
