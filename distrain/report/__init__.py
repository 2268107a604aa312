"""A run or a sweep as one web page, with its plots as files beside it; and several runs as one page."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor

from distrain import layout
from distrain.errors import InputError
from distrain.report.comparison_page import comparison_page
from distrain.report.drawing import SOFTWARE
from distrain.report.gallery import Gallery, Plot
from distrain.report.run_page import run_page
from distrain.report.sweep_page import sweep_page
from distrain.results.comparison import Comparison
from distrain.results.file_names import FileNames
from distrain.results.run import Run
from distrain.results.sweep import Sweep
from distrain.runs.config_file import register_secrets
from distrain.storage import Location

REQUESTS = 16  # at once, for an object store

_OWN_PAGE = re.compile(
    rb'<!doctype html>\n<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)+<title>[^<]* - distrain</title>'
)
_OWN_PLOT = f"tEXtSoftware\0{SOFTWARE}".encode()


def write_report(opened: Run | Sweep) -> tuple[str, int]:
    """Write the page and its plots. Returns the page's path, and the number of plots."""
    folder, gallery = Location(opened.dir), Gallery()
    register_secrets(folder)
    try:
        earlier = _earlier_page(folder / layout.REPORT)
        page = run_page(opened, gallery) if isinstance(opened, Run) else sweep_page(opened, gallery)
        _write_plots(folder / layout.PLOTS, gallery.plots, earlier)
        (folder / layout.REPORT).write(page.encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"cannot write a report in {folder}: {error}; mend that, or report on a copy") from None
    return str(folder / layout.REPORT), len(gallery.plots)


def write_comparison(comparison: Comparison, out: Location) -> None:
    """Write the page, and nothing into the runs' folders."""
    try:
        _earlier_page(out)
        out.write(comparison_page(comparison, Gallery()).encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}; name another file with --out") from None


def _earlier_page(file: Location) -> bytes:
    if not file.exists():
        return b""
    if not _OWN_PAGE.match(content := file.read()):
        raise InputError(f"{file} was not written by distrain, and the report would replace it; move or rename it")
    return content


def _write_plots(folder: Location, plots: list[Plot], earlier_page: bytes) -> None:
    """Write each plot to a file. One whose name the user has taken gets another."""

    def is_users(name: str) -> bool:
        if not (folder / name).info().is_file:
            return True
        content = (folder / name).read()
        if _OWN_PLOT in content[:200]:
            return False
        return not content.startswith(b"\x89PNG") or base64.b64encode(content) not in earlier_page

    with ThreadPoolExecutor(1 if folder.local else REQUESTS) as pool:
        present = [name for name in folder.names() if name.lower().endswith(".png")]
        names = FileNames()
        for name, is_taken in zip(present, pool.map(is_users, present), strict=True):
            if is_taken:
                names.of(name[: -len(".png")])
        files = {folder / f"{names.of(plot.name)}.png": plot.png for plot in plots}
        list(pool.map(lambda file: file.write(files[file], durable=False), files))
