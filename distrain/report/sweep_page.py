"""Draws the plots of a sweep's page, and gathers the rest of what templates/sweep.html shows."""

import math
from collections import Counter

from distrain.console import formatting
from distrain.report import drawing
from distrain.report.drawing import Dot
from distrain.report.gallery import Gallery, Plot
from distrain.report.overlays import Overlaid, overlay_plots
from distrain.report.rendering import render
from distrain.results import excerpts
from distrain.results.series import History
from distrain.results.sweep import Sweep, Trial, named
from distrain.runs.config_file import shown_config
from distrain.storage import Location

PLACES = 100  # at which a trial's long history is sampled
MAX_ERRORS = 10


def sweep_page(sweep: Sweep, gallery: Gallery) -> str:
    folder, trials = Location(sweep.dir), sweep.ranking()
    colours = dict(zip((trial.name for trial in trials), drawing.PALETTE, strict=False))
    statuses = Counter(formatting.status(trial.status) for trial in trials)
    validation_plots, training_plots = _curve_plots(sweep, colours, gallery)
    return render(
        "sweep.html",
        name=folder.name,
        status=sweep.status,
        reason=sweep.reason,
        settings=shown_config(folder),
        sweep=sweep,
        trials=trials,
        colours=colours,
        statuses=[f"{count} {status}" for status, count in statuses.items()],
        steps=sum(trial.run.step for trial in trials if trial.run),
        validation_plots=validation_plots,
        training_plots=training_plots,
        score_plots=_score_plots(sweep, colours, gallery),
        changes=[(formatting.sweep_change(change), named(change["trials"])) for change in sweep.changes],
        failures=_failures(trials)[:MAX_ERRORS],
    )


def _curve_plots(sweep: Sweep, colours: dict[str, str], gallery: Gallery) -> tuple[list[Plot], list[Plot]]:
    best = sweep.best
    trials = (
        Overlaid(
            f"trial {trial.name}",
            History(excerpts.sample(trial.run, PLACES) if trial.run else ()),
            colours.get(trial.name),
            width=2 if trial is best else 1.1,
        )
        for trial in sweep.ranking()
    )
    best_point = (best.best_step, best.value) if best and best.best_step and best.value is not None else None
    return overlay_plots(trials, "trial", sweep.metric, best_point, gallery)


def _score_plots(sweep: Sweep, colours: dict[str, str], gallery: Gallery) -> list[Plot]:
    plots = []
    for key in sweep.keys:
        scored = [(trial, trial.value) for trial in sweep.ranking() if trial.value is not None and key in trial.params]
        places = [trial.params[key] for trial, _ in scored]
        are_numbers = all(type(place) in (int, float) and math.isfinite(place) for place in places)
        if not are_numbers:
            places = [formatting.setting(place) for place in places]
        dots = [
            Dot(place, score, colours.get(trial.name, drawing.GREY), hollow=trial.status != "finished")
            for (trial, score), place in zip(scored, places, strict=True)
        ]
        if dots:
            png = drawing.scatter(f"{sweep.metric} by {key}", key, dots)
            plots.append(gallery.add(f"score by {key}", png, f"best {sweep.metric} against {key}"))
    return plots


def _failures(trials: list[Trial]) -> list[tuple[str, list[str]]]:
    """Each error, with the names of the trials that failed with it."""
    names: dict[str, list[str]] = {}
    for trial in trials:
        if trial.status == "failed":
            error = trial.error or (trial.run and trial.run.error) or trial.reason
            names.setdefault(error, []).append(trial.name)
    return list(names.items())
