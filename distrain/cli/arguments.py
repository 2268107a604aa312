"""Arguments that several commands take."""

from typing import Annotated, Any

import typer

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="The config, a YAML file.", show_default=False)]
Folder = Annotated[
    str, typer.Argument(metavar="DIR", help="The folder of a run or a sweep: a path or a URL.", show_default=False)
]
OtherFolders = Annotated[
    list[str] | None, typer.Argument(metavar="DIR", help="More runs to compare it with.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Changes to the config, such as `optimizer.lr=1e-3`."),
]
Which = Annotated[
    Any,
    typer.Option(
        parser=lambda text: int(text) if text.isdecimal() else text,
        metavar="best|latest|STEP",
        help="The checkpoint to use. The default is the best, or the latest if none has a score.",
    ),
]
Average = Annotated[int | None, typer.Option(metavar="N", help="Use the mean of the N best checkpoints' weights.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs to read.")]
