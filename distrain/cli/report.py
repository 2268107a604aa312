"""The command that writes a report."""

import distrain
from distrain.cli.arguments import Folder


def report(folder: Folder) -> None:
    """Write DIR/report.html, one page that needs no other file, and a PNG for each metric in DIR/plots."""
    from distrain import extras
    from distrain.console import formatting

    opened = distrain.open(folder)
    extras.require("plots", "a report")
    from distrain.report import write_report

    page, plots = write_report(opened)
    print(formatting.printable(f"wrote {formatting.short_path(page)} and {formatting.counted(plots, 'plot')}"))
