"""The counts in a run's status.json."""

from typing import Any

from distrain.plan import Plan
from distrain.progress import Position, counters
from distrain.runs import layout
from distrain.runs.checkpoints import Checkpoint
from distrain.storage import Location


def counts_at(position: Position, plan: Plan) -> dict[str, Any]:
    totals = {name: position.total(name) for name in ("updates", "skipped", "rollbacks")}
    return {"step": position.step, "steps": plan.length, "epoch": position.epoch, **totals, "seconds": position.seconds}


def catch_up(run: Location, last: Checkpoint, plan: Plan) -> None:
    """A kill or a full disk may have come between a run's last checkpoint and the status that tells of it."""
    status = layout.read_status(run)
    if status.get("saved") != last.step:
        position = Position.restore(last.manifest["position"])
        status |= counts_at(position, plan) | {"saved": last.step, "progress": counters(plan, position)}
        (run / layout.STATUS).write_json(status, durable=False)
    (run / layout.ERROR).remove()
