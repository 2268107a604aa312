"""The page of a sweep."""

import math
from collections import Counter

from distrain.console import formatting
from distrain.console.formatting import counted, duration, number
from distrain.console.trial_table import change
from distrain.report import drawing, markup
from distrain.report.drawing import Dot, Marks, PlottedCurve
from distrain.report.gallery import Gallery, grid
from distrain.report.markup import Markup, section, table, tag, tile
from distrain.report.run_page import settings
from distrain.results import sampling
from distrain.results.series import EPOCH, TRAIN, History, is_engines
from distrain.results.sweep import Sweep, Trial, named
from distrain.storage import Location

PLACES = 100
MAX_ERRORS = 10


def sweep_page(sweep: Sweep, gallery: Gallery) -> str:
    folder, trials = Location(sweep.dir), sweep.ranking()
    colours = dict(zip((trial.name for trial in trials), drawing.PALETTE, strict=False))
    direction = "lowest" if sweep.mode == "min" else "highest"
    validation, training = _curves(sweep, colours, gallery)
    return markup.document(
        folder.name,
        sweep.status,
        f"A sweep for the {direction} {sweep.metric}" + (f"; {sweep.reason}" if sweep.reason else ""),
        _tiles(sweep),
        section("Ranking", _ranking(sweep, colours)),
        section("Validation", grid(validation, large=True)),
        section("Score against each parameter", grid(_scores(sweep, colours, gallery))),
        section("Training", grid(training)),
        section("Changes", table(["what changed", "begun before it"], _changes(sweep))),
        section("Failures", *_failures(trials)),
        section("Settings", settings(folder)),
    )


def _tiles(sweep: Sweep) -> list[Markup]:
    trials, best = sweep.ranking(), sweep.best
    statuses = Counter(trial.status.replace("_", " ") for trial in trials)
    steps = sum(trial.run.step for trial in trials if trial.run)
    tiles = [
        tile("trials", f"{len(trials):,}", ", ".join(f"{count} {status}" for status, count in statuses.items())),
        tile("time", duration(sweep.seconds), f"{counted(steps, 'step')} in all"),
    ]
    if not best:
        return tiles
    chosen = [tile(key, formatting.setting(value), "in the best trial") for key, value in list(best.params.items())[:4]]
    return [
        tile(f"best {sweep.metric}", number(best.value), f"trial {best.name}, step {best.best_step:,}"),
        *chosen,
        *tiles,
    ]


def _ranking(sweep: Sweep, colours: dict[str, str]) -> Markup:
    rows = [
        [
            "" if trial.value is None else str(place),
            tag("span", markup.swatch(colours.get(trial.name, drawing.GREY)), trial.name),
            markup.badge(trial.status),
            *(formatting.setting(trial.params[key]) if key in trial.params else "" for key in sweep.keys),
            "" if trial.value is None else number(trial.value),
            "" if trial.best_step is None else f"{trial.best_step:,}",
            f"{trial.run.step:,}" if trial.run else "",
            duration(trial.run.seconds) if trial.run else "",
        ]
        for place, trial in enumerate(sweep.ranking(), 1)
    ]
    head = ["", "trial", "status", *sweep.keys, f"best {sweep.metric}", "at step", "steps", "time"]
    return table(head, rows, [0, *range(len(head) - 4, len(head))])


def _curves(sweep: Sweep, colours: dict[str, str], gallery: Gallery) -> tuple[list[Markup], list[Markup]]:
    """A figure for each metric of each validation set, and of training."""
    plots: dict[tuple[str, str], list[PlottedCurve]] = {}
    watched = None
    for trial in sweep.ranking():
        history = History(sampling.sample(trial.run, PLACES) if trial.run else ())
        watched = watched or history.watched
        for name in history.metrics(sweep.metric):
            groups = history.of(name)
            if (means := groups.pop(EPOCH, None)) and len(means.steps) > len(groups.get(TRAIN, means).steps):
                groups[TRAIN] = means  # epochs are shorter than windows
            for group, series in groups.items():
                curve = PlottedCurve("", series, drawing.GREY, 0.8)
                if trial.name in colours:
                    curve = PlottedCurve(
                        f"trial {trial.name}", series, colours[trial.name], 2 if trial is sweep.best else 1.1
                    )
                plots.setdefault((group, name), []).append(curve)
    validation: list[Markup] = []
    training: list[Markup] = []
    for (group, name), drawn in plots.items():
        best, star = sweep.best, None
        if best and best.best_step and best.value is not None and (group, name) == (watched, sweep.metric):
            star = (best.best_step, best.value)
        title = name if is_engines(name) else f"{group} {name}"
        rest = sum(not curve.label for curve in drawn)
        caption = f"{title} of {counted(len(drawn), 'trial')}" + f"; the {rest} ranked lowest are grey" * bool(rest)
        matters = name == sweep.metric or is_engines(name)
        figure = gallery.add(title, gallery.curves(title, drawn, Marks(), star, matters), caption)
        (training if group == TRAIN else validation).append(figure)
    return validation, training


def _scores(sweep: Sweep, colours: dict[str, str], gallery: Gallery) -> list[Markup]:
    figures = []
    for key in sweep.keys:
        scored = [(t, t.value) for t in sweep.ranking() if t.value is not None and key in t.params]
        values = [trial.params[key] for trial, _ in scored]
        numeric = all(type(value) in (int, float) and math.isfinite(value) for value in values)
        dots = [
            Dot(
                value if numeric else formatting.setting(value),
                score,
                colours.get(t.name, drawing.GREY),
                t.status != "finished",
            )
            for (t, score), value in zip(scored, values, strict=True)
        ]
        if dots:
            picture = drawing.scatter(f"{sweep.metric} by {key}", key, dots)
            figures.append(gallery.add(f"score by {key}", picture, f"best {sweep.metric} against {key}"))
    return figures


def _changes(sweep: Sweep) -> list[tuple[str, str]]:
    return [(change(each), named(each["trials"])) for each in sweep.changes]


def _failures(trials: list[Trial]) -> list[Markup]:
    """Trials that failed alike share an entry."""
    names: dict[str, list[str]] = {}
    for trial in trials:
        if trial.status == "failed":
            names.setdefault(trial.error or (trial.run and trial.run.error) or trial.reason, []).append(trial.name)
    return [
        markup.verbatim(f"Trial{'s' * (len(failed) > 1)} {', '.join(failed)}", error, opened=not index)
        for index, (error, failed) in enumerate(list(names.items())[:MAX_ERRORS])
    ]
