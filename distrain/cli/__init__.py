"""The `distrain` command. Its modules import torch and Ray only inside the commands that need them."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from distrain import __version__
from distrain.cli import commands, submit
from distrain.errors import DistrainError, Interrupted

COMMANDS: dict[str, Callable[..., None]] = {
    "train": commands.train,
    "tune": commands.tune,
    "resume": commands.resume,
    "check": commands.check,
    "eval": commands.evaluate,
    "predict": commands.predict,
    "show": commands.show,
    "export": commands.export,
    "report": commands.report,
    "submit": submit.submit,
    "schema": commands.schema,
}


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Interrupted as signal:  # typer would give 130 for a SIGTERM too
            sys.exit(signal.status)
        except DistrainError as error:
            _fail(f"error: {error}", error.status)
        except (typer.Exit, BrokenPipeError):
            raise
        except Exception as error:
            from distrain.runs.outcome import Outcome

            _fail(Outcome.crash(error).message, 1)

    return run


def _fail(message: str, status: int) -> NoReturn:
    from distrain.console.formatting import printable

    if "TORCHELASTIC_RUN_ID" in os.environ:
        from distrain.launch import torchrun

        message = message if torchrun.speaks_first() else ""
    if message:
        print(printable(message.rstrip()), file=sys.stderr, flush=True)
    sys.exit(status)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"distrain {__version__}")
        raise typer.Exit


def _distrain(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train PyTorch models on Ray, with results that depend only on the config and the seed."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_distrain,
        rich_markup_mode="markdown",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, command in COMMANDS.items():
        app.command(name)(_with_exit_status(command))
    return app


def main() -> None:
    build_app()(prog_name="distrain")
