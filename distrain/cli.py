"""The `distrain` command."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import typer

import distrain
from distrain.errors import DistrainError, Interrupted

app = typer.Typer(
    help="Train PyTorch models on Ray, with results that depend only on the config and the seed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's folder: a path or URL.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values, such as optimizer.lr=1e-3."),
]


class Which(StrEnum):
    best = "best"
    latest = "latest"


WhichOption = Annotated[Which | None, typer.Option(help="Default: the best checkpoint, or the latest if none is.")]


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the run in the config's dir, or continue it."""
    with _interruptible():
        distrain.train(config, overrides or ())


@app.command()
def resume(folder: Folder, overrides: Overrides = None) -> None:
    """Continue a run under the config stored with it."""
    with _interruptible():
        distrain.resume(folder, overrides or ())


@app.command()
def show(folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False) -> None:
    """Print a run's status, progress and best result. It works while the run is going."""
    from distrain.outputs import summary, words

    run = distrain.open(folder)
    if as_json:
        print(json.dumps(run.summary(), indent=2))
    else:
        print(words.printable("\n".join([*summary.outcome(run), *summary.details(run)])))


@app.command()
def export(
    folder: Folder,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The safetensors file to write.", show_default=False)],
    which: WhichOption = None,
) -> None:
    """Write the task's state_dict as safetensors."""
    checkpoint = distrain.open(folder).export(out, which and which.value)
    print(f"wrote the weights of step {checkpoint.step} to {out}")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """typer would give 130 for any KeyboardInterrupt, and a SIGTERM must give 143."""
    try:
        yield
    except Interrupted as signal:
        raise typer.Exit(signal.status) from None


def main() -> None:
    try:
        app(prog_name="distrain")
    except DistrainError as error:
        _fail(f"error: {error}", error.status)
    except Exception as error:
        from distrain.runs.attempt import Ending

        _fail(Ending.crash(error).message, 1)


def _fail(message: str, status: int) -> None:
    from distrain.outputs.words import printable

    if "TORCHELASTIC_RUN_ID" in os.environ:
        from distrain.launch import torchrun

        message = message if torchrun.speaks_first() else ""
    if message:
        print(printable(message.rstrip()), file=sys.stderr, flush=True)
    sys.exit(status)
