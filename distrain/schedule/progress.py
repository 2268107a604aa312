"""Where a run stands, and the progress counters that follow from that."""

from dataclasses import dataclass, field, replace
from typing import Any

from distrain.schedule.plan import MicroBatch, Plan

Counters = dict[str, dict[str, dict[str, int]]]  # event -> "total" or "current" -> stage -> count

# The stored format: a checkpoint's manifest has these keys.
_STORED_POSITION = ("step", "epoch", "row", "rows_seen", "seconds", "settled", "validated", "micro_batch_size")
_STORED_COUNTS = ("updates", "skipped", "rollbacks", "scheduled", "updates_in_epoch", "scheduled_in_epoch")


@dataclass
class Counts:
    """What one optimizer has done: the part that the plan cannot tell."""

    updates: int = 0
    skipped: int = 0
    rollbacks: int = 0
    scheduled: int = 0
    updates_in_epoch: int = 0
    scheduled_in_epoch: int = 0


@dataclass
class Position:
    """How far a run has come.

    `step` steps are taken, the last in `epoch` up to place `row` of its order.

    It is `settled` once whatever follows that step (a validation, an epoch's end) has been done too. `validated` is the
    step of the last validation. `micro_batch_size` is here for when the workers have chosen it.
    """

    step: int = 0
    epoch: int = 0
    row: int = 0
    rows_seen: int = 0
    seconds: float = 0.0
    settled: bool = True
    validated: int = 0
    micro_batch_size: int = 0
    turns: dict[str, Counts] = field(default_factory=dict)

    def total(self, name: str) -> int:
        return sum(getattr(counts, name) for counts in self.turns.values())

    def state_dict(self) -> dict[str, Any]:
        turns = {name: {key: getattr(counts, key) for key in _STORED_COUNTS} for name, counts in self.turns.items()}
        return {key: getattr(self, key) for key in _STORED_POSITION} | {"turns": turns}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Position":
        turns = {name: Counts(**counts) for name, counts in state["turns"].items()}
        return cls(**{key: state[key] for key in _STORED_POSITION}, turns=turns)

    def copy(self) -> "Position":
        return replace(self, turns={name: replace(counts) for name, counts in self.turns.items()})


def counters(plan: Plan, position: Position, underway: MicroBatch | None = None) -> Counters:
    """The counters of an unbroken run at `position`. `underway` is a micro-batch that began and did not end."""
    epoch, row = (underway.epoch, underway.start) if underway else (position.epoch, position.row)
    busy, new_epoch = int(underway is not None), epoch != position.epoch
    at_end = row == plan.epoch_rows
    begun = epoch + int(bool(row or busy))
    epochs = _stages(begun, epoch + at_end) | {"completed": epoch + (at_end and position.settled)}
    batches = plan.batches_before(epoch, row)
    earlier = (epoch - plan.start.epoch) * plan.batches
    found = {
        "epoch": {"total": epochs, "current": dict(epochs)},
        "batch": {
            "total": _stages(earlier + batches + busy, earlier + batches),
            "current": _stages(batches + busy, batches),
        },
    }
    steps_in_epoch = 0 if new_epoch else position.step - plan.steps_before(epoch)
    for name, counts in position.turns.items():
        suffix = f"/{name}" if name else ""
        updates, scheduled = (0, 0) if new_epoch else (counts.updates_in_epoch, counts.scheduled_in_epoch)
        found[f"optimizer_step{suffix}"] = {
            "total": {"ready": position.step, "completed": counts.updates},
            "current": {"ready": steps_in_epoch, "completed": updates},
        }
        found[f"scheduler{suffix}"] = {
            "total": {"ready": counts.scheduled, "completed": counts.scheduled},
            "current": {"ready": scheduled, "completed": scheduled},
        }
    return found


def _stages(begun: int, done: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


def lost_work(reached: Counters, resumed: Counters) -> dict[str, dict[str, int]]:
    """What earlier attempts began past the place that this one resumes from. It stays in the totals' early stages."""
    return {
        event: {
            stage: max(reached[event]["total"][stage] - count, 0)
            for stage, count in scopes["total"].items()
            if stage != "completed"
        }
        for event, scopes in resumed.items()
        if event in reached
    }


def with_lost_work(found: Counters, lost: dict[str, dict[str, int]]) -> Counters:
    for event, stages in lost.items():
        for stage, count in stages.items():
            found[event]["total"][stage] += count
    return found
