"""Where a worker's loop stood when it ended, with whatever was half done taken back."""

from dataclasses import dataclass, replace
from typing import Any

from distrain.engine.callbacks import Call
from distrain.engine.rollback.spike_handler import Investigation
from distrain.engine.step import StepResult
from distrain.hub.messages import Report
from distrain.schedule.progress import Position


@dataclass(frozen=True)
class Cut:
    """All that a new loop needs in order to go on, apart from the train state and the callbacks.

    `taken` are the turns of the next step that have updated already. `call` is the last hook, which is not to be called
    again as far as it got. `reports` are those that the hub may lack, and `next_report` is the index after theirs.
    """

    position: Position
    taken: list[StepResult]
    investigation: Investigation | None
    call: Call | None
    early_stop: str
    save_is_due: bool
    reports: list[Report]
    next_report: int
    times_heard: int
    rollback: dict[str, Any]
    reducers: list[dict[str, Any]]
    frozen: dict[str, Any]

    @property
    def progress(self) -> tuple[int, ...]:
        """Orders the cuts of one group's workers."""
        return self.times_heard, self.position.step, len(self.taken), self.next_report

    @property
    def likeness(self) -> Any:
        """Workers of one group that agree in this hold the same train state. Half a rollback is like no other."""
        call = self.call and (self.call.hook, self.call.step, self.call.done)
        is_probing = self.investigation is not None
        if self.investigation and self.investigation.has_rewound:
            return None
        events = len(self.reports[-1].mark.events) if self.reports[-1].mark else 0
        return self.progress, replace(self.position, seconds=0.0), call, is_probing, events

    @property
    def is_between_steps(self) -> bool:
        return not (self.taken or self.investigation)
