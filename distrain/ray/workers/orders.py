"""What passes between the driver and a worker."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from distrain.hub.messages import Heartbeat
from distrain.ray.workers.restart_policy import Exit
from distrain.runs.outcome import Outcome


@dataclass(frozen=True)
class WorkerInfo:
    """A worker, as it introduces itself."""

    host: str
    node: str
    pid: int


class Duty(Enum):
    """What a group of workers is to do with an attempt."""

    START = auto()
    TAKE_OVER = auto()  # from where the survivors of the last group stand
    SAVE = auto()  # there, and no more


@dataclass(frozen=True)
class Order:
    """A worker's part in one `generation`: a stretch of an attempt, the `job`, in which no worker comes or goes.

    `group` is the generation that formed the process group, which may be an earlier job's. `nodes` and `hosts` are by
    rank, and `scratch` is a folder on the driver's host.
    """

    job: int
    duty: Duty
    generation: int
    group: int
    rank: int
    nodes: list[str]
    hosts: list[str]
    hub: Any
    scratch: str


@dataclass(frozen=True)
class WorkerResult:
    """How a worker's part in a generation ended. One that raised brings its last `heartbeat`."""

    outcome: Outcome
    exit: Exit = Exit.RETURNED
    heartbeat: Heartbeat | None = None
