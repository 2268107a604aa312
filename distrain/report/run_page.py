"""Draws the plots of a run's page, and gathers the rest of what templates/run.html shows."""

import itertools
from collections import deque
from typing import Any, NamedTuple

from distrain import layout
from distrain.console.formatting import amount, clock, counted, number, run_change
from distrain.metrics.totals import rate_of
from distrain.report import drawing
from distrain.report.drawing import Marks, PlottedCurve
from distrain.report.gallery import Gallery, Plot
from distrain.report.rendering import render
from distrain.results.excerpts import COMMON_EVENTS
from distrain.results.run import Run
from distrain.results.series import EPOCH, TIME, TRAIN, History, is_engine_metric
from distrain.runs import events, journal
from distrain.runs.config_file import shown_config
from distrain.spikes.guard import SKIPPING
from distrain.storage import Location

MAX_EVENTS = 100  # of the common kinds, and as many again of the rarer ones
MAX_TOTALS = 4  # sums that get a tile, and plots of their total and rate
TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "batch_rows": "batch size, in rows",
    "loss_scale": "loss scale",
    "rows_per_second": "rows per second",
    "gpu_memory_gb": "peak GPU memory, in GB",
}
ACTIVITIES = {
    "training": ("Training: forward, backward, exchange of gradients, update and callbacks", drawing.BLUE),
    "data": ("Waiting for data", drawing.ORANGE),
    "validating": ("Validating", drawing.GREEN),
    "saving": ("Saving", drawing.PURPLE),
    "starting": ("Starting", drawing.GREY),
    "healing": ("Healing, after a worker was lost", drawing.RED),
    "redone": ("Steps that had to be taken again", drawing.FAINT),
}


class TimeSpent(NamedTuple):
    what: str
    seconds: float
    share: float
    colour: str


def run_page(run: Run, gallery: Gallery) -> str:
    folder = Location(run.dir)
    history = History(journal.read(folder, layout.METRICS))
    marks, listed_events, total_events = _read_events(run, folder)
    plots = [_metric_plot(run, history, name, marks, gallery) for name in history.metrics(run.metric)]
    return render(
        "run.html",
        name=folder.name,
        status=run.status,
        reason=run.reason,
        settings=shown_config(folder),
        run=run,
        loss=history.get(TRAIN, "loss"),
        task_plots=[plot for plot in plots if not is_engine_metric(plot.name)],
        engine_plots=[plot for plot in plots if is_engine_metric(plot.name)],
        totals=_totals(history),
        time_spent=_time_spent(run),
        speed_plots=_speed_plots(history, marks, gallery),
        timeline=_timeline(run, listed_events),
        listed_events=len(listed_events),
        total_events=total_events,
    )


def _read_events(run: Run, folder: Location) -> tuple[Marks, list[dict[str, Any]], int]:
    """The marks for the plots, the events to list, and how many there are in all."""
    skips, rollbacks, total = [], [], 0
    common: deque[tuple[int, dict[str, Any]]] = deque(maxlen=MAX_EVENTS)
    rare = common.copy()
    for total, event in enumerate(journal.read(folder, layout.EVENTS), 1):
        newest = common if event["kind"] in COMMON_EVENTS else rare
        newest.append((total, event))
        if event["kind"] == "empty" or event.get("action") in SKIPPING:
            skips.append(event["step"])
        elif event["kind"] == "rollback":
            rollbacks.append(event["step"])
    restarts = [attempt["step"] for attempt in run.attempts[1:]]
    marks = Marks(skips, rollbacks, restarts, run.best.step if run.best else None)
    return marks, [event for _, event in sorted([*common, *rare])], total


def _title(name: str) -> str:
    if not is_engine_metric(name):
        return name
    optimizer, _, own = name.rpartition("/")
    return f"{TITLES[own]} ({optimizer})" if optimizer else TITLES[own]


def _metric_plot(run: Run, history: History, name: str, marks: Marks, gallery: Gallery) -> Plot:
    groups = history.of(name)
    if TRAIN in groups and EPOCH in groups and len(groups[TRAIN].steps) >= len(groups[EPOCH].steps):
        del groups[EPOCH]  # they add to the picture only where epochs are shorter than windows
    sets = [group for group in history.groups if group.startswith("valid")]
    colours = dict(zip(sets, itertools.cycle(drawing.PALETTE[1:2] + drawing.PALETTE[3:])))
    curves = []
    for group, series in groups.items():
        if group in colours:
            curves.append(PlottedCurve(group, series, colours[group], width=1.6))
        else:
            curves.append(PlottedCurve(group, series, drawing.BLUE, width=1.2, dashed=group == EPOCH))
    star = None
    if name == run.metric and run.best and run.best.value is not None:
        star = (run.best.step, run.best.value)
    png = gallery.draw_curves(_title(name), curves, marks, star, important=is_engine_metric(name))
    last_values = ", ".join(f"{group} {number(series.values[-1])}" for group, series in groups.items())
    return gallery.add(name, png, f"{name}, last: {last_values}")


def _time_spent(run: Run) -> list[TimeSpent]:
    whole = sum(run.time_spent.values())
    spent = ((ACTIVITIES[name], seconds) for name, seconds in run.time_spent.items() if seconds)
    return [TimeSpent(what, seconds, seconds / whole, colour) for (what, colour), seconds in spent]


def _totals(history: History) -> list[tuple[str, str, str]]:
    """The sums' tiles: each one's name, total and rate."""
    tiles = []
    for name, series in list(history.totals.items())[:MAX_TOTALS]:
        rate = history.usual_rate(name)
        tiles.append((name, amount(series.values[-1]), "" if rate is None else f"{amount(rate)} a second"))
    return tiles


def _speed_plots(history: History, marks: Marks, gallery: Gallery) -> list[Plot]:
    wanted = {name: (TITLES[name], history.get(TIME, name)) for name in ("rows_per_second", "gpu_memory_gb")}
    for name, totals in list(history.totals.items())[:MAX_TOTALS]:
        wanted[rate_of(name)] = (f"{name} per second", history.get(TIME, rate_of(name)))
        wanted[f"totals/{name}"] = (f"{name} in all", totals)
    plots = []
    for name, (title, series) in wanted.items():
        if series:
            png = drawing.curves(title, [PlottedCurve(TRAIN, series, drawing.BLUE, width=1.2)], marks)
            plots.append(gallery.add(name, png, f"{name}, last: {amount(series.values[-1])}"))
    return plots


def _timeline(run: Run, listed_events: list[dict[str, Any]]) -> list[tuple[int, str, str]]:
    """The events, restarts and changes in order: each one's step, its kind, and what happened."""
    rows = []
    for event in listed_events:
        kind = f"{event['kind']} ({event['optimizer']})" if event.get("optimizer") else event["kind"]
        rows.append((event["step"], kind, events.describe(event).partition(": ")[2]))
    for attempt in run.attempts[1:]:
        kind = "change of workers" if "in_place" in attempt else "restart"
        again = f"went on at {clock(attempt['started'])} on {counted(attempt['workers'], 'worker')}"
        rows.append((attempt["step"], kind, f"{attempt['reason']}; {again}" if attempt["reason"] else again))
    rows += [(change["step"], "change", f"from here on, {run_change(change)}") for change in run.changes]
    return sorted(rows, key=lambda row: row[0])
