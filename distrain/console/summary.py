"""A run in a few lines: at its end, and for `show`."""

import sys
from typing import Any

from distrain.console import sparklines
from distrain.console.formatting import amount, counted, duration, number, run_change, short_path, status
from distrain.results import excerpts
from distrain.results.run import Run
from distrain.results.series import History
from distrain.runs import events

SHOWN_EVENTS = 8


def outcome(run: Run) -> list[str]:
    state = f"{status(run.status)} ({run.reason})" if run.reason else status(run.status)
    where = f"step {run.step:,} of {run.steps:,}" if run.steps else f"step {run.step:,}"
    lines = [f"{short_path(run.dir)}: {state} at {where}, epoch {run.epoch}, after {duration(run.seconds)}"]
    counts = [counted(run.updates, "update"), f"{run.skipped:,} skipped", counted(run.rollbacks, "rollback")]
    in_place = sum("in_place" in each for each in run.attempts)
    counts.append(counted(max(len(run.attempts) - in_place - 1, 0), "restart"))
    if in_place:
        counts.append(f"{counted(in_place, 'change')} of workers")
    lines.append(f"  steps   {', '.join(counts)}")
    if run.best:
        score = f"{run.metric} {number(run.best.value)} at step {run.best.step:,}"
        lines.append(f"  best    {short_path(run.best.path)}  ({score})")
    lines.append(f"  latest  {short_path(run.latest.path) if run.latest else 'no checkpoint yet'}")
    return lines


def details(run: Run) -> list[str]:
    history = History(excerpts.sample(run, 2 * sparklines.WIDTH))
    lines = [*_time(run), *(_total(history, name) for name in history.totals)]
    lines += [
        f"  source  {name}: {each['drawn']:,} rows drawn of {each['rows']:,}, {each['passes']:.2f} passes"
        for name, each in run.sources.items()
    ]
    lines += [f"  from step {each['step']} on, {run_change(each)}" for each in run.changes]
    reasoned = [each for each in run.attempts if each["reason"]]
    lines += [f"  {_went_on(each)} step {each['step']}: {each['reason']}" for each in reasoned[-SHOWN_EVENTS:]]
    curves = sparklines.curves(history, run.metric, getattr(sys.stdout, "encoding", None) or "ascii")
    for paragraph in (curves, _events(run), [run.error.rstrip()] if run.error else []):
        if paragraph:
            lines += ["", *paragraph]
    return lines


def _time(run: Run) -> list[str]:
    if not (whole := sum(run.time_spent.values())):
        return []
    shares = {name: seconds / whole for name, seconds in run.time_spent.items()}
    others = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if name != "training" and share >= 0.005)
    lines = [f"  time    {shares['training']:.0%} of {duration(whole)} was training{'; ' * bool(others)}{others}"]
    return [*lines, f"  slow    {run.slow_worker}"] if run.slow_worker else lines


def _went_on(attempt: dict[str, Any]) -> str:
    return f"went on with {counted(attempt['workers'], 'worker')} at" if "in_place" in attempt else "restarted from"


def _total(history: History, name: str) -> str:
    total, rate = f"  total   {amount(history.totals[name].values[-1])} {name}", history.usual_rate(name)
    return total if rate is None else f"{total}, {amount(rate)} a second"


def _events(run: Run) -> list[str]:
    found, are_all = excerpts.last_events(run)
    if not found:
        return []
    if not are_all:
        lines = ["The last of many events:"]
    elif len(found) > SHOWN_EVENTS:
        lines = [f"The last {SHOWN_EVENTS} of {len(found):,} events:"]
    else:
        lines = ["Events:"]
    lines += [f"  {events.describe(event)}" for event in found[-SHOWN_EVENTS:]]
    earlier = [event for event in found[:-SHOWN_EVENTS] if event["kind"] not in excerpts.COMMON_EVENTS][-SHOWN_EVENTS:]
    if earlier:
        lines += ["Before those:", *(f"  {events.describe(event)}" for event in earlier)]
    return lines
