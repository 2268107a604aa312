"""A report's plots: each is both a file and a figure inside the page."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from distrain.report import drawing, thumbnails
from distrain.report.drawing import Marks, PlottedCurve

MAX_DETAILED = 20  # each takes about a tenth of a second


@dataclass(frozen=True)
class Plot:
    name: str
    png: bytes
    caption: str

    @property
    def data_url(self) -> Markup:
        return Markup(f"data:image/png;base64,{base64.b64encode(self.png).decode()}")


class Gallery:
    """Collects the plots of one report, and limits how many of them are drawn in detail."""

    def __init__(self) -> None:
        self.plots: list[Plot] = []
        self._detailed = 0

    def draw_curves(
        self, title: str, curves: Sequence[PlottedCurve], marks: Marks, star: tuple[int, float] | None, important: bool
    ) -> bytes:
        """A PNG. Past the first few, only an `important` plot is drawn in detail."""
        limit = 2 * MAX_DETAILED if important else MAX_DETAILED
        if self._detailed >= limit:
            return thumbnails.curves(title, curves, marks, star)
        self._detailed += 1
        return drawing.curves(title, curves, marks, star)

    def add(self, name: str, png: bytes, caption: str) -> Plot:
        self.plots.append(Plot(name, png, caption))
        return self.plots[-1]
