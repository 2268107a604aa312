"""The command that sends work to a cluster."""

from typing import Annotated

import typer

from distrain import extras
from distrain.cli.arguments import Overrides


def submit(
    target: Annotated[
        str,
        typer.Argument(metavar="CONFIG", help="A YAML file, or a folder on the cluster to resume.", show_default=False),
    ],
    overrides: Overrides = None,
    *,
    address: Annotated[
        str,
        typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="Ray's dashboard.", show_default=False),
    ],
    requirements: Annotated[
        str | None, typer.Option(metavar="FILE", help="A pip requirements file, installed for this job on each host.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="A variable for the job; NAME alone passes on its value here."),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return as soon as the job is submitted.")] = False,
) -> None:
    """Run or continue a run or a sweep on a Ray cluster, sending along the code and small data."""
    extras.require("jobs", "submit")
    from distrain.ray.jobs import submission

    raise typer.Exit(submission.submit(target, overrides or (), address, requirements, env or (), detach))
