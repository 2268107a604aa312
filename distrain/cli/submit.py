"""The command that sends work to a cluster."""

from typing import Annotated

import typer

from distrain import extras
from distrain.cli.arguments import Overrides


def submit(
    target: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="The config, or a run's folder on the cluster to resume.", show_default=False
        ),
    ],
    overrides: Overrides = None,
    *,
    address: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="RAY_API_SERVER_ADDRESS",
            help="The URL of the cluster's dashboard.",
            show_default=False,
        ),
    ],
    requirements: Annotated[
        str | None, typer.Option(metavar="FILE", help="A pip requirements file, installed for this job on each host.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=VALUE]",
            help="An environment variable for the job; repeat it for more. `NAME` alone passes on your own value.",
        ),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return as soon as the job is submitted.")] = False,
) -> None:
    """Run a config on a Ray cluster, as a Ray job.

    It sends your code and small data, prints the job's log, and exits with the job's status. A config with a `tune`
    section runs as a sweep, and submitting it again continues it. It needs the `jobs` extra.
    """
    extras.require("jobs", "submit")
    from distrain.ray.jobs import submission

    raise typer.Exit(submission.submit(target, overrides or (), address, requirements, env or (), detach))
