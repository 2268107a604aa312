"""A run in a few lines: at its end, and for `show`."""

import sys

from distrain.console import sparklines
from distrain.console.formatting import change, counted, duration, number, short_path
from distrain.results import sampling
from distrain.results.run import Run
from distrain.results.series import History
from distrain.runs import events

SHOWN_EVENTS = 8


def outcome(run: Run) -> list[str]:
    status = run.status.replace("_", " ") + (f" ({run.reason})" if run.reason else "")
    where = f"step {run.step:,}" + (f" of {run.steps:,}" if run.steps else "")
    lines = [f"{short_path(run.dir)}: {status} at {where}, epoch {run.epoch}, after {duration(run.seconds)}"]
    counts = [counted(run.updates, "update"), f"{run.skipped:,} skipped", counted(run.rollbacks, "rollback")]
    lines.append(f"  steps   {', '.join(counts)}, {counted(max(len(run.attempts) - 1, 0), 'restart')}")
    if run.best:
        score = f"{run.metric} {number(run.best.value)} at step {run.best.step:,}"
        lines.append(f"  best    {short_path(run.best.path)}  ({score})")
    lines.append(f"  latest  {short_path(run.latest.path) if run.latest else 'no checkpoint yet'}")
    return lines


def details(run: Run) -> list[str]:
    lines = [f"  from step {each['step']} on, {change(each)}" for each in run.changes]
    lines += [f"  restarted from step {each['step']}: {each['reason']}" for each in run.attempts if each["reason"]]
    history = History(sampling.sample(run, 2 * sparklines.WIDTH))
    curves = sparklines.curves(history, run.metric, getattr(sys.stdout, "encoding", None) or "ascii")
    for paragraph in (curves, _events(run), [run.error.rstrip()] if run.error else []):
        lines += ["", *paragraph] if paragraph else []
    return lines


def _events(run: Run) -> list[str]:
    found, whole = sampling.last_events(run)
    if not found:
        return []
    heading = f"The last {SHOWN_EVENTS} of {len(found):,} events:" if len(found) > SHOWN_EVENTS else "Events:"
    lines = [heading if whole else "The last of many events:"]
    lines += [f"  {events.describe(event)}" for event in found[-SHOWN_EVENTS:]]
    earlier = [event for event in found[:-SHOWN_EVENTS] if event["kind"] not in sampling.COMMON_EVENTS][-SHOWN_EVENTS:]
    return [*lines, "Before those:", *(f"  {events.describe(event)}" for event in earlier)] if earlier else lines
