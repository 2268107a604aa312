"""The page of one run."""

import itertools
import math
from collections import deque
from typing import Any

import numpy as np

from distrain import layout
from distrain.console.formatting import change, counted, duration, number
from distrain.report import drawing, markup
from distrain.report.drawing import Marks, PlottedCurve
from distrain.report.gallery import Gallery, grid
from distrain.report.markup import Markup, section, table, tag, tile
from distrain.results.run import Run
from distrain.results.sampling import COMMON_EVENTS
from distrain.results.series import EPOCH, TIME, TRAIN, History, Series, is_engines
from distrain.runs import events, journal
from distrain.runs.config_file import shown_config
from distrain.spikes.guard import SKIPPING
from distrain.storage import Location

MAX_EVENTS = 100  # of the common kinds, and as many again of the rarer ones
TITLES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "batch_rows": "batch size, in rows",
    "loss_scale": "loss scale",
    "rows_per_second": "rows per second",
    "gpu_memory_gb": "peak GPU memory, in GB",
}


def run_page(run: Run, gallery: Gallery) -> str:
    folder = Location(run.dir)
    history = History(journal.read(folder, layout.METRICS))
    marks, noted, total = _read_events(run, folder)
    names = history.metrics(run.metric)
    figures = {name: _plot(run, history, name, marks, gallery) for name in names}
    nothing = "" if names else tag("p", "Nothing has been logged yet.")
    shown = f"{len(noted)} of {total:,} are listed; {layout.EVENTS} has all." if total > len(noted) else ""
    started = f"Started {_clock(run.attempts[0]['started'])}" if run.attempts else "Not started"
    return markup.document(
        folder.name,
        run.status,
        f"{started}; {run.reason}" if run.reason else started,
        _tiles(run, history),
        section("Failure", markup.verbatim(layout.ERROR, run.error, opened=True) if run.error else ""),
        section("Metrics", nothing, grid((figures[name] for name in names if not is_engines(name)), large=True)),
        section("Optimization", grid(figures[name] for name in names if is_engines(name))),
        section("Where the time went", *_time(run, history, marks, gallery)),
        section("Events", _events(run, noted), shown and tag("p", shown)),
        section("Checkpoints", _checkpoints(run)),
        section("Settings", settings(folder)),
    )


def settings(folder: Location) -> str:
    shown = shown_config(folder)
    return markup.verbatim(layout.CONFIG, shown) if shown else ""


def _clock(stamp: str) -> str:
    return stamp.replace("T", " ").replace("+00:00", " UTC")


def _read_events(run: Run, folder: Location) -> tuple[Marks, list[dict[str, Any]], int]:
    """The marks for the plots, the events to list, and how many there are in all."""
    skips, rollbacks, total = [], [], 0
    alarms: deque[tuple[int, dict[str, Any]]] = deque(maxlen=MAX_EVENTS)
    others = alarms.copy()
    for total, event in enumerate(journal.read(folder, layout.EVENTS), 1):
        (alarms if event["kind"] in COMMON_EVENTS else others).append((total, event))
        if event["kind"] == "empty" or event.get("action") in SKIPPING:
            skips.append(event["step"])
        elif event["kind"] == "rollback":
            rollbacks.append(event["step"])
    marks = Marks(skips, rollbacks, [each["step"] for each in run.attempts[1:]], run.best.step if run.best else None)
    return marks, [event for _, event in sorted([*alarms, *others])], total


def _tiles(run: Run, history: History) -> list[Markup]:
    tiles = []
    if run.best:
        tiles.append(tile(f"best {run.metric}", number(run.best.value), f"at step {run.best.step:,}"))
    elif loss := history.get(TRAIN, "loss"):
        tiles.append(tile("last training loss", _last(loss), f"at step {loss.steps[-1]:,}"))
    length = f"of {run.steps:,}, in epoch {run.epoch}" if run.steps else ""
    workers = f"on {counted(run.attempts[-1]['workers'], 'worker')}" if run.attempts else ""
    return [
        *tiles,
        tile("steps", f"{run.step:,}", length),
        tile("time", duration(run.seconds), workers),
        tile("skipped", f"{run.skipped:,}", counted(run.updates, "update")),
        tile("rollbacks", f"{run.rollbacks:,}"),
        tile("restarts", f"{max(len(run.attempts) - 1, 0):,}"),
    ]


def _last(series: Series) -> str:
    return number(None if math.isnan(series.values[-1]) else series.values[-1])


def _title(name: str) -> str:
    optimizer, _, own = name.rpartition("/")
    return f"{TITLES[own]} ({optimizer})" if optimizer else TITLES[own]


def _plot(run: Run, history: History, name: str, marks: Marks, gallery: Gallery) -> Markup:
    groups = history.of(name)
    if TRAIN in groups and EPOCH in groups and len(groups[TRAIN].steps) >= len(groups[EPOCH].steps):
        del groups[EPOCH]  # they add to the picture only where epochs are shorter than windows
    sets = [group for group in history.groups if group.startswith("valid")]
    colours = dict(zip(sets, itertools.cycle(drawing.PALETTE[1:2] + drawing.PALETTE[3:])))
    drawn = [
        PlottedCurve(group, series, colours.get(group, drawing.BLUE), 1.6 if group in colours else 1.2, group == EPOCH)
        for group, series in groups.items()
    ]
    best = run.best
    star = (best.step, best.value) if best and best.value is not None and name == run.metric else None
    picture = gallery.curves(_title(name) if is_engines(name) else name, drawn, marks, star, is_engines(name))
    lasts = ", ".join(f"{group} {_last(series)}" for group, series in groups.items())
    return gallery.add(name, picture, f"{name}, last: {lasts}")


def _time(run: Run, history: History, marks: Marks, gallery: Gallery) -> list[Markup]:
    def spent(name: str) -> float:
        """The timing is a window's mean, by step and by worker."""
        series = history.get(TIME, name)
        return float(np.nansum(np.diff(series.steps, prepend=0) * series.values)) if series else 0.0

    windows = history.get(TIME, "seconds")
    if not windows:
        return []
    logged = float(np.nansum(windows.values))
    whole = logged if windows.steps[-1] < run.step else max(run.seconds, logged)  # the open window is not split yet
    computing, waiting = spent("compute_seconds"), spent("data_seconds")
    parts = [
        ("Forward, backward, exchange of gradients and update", computing, drawing.BLUE),
        ("Waiting for data", waiting, drawing.ORANGE),
        ("Validation, checkpoints, callbacks and logging", max(whole - computing - waiting, 0), drawing.GREY),
    ]
    whole = sum(seconds for _, seconds, _ in parts) or 1
    bar = [tag("div", title=what, style=f"flex:{seconds / whole:.5f};background:{c}") for what, seconds, c in parts]
    rows = [(tag("span", markup.swatch(c), what), duration(t), f"{t / whole:.0%}") for what, t, c in parts]
    figures = [
        gallery.add(
            name,
            drawing.curves(TITLES[name], [PlottedCurve(TRAIN, series, drawing.BLUE, 1.2)], marks),
            f"{name}, last: {_last(series)}",
        )
        for name in ("rows_per_second", "gpu_memory_gb")
        if (series := history.get(TIME, name))
    ]
    note = tag("p", "Start-up, and steps that a restart made the run take again, are not counted.")
    split = tag("div", tag("div", *bar, kind="bar"), table(["", "time", "share"], rows, [1, 2]), note, kind="split")
    return [grid([split, *figures])]


def _events(run: Run, noted: list[dict[str, Any]]) -> Markup:
    rows = []
    for event in noted:
        kind = f"{event['kind']} ({event['optimizer']})" if event.get("optimizer") else event["kind"]
        rows.append((event["step"], kind, events.describe(event).partition(": ")[2]))
    for each in run.attempts[1:]:
        again = f"went on at {_clock(each['started'])} on {counted(each['workers'], 'worker')}"
        rows.append((each["step"], "restart", f"{each['reason']}; {again}" if each["reason"] else again))
    rows += [(each["step"], "change", f"from here on, {change(each)}") for each in run.changes]
    rows.sort(key=lambda row: row[0])
    return table(["step", "kind", "what happened"], ((f"{step:,}", *rest) for step, *rest in rows), [0])


def _checkpoints(run: Run) -> Markup:
    rows = [
        (
            f"{each.step:,}",
            "" if each.value is None else number(each.value),
            f"{layout.CHECKPOINTS}/{each.folder.name}"
            + "".join(f" ({role})" for role, chosen in (("best", run.best), ("latest", run.latest)) if each is chosen),
        )
        for each in run.checkpoints
    ]
    return table(["step", run.metric if run.best else "", "folder"], rows, [0, 1])
