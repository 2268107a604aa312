"""The commands that run a task without training it."""

import json
from typing import Annotated

import typer

import distrain
from distrain.cli.arguments import AsJson, ConfigFile, Folder, Overrides, Which


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a few steps here, and say whether the task keeps the Split and Resume promises."""
    from distrain.console.formatting import printable

    findings = distrain.check(config, overrides or ())
    for finding in findings:
        verdict = "BROKEN" if not finding.kept else "kept" if finding.tried else "not tried"
        print(printable(f"{finding.promise}: {verdict}. {finding.detail}"))
    raise typer.Exit(0 if all(finding.kept for finding in findings) else 1)


def evaluate(
    folder: Folder,
    overrides: Overrides = None,
    which: Which = None,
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
    metrics = distrain.evaluate(folder, overrides or (), which=which, data=origin)
    if torchrun.is_first():
        lines = "\n".join(f"{name}  {value:.6g}" for name, value in metrics.items())
        print(json.dumps(finite_or_none(metrics), indent=2) if as_json else printable(lines))
