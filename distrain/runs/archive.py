"""Keeps the history of a run that has no checkpoint, and so starts over."""

from distrain import layout
from distrain.runs import journal
from distrain.runs.config_file import copy_config
from distrain.storage import Location


def keep_history(run: Location) -> Location | None:
    """Moves it to a new folder in `earlier/`, beside the config that gave it. None if there is no history."""
    if not any(next(journal.read(run, name), None) for name in (layout.METRICS, layout.EVENTS)):
        return None
    taken = [int(name) for name in (run / layout.EARLIER).names() if name.isdecimal()]
    kept = run / layout.EARLIER / str(max(taken, default=0) + 1)
    copy_config(run, kept)
    for name in (layout.METADATA, layout.STATUS, layout.ERROR, layout.SKIPS):
        if (run / name).exists():
            (kept / name).write((run / name).read())
    for name in (layout.METRICS, layout.EVENTS):
        (kept / name).write(journal.content(run, name))
    for name in (layout.METRICS, layout.EVENTS):
        journal.Journal(run, name, keep=0).close()
    return kept
