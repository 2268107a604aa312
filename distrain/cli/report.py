"""The command that writes a report."""

import distrain
from distrain.cli.arguments import Folder


def report(folder: Folder) -> None:
    """Write DIR/report.html, one page that needs no other file, and a PNG for each metric in DIR/plots."""
    from distrain.outputs import extras, words

    opened = distrain.open(folder)
    extras.require("plots", "a report")
    from distrain.outputs.report import write_report

    page, plots = write_report(opened)
    print(words.printable(f"wrote {words.short_path(page)} and {words.counted(plots, 'plot')}"))
