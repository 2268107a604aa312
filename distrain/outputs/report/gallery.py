"""A report's plots: each is both a file and a figure inside the page."""

import base64
from collections.abc import Iterable

from distrain.outputs.names import FileNames
from distrain.outputs.report.drawing import HEIGHT, WIDTH
from distrain.outputs.report.markup import Markup, tag


class Gallery:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._names = FileNames()

    def add(self, name: str, picture: bytes, caption: str) -> Markup:
        self.files[f"{self._names.of(name)}.png"] = picture
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        image = tag("img", src=Markup(source), alt=name, width=str(WIDTH), height=str(HEIGHT))
        return tag("figure", image, tag("figcaption", caption), kind="card", tabindex="0")


def grid(figures: Iterable[Markup], large: bool = False) -> Markup:
    shown = list(figures)
    return tag("div", *shown, kind="plots main" if large else "plots") if shown else Markup()
