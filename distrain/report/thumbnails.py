"""Small, plain plots for a page of very many. Pillow draws one in a fiftieth of the time that matplotlib takes."""

import functools
import io
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib import font_manager, ticker
from PIL import Image, ImageColor, ImageDraw, ImageFont, PngImagePlugin

from distrain.report import drawing
from distrain.report.drawing import Marks, PlottedCurve
from distrain.results.series import needs_log_scale

WIDTH, HEIGHT = drawing.WIDTH // 2, drawing.HEIGHT // 2
LEFT, TOP, RIGHT, BOTTOM = 76, 36, WIDTH - 20, HEIGHT - 54

# One byte a pixel is several times quicker to compress. The first values are colours, and the rest greys, for text.
_COLOURS = [*drawing.PALETTE, drawing.RED, drawing.GREY, drawing.FAINT]
_PALETTE = [part for colour in _COLOURS for part in ImageColor.getrgb(colour)]
_PALETTE += [grey for grey in range(len(_COLOURS), 256) for _ in "rgb"]
_INK, _FAINT, _GRID, _PAPER = 35, 100, 238, 255


def curves(title: str, plotted: Sequence[PlottedCurve], marks: Marks, star: tuple[int, float] | None = None) -> bytes:
    """A plainer PNG than `drawing.curves` gives. The best checkpoint is marked by a line."""
    image = Image.new("L", (WIDTH, HEIGHT), _PAPER)
    pen = ImageDraw.Draw(image)
    pen.text((LEFT, 8), drawing.label(title, 52), _INK, _font(16))
    last = drawing.last_step(plotted, marks)
    x_scale = (RIGHT - LEFT) / last
    for step in _ticks(0, last, integer=True):
        pen.line([(LEFT + step * x_scale, TOP), (LEFT + step * x_scale, BOTTOM)], _GRID)
        _write(image, drawing.tick(step), LEFT + step * x_scale, BOTTOM + 4, 0.5)
    _legend(image, plotted)
    values = np.concatenate([np.asarray(curve.series.values) for curve in plotted])
    finite = np.clip(values[np.isfinite(values)], -drawing.MAX_VALUE, drawing.MAX_VALUE)
    if finite.size:
        axis = _YAxis(finite)
        for value in axis.ticks():
            pen.line([(LEFT, y := float(axis.place(np.array(value)))), (RIGHT, y)], _GRID)
            _write(image, drawing.tick(value), LEFT - 6, y - 8, 1)
        for curve in sorted(plotted, key=lambda curve: (bool(curve.label), curve.width)):
            _draw(pen, curve, axis, x_scale)
    else:
        _write(image, "no finite value", (LEFT + RIGHT) / 2, (TOP + BOTTOM) / 2, 0.5)
    _mark(pen, marks, star[0] if star else marks.best, x_scale)
    image.putpalette(_PALETTE)
    picture, about = io.BytesIO(), PngImagePlugin.PngInfo()
    about.add_text("Software", drawing.SOFTWARE)
    image.save(picture, "png", pnginfo=about, compress_level=2)
    return picture.getvalue()


class _YAxis:
    def __init__(self, values: np.ndarray) -> None:
        self._is_logarithmic = needs_log_scale(values)
        low, high = self._scaled(values.min()), self._scaled(values.max())
        margin = 0.05 * ((high - low) if high - low > 1e-9 * abs(high) else abs(high) or 1)
        self._low, self._high = float(low - margin), float(high + margin)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log10(values) if self._is_logarithmic else values

    def place(self, values: np.ndarray) -> np.ndarray:
        scaled = self._scaled(np.clip(values, -drawing.MAX_VALUE, drawing.MAX_VALUE))
        return BOTTOM - (scaled - self._low) / (self._high - self._low) * (BOTTOM - TOP)

    def ticks(self) -> list[float]:
        found = _ticks(self._low, self._high, integer=self._is_logarithmic)
        return [10.0**each for each in found] if self._is_logarithmic else found


@functools.lru_cache(maxsize=16)
def _ticks(low: float, high: float, integer: bool) -> list[float]:
    locator = ticker.MaxNLocator(5, integer=integer, steps=[1, 2, 5, 10], min_n_ticks=1)
    return [float(each) for each in locator.tick_values(low, high) if low <= each <= high]


def _draw(pen: ImageDraw.ImageDraw, curve: PlottedCurve, axis: _YAxis, x_scale: float) -> None:
    """Draw a curve. A long one becomes its least and greatest value in each column of pixels, so spikes show."""
    xs, ys = LEFT + np.asarray(curve.series.steps) * x_scale, axis.place(np.asarray(curve.series.values))
    if len(xs) > 2 * WIDTH:
        starts = np.linspace(0, len(xs), WIDTH, endpoint=False).astype(int)
        xs, ys = xs[starts].repeat(2), np.stack([np.fmin.reduceat(ys, starts), np.fmax.reduceat(ys, starts)], 1).ravel()
    points, colour = np.stack([xs, ys], 1), _COLOURS.index(curve.colour)
    for before, after in pairwise([-1, *np.flatnonzero(~np.isfinite(ys)), len(ys)]):
        stretch = points[before + 1 : after].ravel().tolist()
        if len(stretch) == 2:
            pen.ellipse([stretch[0] - 3, stretch[1] - 3, stretch[0] + 3, stretch[1] + 3], colour)
        elif stretch:
            pen.line(stretch, colour, 2 if curve.label else 1)


def _mark(pen: ImageDraw.ImageDraw, marks: Marks, best: int | None, x_scale: float) -> None:
    kinds = [(marks.skips, drawing.RED, BOTTOM - 12), (marks.rollbacks, drawing.RED, TOP)]
    kinds += [(marks.restarts, drawing.FAINT, TOP), ([] if best is None else [best], drawing.GREEN, TOP)]
    for steps, colour, top in kinds:
        for x in np.unique(np.round(LEFT + np.asarray(steps) * x_scale)).tolist():
            pen.line([(x, top), (x, BOTTOM)], _COLOURS.index(colour))


def _legend(image: Image.Image, plotted: Sequence[PlottedCurve]) -> None:
    pen, x, y = ImageDraw.Draw(image), 12, HEIGHT - 26
    for curve in (curve for curve in plotted if curve.label):
        name = drawing.label(curve.label.removeprefix("trial "), 24)
        pen.line([(x, y + 8), (x + 14, y + 8)], _COLOURS.index(curve.colour), 3)
        _write(image, name, x + 18, y, 0)
        x += 32 + _lettering(name).width


def _write(image: Image.Image, text: str, x: float, y: float, anchor: float) -> None:
    """Write a label. `anchor` is the share of the text that lies left of `x`."""
    mask = _lettering(text)
    image.paste(_FAINT, (round(x - anchor * mask.width), round(y)), mask)


@functools.lru_cache(maxsize=4096)
def _lettering(text: str) -> Image.Image:
    """A label as a mask. Most labels are the same on every plot, and setting text is the slowest part."""
    mask = Image.new("L", (int(_font(13).getlength(text)) + 1, 17))
    ImageDraw.Draw(mask).text((0, 0), text, 255, _font(13))
    return mask


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size, layout_engine=ImageFont.Layout.BASIC)
