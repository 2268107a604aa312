"""The commands, except `submit`. A function's docstring is its command's help."""

import json
import shutil
from typing import Annotated

import typer

import distrain
from distrain.cli.arguments import AsJson, Average, ConfigFile, Folder, OtherFolders, Overrides, Which


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the run in the config's dir, or continue it."""
    distrain.train(config, overrides or ())


def tune(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the sweep in the config's dir, or continue it."""
    distrain.tune(config, overrides or ())


def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run or a sweep, failed trials included, under the config stored with it."""
    distrain.resume(folder, overrides or ())


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a few steps here, and say whether the task keeps the Split and Resume promises."""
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
        str | None, typer.Option(help="A table, file.py:Name or {use: ...}; default the run's data.valid.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a checkpoint's exact metrics. Add cluster.workers=N to spread the work."""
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
    data: Annotated[str, typer.Option(help="A table, file.py:Name or {use: ...}.", show_default=False)],
    out: Annotated[str, typer.Option(metavar="FILE", help="The Parquet file to write.", show_default=False)],
    which: Which = None,
    average: Average = None,
) -> None:
    """Write the task's predictions for each row, in order, or go on with them. Add cluster.workers=N to spread it."""
    from distrain.config import text

    origin = text.parse(data, "--data") if data.startswith("{") else data
    distrain.predict(folder, overrides or (), data=origin, out=out, which=which, average=average)


def show(folder: Folder, as_json: AsJson = False, others: OtherFolders = None) -> None:
    """Print status, progress and the best result, or several runs side by side. It works while training goes on."""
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
    out: Annotated[str, typer.Argument(metavar="OUT", help="A safetensors file, or a FOLDER/.", show_default=False)],
    which: Which = None,
    average: Average = None,
    module: Annotated[str | None, typer.Option(help="Only this attribute of the task, under its own names.")] = None,
) -> None:
    """Write the task's state_dict to a file, or its own export to a folder; for a sweep, the best trial's."""
    opened = distrain.open(folder)
    opened.export(out, which, average=average, module=module)
    print(f"wrote {opened.choose(which, average)} to {out}")


def report(
    folder: Folder,
    others: OtherFolders = None,
    out: Annotated[str | None, typer.Option(help="The page of several runs; default comparison.html.")] = None,
) -> None:
    """Write DIR/report.html, a page that needs no other file, and PNGs in DIR/plots; or one page of several runs."""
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
