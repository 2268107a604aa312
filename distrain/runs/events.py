"""Puts a stored event into words, for the console and for `show`."""

from collections.abc import Sequence
from typing import Any

from distrain.spikes.drift import RECENT

_ROWS_SHOWN = 6
_FOLLOWED = {
    "warn": "updated anyway",
    "clip": "updated with the gradient clipped",
    "pass": "skipped, with no alarm",
    "skip": "skipped",
    "probe": "skipped",
    "raise": "skipped, and the run ends",
    "stop": "skipped, and the run ends",
    "level": "the alarms have lasted, so this is the new level, and training goes on",
}


def _name_rows(rows: Sequence[int | str]) -> str:
    if len(rows) > 2 and isinstance(rows[0], int) and list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return f"rows {rows[0]} to {rows[-1]}"
    more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
    return f"row{'s' * (len(rows) != 1)} {', '.join(map(str, rows[:_ROWS_SHOWN]))}{more}"


def describe(event: dict[str, Any]) -> str:
    turn = f" ({event['optimizer']})" if event.get("optimizer") else ""
    return f"step {event['step']}{turn}: {_what(event)}"


def _what(event: dict[str, Any]) -> str:
    if "message" in event:
        return str(event["message"])
    signal = event["signal"].replace("grad_norm", "gradient norm")
    if event["limit"] is None:
        found = f"{signal} is not finite"
    else:
        found = f"{signal} {event['value']:.4g} is past its limit of {event['limit']:.4g}"
    if event["kind"] == "drift":
        return f"training may be diverging slowly: over the last {RECENT} steps, the median {found}"
    return (
        f"{found} (worst loss on worker {event['worker']}; {_name_rows(event['rows'])}): {_FOLLOWED[event['action']]}"
    )
