"""Which of a trial's validations its scheduler hears, and what its commands mean: a state machine on step numbers.

Workers that restart from a checkpoint make some validations again. The scheduler must hear each only once, and a trial
that it has stopped must stop at that step however often it crashes first.
"""

from enum import Enum, auto


class Command(Enum):
    """The scheduler's answer to a validation."""

    CONTINUE = auto()
    PAUSE = auto()
    STOP = auto()


class Action(Enum):
    """What to do with a validation."""

    CONTINUE = auto()  # the scheduler has heard it before
    STOP = auto()  # the scheduler has stopped the trial here before
    REPORT_AT_END = auto()  # the trial ends anyway, and the scheduler hears of both together
    REPORT_AND_WAIT = auto()
    WAIT = auto()  # it has been reported, and is not answered yet


class TrialPolicy:
    """The decisions for a trial from when Tune starts it until it ends or is paused."""

    def __init__(self, stop_at: int | None = None) -> None:
        """`stop_at` is the step at which the scheduler has stopped the trial, if it then did not get to save."""
        self._stop_at = stop_at
        self._length = 0
        self._awaited: int | None = None
        self.last_reported: int | None = None

    def begin(self, length: int, last_reported: int | None) -> None:
        """The trial is about to train, up to `length` steps. `last_reported` is the step of its last validation."""
        self._length, self.last_reported = length, last_reported

    def on_validation(self, step: int, *, stops_early: bool) -> Action:
        """`stops_early` is whether the run's own rules, such as its patience, end it here."""
        if self._stop_at is not None:
            return Action.STOP if step >= self._stop_at else Action.CONTINUE
        if step == self._awaited:
            return Action.WAIT
        is_redone = self.last_reported is not None and step <= self.last_reported
        if is_redone or self._awaited is not None:
            return Action.CONTINUE
        self.last_reported = step
        if stops_early or step >= self._length:
            return Action.REPORT_AT_END
        self._awaited = step
        return Action.REPORT_AND_WAIT

    def on_command(self, command: Command) -> None:
        """The scheduler has answered the validation that was waiting."""
        if command is Command.STOP:
            self._stop_at = self._awaited
        self._awaited = None
