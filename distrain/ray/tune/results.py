"""Validations in the form that Tune's schedulers and searchers read."""

import math
from collections.abc import Mapping
from typing import Any

from distrain import layout
from distrain.checkpoint import store
from distrain.metrics.ranking import usable, watched
from distrain.runs import journal
from distrain.runs.metadata import TrialRecord
from distrain.runs.status import RunStatus
from distrain.sweeps.sweep_state import SweepState

TuneResult = dict[str, Any]
SCORE = "score"
ROWS = "rows"
LENGTH, WARMUP = "total_steps", "warmup_steps"
WORST_LOSS = 1e30


def tune_result(
    metrics: Mapping[str, Any], value: float | None, mode: str, number: int, step: int, rows: int
) -> TuneResult:
    """One validation. `number` counts them, where Tune's own counter would start again after a restart."""
    worst = WORST_LOSS if mode == "min" else -WORST_LOSS
    score = value if usable(value) else worst  # ASHA never stops a trial for NaN
    known = {name: mean for name, mean in metrics.items() if usable(mean) and name not in ("done", "config")}
    return known | {SCORE: score, ROWS: rows, "step": step, "training_iteration": number}


def history(sweep: SweepState, trial: TrialRecord) -> list[TuneResult]:
    """A trial's stored validations, less those that an open trial is going to make again."""
    run = sweep.folder_of(trial)
    metric, mode = sweep.config.validate.metric, sweep.config.validate.mode
    up_to = math.inf
    if trial.state == "open":
        saved = store.committed(run)
        up_to = saved[-1].manifest.position.validated if saved else 0
    length = RunStatus.read(run).steps or 0
    return [
        tune_result(line["metrics"], line["metrics"].get(metric), mode, number, line["step"], line["rows"])
        | {LENGTH: max(length, line["step"], 1), WARMUP: 0}
        for number, line in enumerate(watched(journal.read(run, layout.METRICS)), 1)
        if line["step"] <= up_to
    ]
