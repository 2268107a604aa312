"""Validations in the form that Tune's schedulers and searchers read."""

from collections.abc import Mapping
from typing import Any

from distrain.metrics.ranking import usable
from distrain.runs import journal, layout
from distrain.runs.run import watched
from distrain.storage import Location

Result = dict[str, Any]
SCORE = "score"
ROWS = "rows"
HOPELESS = 1e30


def result(metrics: Mapping[str, Any], value: float | None, mode: str, number: int, step: int, rows: int) -> Result:
    """`number` counts the run's validations, where Tune's own counter would start again after a restart.

    ASHA never stops a trial for NaN, so that is given as a very bad score.
    """
    score = value if usable(value) else HOPELESS if mode == "min" else -HOPELESS
    known = {name: mean for name, mean in metrics.items() if usable(mean) and name not in ("done", "config")}
    return known | {SCORE: score, ROWS: rows, "step": step, "training_iteration": number}


def stored(run: Location, metric: str, mode: str, up_to: float) -> list[Result]:
    """What a run reported up to a step."""
    return [
        result(line["metrics"], line["metrics"].get(metric), mode, number, line["step"], line["rows"])
        for number, line in enumerate(watched(journal.read(run, layout.METRICS)), 1)
        if line["step"] <= up_to
    ]
