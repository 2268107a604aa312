"""A run or a sweep as one web page, with its plots as files beside it."""

from distrain.errors import InputError
from distrain.outputs.report.gallery import Gallery
from distrain.outputs.report.run_page import run_page
from distrain.outputs.report.sweep_page import sweep_page
from distrain.runs.run import Run
from distrain.runs.sweep import Sweep
from distrain.storage import Location

PAGE = "report.html"
PLOTS = "plots"


def write_report(opened: Run | Sweep) -> tuple[str, int]:
    """Returns the page's path, and the number of plots."""
    folder, gallery = Location(opened.dir), Gallery()
    page = run_page(opened, gallery) if isinstance(opened, Run) else sweep_page(opened, gallery)
    try:
        for name, picture in gallery.files.items():
            (folder / PLOTS / name).write(picture, durable=False)
        (folder / PAGE).write(page.encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"cannot write a report in {folder}: {error}; mend that, or report on a copy") from None
    return str(folder / PAGE), len(gallery.files)
