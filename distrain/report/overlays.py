"""Plots in which several runs, or a sweep's trials, each have a curve."""

from collections.abc import Iterable
from typing import NamedTuple

from distrain.console import formatting
from distrain.report import drawing
from distrain.report.drawing import Marks, PlottedCurve
from distrain.report.gallery import Gallery, Plot
from distrain.results.series import EPOCH, TRAIN, History, is_engine_metric


class Overlaid(NamedTuple):
    """One run's history and the look of its curves. Without a `colour` they are grey, and have no label."""

    label: str
    history: History
    colour: str | None
    width: float


def overlay_plots(
    runs: Iterable[Overlaid], noun: str, metric: str, best: tuple[int, float] | None, gallery: Gallery
) -> tuple[list[Plot], list[Plot]]:
    """A plot for each metric of each validation set, and one for each metric of training.

    `noun` is what a run is called in captions. `best` is a step and a value of `metric`, which is marked.
    """
    all_curves: dict[tuple[str, str], list[PlottedCurve]] = {}
    watched = None
    for label, history, colour, width in runs:
        watched = watched or history.watched
        for name in history.metrics(metric):
            groups = history.of(name)
            if (means := groups.pop(EPOCH, None)) and len(means.steps) > len(groups.get(TRAIN, means).steps):
                groups[TRAIN] = means  # epochs are shorter than windows
            for group, series in groups.items():
                if colour:
                    curve = PlottedCurve(label, series, colour, width)
                else:
                    curve = PlottedCurve("", series, drawing.GREY, width=0.8)
                all_curves.setdefault((group, name), []).append(curve)
    validation, training = [], []
    for (group, name), curves in all_curves.items():
        title = name if is_engine_metric(name) else f"{group} {name}"
        star = best if (group, name) == (watched, metric) else None
        important = name == metric or is_engine_metric(name)
        caption = f"{title} of {formatting.counted(len(curves), noun)}"
        if grey := sum(not curve.label for curve in curves):
            caption += f"; the {grey} ranked lowest are grey"
        plot = gallery.add(title, gallery.draw_curves(title, curves, Marks(), star, important), caption)
        if group == TRAIN:
            training.append(plot)
        else:
            validation.append(plot)
    return validation, training
