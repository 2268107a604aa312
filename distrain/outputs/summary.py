"""A run in a few lines: at its end, and for `show`."""

from distrain.outputs.words import counted, duration, number, short_path
from distrain.runs import events
from distrain.runs.run import Run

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
    lines = [f"  from step {change['step']} on, {change['key']} is {change['new']}" for change in run.changes]
    lines += [f"  restarted from step {each['step']}: {each['reason']}" for each in run.attempts if each["reason"]]
    if run.events:
        rest = len(run.events) - SHOWN_EVENTS
        lines += ["", f"The last {SHOWN_EVENTS} of {len(run.events)} events:" if rest > 0 else "Events:"]
        lines += [f"  {events.describe(event)}" for event in run.events[-SHOWN_EVENTS:]]
        earlier = [event for event in run.events[:-SHOWN_EVENTS] if event["kind"] != "alarm"][-SHOWN_EVENTS:]
        lines += ["Before those:", *(f"  {events.describe(event)}" for event in earlier)] if earlier else []
    return [*lines, "", run.error.rstrip()] if run.error else lines
