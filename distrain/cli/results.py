"""The commands that read a folder."""

import json
from typing import Annotated

import typer

import distrain
from distrain.cli.arguments import AsJson, Folder, Which


def show(folder: Folder, as_json: AsJson = False) -> None:
    """Print status, progress and the best result. It works while training goes on."""
    from distrain.console import formatting, summary, trial_table

    run = distrain.open(folder)
    if as_json:
        print(json.dumps(run.summary(), indent=2))
    elif isinstance(run, distrain.Sweep):
        print(formatting.printable("\n".join(trial_table.outcome(run)[1:])))
    else:
        print(formatting.printable("\n".join([*summary.outcome(run), *summary.details(run)])))


def export(
    folder: Folder,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The safetensors file to write.", show_default=False)],
    which: Which = None,
    module: Annotated[str | None, typer.Option(help="Only this attribute of the task, under its own names.")] = None,
) -> None:
    """Write the task's state_dict as safetensors; for a sweep, the best trial's."""
    checkpoint = distrain.open(folder).export(out, which, module=module)
    print(f"wrote the weights of step {checkpoint.step} to {out}")
