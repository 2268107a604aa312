"""Arguments that several commands take."""

from typing import Annotated, Literal

import typer

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values, such as optimizer.lr=1e-3."),
]
Which = Annotated[
    Literal["best", "latest"] | None, typer.Option(help="Default: the best checkpoint, or the latest if none is.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]
