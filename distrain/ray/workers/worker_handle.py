"""The driver's side of one worker actor: its calls under way, and whether it still lives."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrain.ray.cluster import processes
from distrain.ray.cluster.resources import Demand
from distrain.ray.cluster.worker_checks import versions
from distrain.ray.internals.train import actor_options
from distrain.ray.workers.liveness import Finding, Silence
from distrain.ray.workers.orders import WorkerInfo
from distrain.ray.workers.worker_actor import CONCURRENCY_GROUPS, WorkerActor

_OPTIONS: dict[str, Any] = {"concurrency_groups": CONCURRENCY_GROUPS, "enable_task_events": False}
_ACTOR: Any = ray.remote(**_OPTIONS)(WorkerActor)
_SEES_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class Place(NamedTuple):
    """A reservation for one worker. Ray moves it to another host if its own dies."""

    group: PlacementGroup
    bundle: int


class WorkerHandle:
    """A worker is placed once it has its `info`, and then has `started` once it has imported torch.

    It is `fit` unless its host lacks something. Once it is `lost`, which says how, it has been killed.
    """

    def __init__(self, demand: Demand, place: Place) -> None:
        gpus = demand.bundle.get("GPU", 0)
        options = actor_options(demand.bundle) | ({"runtime_env": _SEES_ALL_GPUS} if gpus else {})
        self.place = place
        self.actor = _ACTOR.options(scheduling_strategy=PlacementGroupSchedulingStrategy(*place), **options).remote()
        self.info: WorkerInfo | None = None
        self.started = self.fit = False
        self.lost = ""
        self.preparing_for = self.ready_for = 0  # jobs whose task it was told to build, and has built
        self._calls: dict[Any, Callable[[Any], None]] = {}
        self._silence: Silence | None = None
        self._heard_at = 0.0
        self.call("describe", then=self._on_answer)
        self.call("live")
        self.call("start", versions(), 0 < gpus <= 0.5, then=self._on_start)

    def call(self, method: str, *arguments: Any, then: Callable[[Any], None] = lambda result: None) -> None:
        """`then` gets the result in a later `collect`, unless the worker is lost first."""
        if not self.lost:
            self._calls[getattr(self.actor, method).remote(*arguments)] = then

    @property
    def references(self) -> list[Any]:
        return list(self._calls)

    def collect(self, reference: Any) -> None:
        if not (then := self._calls.pop(reference, None)):
            return
        try:
            result = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            self.lose(f"failed: {error.cause!r}")
        except ray.exceptions.RayError:
            self.lose("died")
        else:
            then(result)

    def stand_by(self, job: int, packed: Any, hub: Any, workers: int) -> None:
        """Has it build this job's task, unless it was told to already."""
        if self.fit and self.preparing_for != job:
            self.preparing_for = job
            self.call("stand_by", job, packed, hub, workers, then=lambda _: setattr(self, "ready_for", job))

    def _on_start(self, is_fit: bool) -> None:
        self.started, self.fit = True, is_fit

    def _on_answer(self, info: WorkerInfo) -> None:
        self.info, self._silence, self._heard_at = info, None, time.monotonic()

    def check_liveness(self, interval: float, is_reachable: Callable[[str], bool]) -> None:
        """Calls it every `interval` seconds. `is_reachable` says whether a node answers at all."""
        now, silence = time.monotonic(), self._silence
        if self.lost or not self.info:
            return
        if not silence:
            if now - self._heard_at >= interval:
                self._silence = Silence(now)
                self.call("describe", then=self._on_answer)
            return
        finding = silence.judge(now)
        if finding is Finding.ASK_HOST:
            answer = processes.on_node(self.info.node, processes.is_running, self.info.pid)
            self._calls[answer] = lambda is_running: silence.on_answer(is_running, time.monotonic())
        elif finding is Finding.FROZEN:
            self.lose("is frozen")
        elif finding is Finding.HOST_IS_SILENT and not is_reachable(self.info.node):
            self.lose("is cut off")

    def lose(self, how: str) -> None:
        if not self.lost:
            self.lost, self._calls = how, {}
            ray.kill(self.actor)
