"""Arguments that several commands take."""

from typing import Annotated, Any

import typer

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's or a sweep's folder.", show_default=False)]
OtherFolders = Annotated[
    list[str] | None, typer.Argument(metavar="[DIR]...", help="More runs, to compare it with.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values, such as optimizer.lr=1e-3."),
]
Which = Annotated[
    Any,
    typer.Option(
        parser=lambda text: int(text) if text.isdecimal() else text,
        metavar="best|latest|STEP",
        help="A kept checkpoint. Default: the best, or the latest if none is.",
    ),
]
Average = Annotated[int | None, typer.Option(metavar="N", help="Take the mean of the N best checkpoints' weights.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]
