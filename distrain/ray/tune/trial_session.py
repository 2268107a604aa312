"""One stretch of a trial on a worker group: from when Tune starts it until it ends or is paused."""

import queue
from dataclasses import replace

from distrain.hub.messages import Decision
from distrain.ray.tune.results import LENGTH, WARMUP, TuneResult, tune_result
from distrain.ray.workers.hub_actor import PendingValidation
from distrain.runs.outcome import SCHEDULER
from distrain.sweeps.trial_policy import Action, Command, TrialPolicy

WAIT_SECONDS = 0.25


class TrialSession:
    """Passes validations from the supervisor's thread to Tune's, and the scheduler's commands back."""

    def __init__(self, mode: str, stop_at: int | None = None) -> None:
        self._mode, self._policy = mode, TrialPolicy(stop_at)
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._validations = 0
        self._lengths: dict[str, int] = {}
        self._final_result: TuneResult = {}
        self._has_ended = False
        self.results: queue.SimpleQueue[TuneResult] = queue.SimpleQueue()
        self.is_paused = False

    # For Tune's threads

    def send(self, command: Command) -> None:
        if command is Command.PAUSE:
            self.is_paused = True
        self._commands.put(command)

    @property
    def stoppable_at(self) -> int | None:
        """The step at which a command would stop the workers. None if they are not going to read one."""
        return None if self.is_paused or self._has_ended else self._policy.last_reported

    # For the supervisor's thread

    def begin(self, history: list[TuneResult], length: int, warmup: int) -> None:
        """`history` has the validations that the scheduler has heard."""
        self._validations, self._lengths = len(history), {LENGTH: length, WARMUP: warmup}
        self._policy.begin(length, history[-1]["step"] if history else None)

    def on_validation(self, validation: PendingValidation, halted: bool) -> Decision | None:
        """The answer for the workers, or None while the scheduler has given none."""
        decision = validation.decision
        action = self._policy.on_validation(validation.step, stops_early=bool(decision.stop))
        if action is Action.CONTINUE:
            return decision
        if action is Action.STOP:
            return replace(decision, stop=SCHEDULER)
        if action is Action.REPORT_AT_END:
            self._final_result = self._next_result(validation)
            return decision
        if action is Action.REPORT_AND_WAIT:
            self.results.put(self._next_result(validation))
        try:
            command = self._commands.get(timeout=WAIT_SECONDS)
        except queue.Empty:
            return replace(decision, halt=True) if halted else None
        self._policy.on_command(command)
        return replace(decision, stop=SCHEDULER if command is Command.STOP else "", halt=command is Command.PAUSE)

    def end(self) -> None:
        self._has_ended = True
        self.results.put(self._final_result | {"done": True})

    def _next_result(self, validation: PendingValidation) -> TuneResult:
        self._validations += 1
        metrics, value = validation.decision.metrics, validation.decision.value
        result = tune_result(metrics, value, self._mode, self._validations, validation.step, validation.rows_seen)
        return result | self._lengths
