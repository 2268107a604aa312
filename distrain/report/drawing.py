"""Curves and scatter plots as PNG."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distrain.console.formatting import printable
from distrain.results.series import Series, needs_log_scale

WIDTH, HEIGHT, DPI = 1200, 700, 200
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#2563eb", "#ea7317", "#16934f", "#d92d2d", "#8b46d6", "#b4bcc9"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#0d9db0", "#d6409f", "#8a6a3b", "#a3a300")
INK, FAINT = "#1c2330", "#5b6577"
SOFTWARE = "distrain"  # in each file, to tell it from a plot of the user's
MAX_POINTS = 600
MAX_VALUE = 1e100  # matplotlib's own arithmetic overflows well below the largest float

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two dollar signs is not a formula
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": "#c9cfd9",
    "axes.labelcolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "grid.color": "#edf0f4",
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
}


@dataclass(frozen=True)
class PlottedCurve:
    label: str
    series: Series
    colour: str
    width: float = 1.4
    dashed: bool = False


@dataclass(frozen=True)
class Marks:
    """The steps at which things happened."""

    skips: Sequence[int] = ()
    rollbacks: Sequence[int] = ()
    restarts: Sequence[int] = ()
    best: int | None = None


@dataclass(frozen=True)
class Dot:
    """A trial on a scatter plot. Its `place` is a number, or the name of a choice."""

    place: float | str
    score: float
    colour: str
    hollow: bool


def curves(title: str, plotted: Sequence[PlottedCurve], marks: Marks, star: tuple[int, float] | None = None) -> bytes:
    """A PNG of curves. Those with no label lie behind the others. `star` is the best checkpoint's point."""
    picture = io.BytesIO()
    with _axes(title, "step", picture) as axes:
        for curve in plotted:
            _draw(axes, curve)
        values = np.concatenate([np.asarray(curve.series.values) for curve in plotted])
        if needs_log_scale(values[np.isfinite(values)]):
            _use_log_scale(axes, "y")
        elif not np.isfinite(values).any():
            axes.text(0.5, 0.5, "no finite value", color=FAINT, ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        last = last_step(plotted, marks)
        _mark(axes, marks, last, star)
        axes.set_xlim(0, last * 1.02)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True, steps=[1, 2, 2.5, 5, 10]))
    return picture.getvalue()


def scatter(title: str, key: str, dots: Sequence[Dot]) -> bytes:
    """A PNG of scores against the values of `key`. The first dot is the best."""
    picture = io.BytesIO()
    with _axes(title, key, picture) as axes:
        places = _lay_out(axes, [dot.place for dot in dots])
        scores = np.clip([dot.score for dot in dots], -MAX_VALUE, MAX_VALUE)
        for hollow, name in ((True, "cut short"), (False, "finished")):
            if chosen := [i for i, dot in enumerate(dots) if dot.hollow == hollow][::-1]:
                edges = [dots[i].colour for i in chosen]
                axes.scatter(places[chosen], scores[chosen], 42, "white" if hollow else edges, edgecolors=edges)
                axes.scatter([], [], 30, "white" if hollow else FAINT, edgecolors=FAINT, label=name)
        axes.scatter(places[:1], scores[:1], 170, "none", edgecolors=INK, linewidths=0.9, label="best")
        axes.margins(y=0.1)
        if needs_log_scale(scores):
            _use_log_scale(axes, "y")
    return picture.getvalue()


@contextlib.contextmanager
def _axes(title: str, along: str, picture: io.BytesIO) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # see the caption
        figure = Figure(figsize=(WIDTH / DPI, HEIGHT / DPI), dpi=DPI, layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(label(title, 52))
        axes.set_xlabel(label(along, 70))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(tick)
        yield axes
        handles, labels = axes.get_legend_handles_labels()
        if labels:
            columns = max(2, min(6, 80 // (6 + max(map(len, labels)))))
            figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        figure.savefig(picture, format="png", metadata={"Software": SOFTWARE})


def last_step(plotted: Sequence[PlottedCurve], marks: Marks) -> int:
    """Where a plot ends. What ends a run is marked after its last logged point."""
    return max(*(curve.series.steps[-1] for curve in plotted), *marks.skips, *marks.rollbacks, *marks.restarts, 1)


def label(text: str, longest: int) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"


def tick(value: float, position: object = None) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:.6g}M" if abs(value) >= 1e6 else f"{value / 1e3:.6g}k"
    return f"{value:.7g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _use_log_scale(axes: Axes, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_data_interval()
    if high < 1000 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1, 3)))
    axis.set_major_formatter(tick)
    axis.set_minor_formatter(ticker.NullFormatter())


def _draw(axes: Axes, curve: PlottedCurve) -> None:
    """Draw a curve. A long one becomes its means over equal stretches, in a band that keeps every spike in sight."""
    steps, values = np.asarray(curve.series.steps), np.clip(curve.series.values, -MAX_VALUE, MAX_VALUE)
    depth = 2 + curve.width / 10 if curve.label else 1
    if len(steps) > MAX_POINTS:
        starts = np.linspace(0, len(steps), MAX_POINTS, endpoint=False).astype(int)
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        counts = np.add.reduceat(np.isfinite(values).astype(int), starts)
        values = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
        steps = np.maximum.reduceat(steps, starts)
        axes.fill_between(steps, low, high, color=curve.colour, alpha=0.2, linewidth=0.6, zorder=depth)
    known = np.pad(np.isfinite(values), 1)
    dotted = known[1:-1] if len(steps) <= 40 else known[1:-1] & ~known[:-2] & ~known[2:]  # a lone point has no line
    axes.plot(
        steps,
        values,
        label=label(curve.label, 30),
        color=curve.colour,
        linewidth=curve.width,
        linestyle="--" if curve.dashed else "-",
        marker="o" if dotted.any() else "",
        markersize=1.2 + curve.width,
        markevery=np.flatnonzero(dotted).tolist(),
        zorder=depth,
    )


def _mark(axes: Axes, marks: Marks, last: int, star: tuple[int, float] | None) -> None:
    kinds = [
        ("skipped", marks.skips, RED, "-", 0.05),
        ("rollback", marks.rollbacks, RED, "-.", 1),
        ("restart", marks.restarts, FAINT, ":", 1),
        ("best", [] if marks.best is None or star else [marks.best], GREEN, "--", 1),
    ]
    for name, steps, colour, style, height in kinds:
        if apart := list({step * WIDTH // last: step for step in steps}.values()):
            look: dict[str, Any] = {"colors": colour, "linestyles": style, "linewidths": 0.9, "label": name}
            axes.vlines(apart, 0, height, transform=axes.get_xaxis_transform(), zorder=1.5, **look)
    if star:
        axes.plot(*star, "*", color=GREEN, markersize=13, markeredgecolor="white", label="best", zorder=5)


def _lay_out(axes: Axes, places: list[float | str]) -> np.ndarray:
    numbers = [place for place in places if not isinstance(place, str)]
    if len(numbers) < len(places):
        names = sorted(set(map(str, places)))
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(names) > 4 else {}
        axes.set_xticks(range(len(names)), [label(name, 18) for name in names], **slanted)
        axes.set_xlim(-0.5, len(names) - 0.5)
        return np.array([names.index(str(place)) for place in places])
    distinct = sorted(set(numbers))
    axes.update_datalim([(distinct[0], 0), (distinct[-1], 0)], updatey=False)
    if distinct[0] > 0 and distinct[-1] >= 15 * distinct[0]:
        _use_log_scale(axes, "x")
    if len(distinct) <= 6 and len(distinct) < len(numbers):  # a grid
        axes.set_xticks(distinct, [tick(float(f"{value:.4g}")) for value in distinct])
        axes.set_xticks([], minor=True)
    axes.margins(x=0.08)
    return np.array(numbers)
