"""A report's plots: each is both a file and a figure inside the page."""

import base64
from collections.abc import Iterable, Sequence

from distrain.report import drawing, thumbnails
from distrain.report.drawing import HEIGHT, WIDTH, Marks, PlottedCurve
from distrain.report.markup import Markup, tag

MAX_DETAILED = 20  # each takes about a tenth of a second


class Gallery:
    """`plots` has each plot's name and picture."""

    def __init__(self) -> None:
        self.plots: list[tuple[str, bytes]] = []
        self._detailed = 0

    def curves(
        self, title: str, drawn: Sequence[PlottedCurve], marks: Marks, star: tuple[int, float] | None, matters: bool
    ) -> bytes:
        """Past the first few, only a plot that `matters` is drawn in detail."""
        if self._detailed >= MAX_DETAILED * (2 if matters else 1):
            return thumbnails.curves(title, drawn, marks, star)
        self._detailed += 1
        return drawing.curves(title, drawn, marks, star)

    def add(self, name: str, picture: bytes, caption: str) -> Markup:
        self.plots.append((name, picture))
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        image = tag("img", src=Markup(source), alt=name, width=str(WIDTH), height=str(HEIGHT))
        return tag("figure", image, tag("figcaption", caption), kind="card", tabindex="0")


def grid(figures: Iterable[Markup], large: bool = False) -> Markup:
    shown = list(figures)
    return tag("div", *shown, kind="plots main" if large else "plots") if shown else Markup()
