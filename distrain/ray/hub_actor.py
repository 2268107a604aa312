"""The hub as a Ray actor. The driver owns it, so it outlives any worker. It imports neither torch nor user code."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from distrain.hub.hub import Hub, News
from distrain.hub.messages import Decision, Pulse, Report, Saved
from distrain.hub.watchdog import Watchdog
from distrain.runs.attempt import Attempt, Ending


@dataclass(frozen=True)
class Member:
    """A worker, as it introduces itself. `actor` is its handle, by which it can be killed."""

    host: str
    node: str
    pid: int
    actor: Any


@dataclass(frozen=True)
class Result:
    """How a worker's part in a job ended. A crash brings its `pulse`; `lost` means that only a peer's death did it."""

    ending: Ending
    pulse: Pulse | None = None
    lost: bool = False


@dataclass(frozen=True)
class Question:
    """A validation whose workers wait for the driver's word."""

    index: int
    step: int
    epoch: int
    rows_seen: int
    decision: Decision


@dataclass
class View:
    """What the driver is told each time it looks. `results` are in the order of their arrival."""

    news: list[News] = field(default_factory=list)
    members: dict[int, Member] = field(default_factory=dict)
    results: dict[int, Result] = field(default_factory=dict)
    question: Question | None = None
    culprits: dict[int, str] = field(default_factory=dict)


class HubActor:
    """Serves one group of workers, job after job. All methods are coroutines on one thread, so none needs a lock."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._view = View()
        self._for_driver = asyncio.Event()
        self._for_workers = asyncio.Event()
        self._address: tuple[str, int] | None = None
        self._gathered: dict[str, dict[int, Any]] = {}
        self._job: tuple[int, bytes] = (0, b"")
        self._hub: Hub | None = None
        self._watchdog = Watchdog(0, workers)
        self._answers: dict[int, Decision] = {}
        self._steered = self._halt = self._dismissed = False

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self._for_workers.wait()

    def _wake_workers(self) -> None:
        self._for_workers.set()
        self._for_workers = asyncio.Event()

    def _tell(self, news: News) -> None:
        waiting = self._view.news
        if news["kind"] == "progress" and waiting and waiting[-1]["kind"] == "progress":
            waiting.pop()
        waiting.append(news)

    # For the driver

    async def begin(self, attempt: Attempt, job: bytes, steered: bool) -> None:
        early = {rank: result for rank, result in self._view.results.items() if result.pulse}  # failed at its start
        self._view = View(news=self._view.news, members=self._view.members, results=early)
        self._hub, self._watchdog = (
            Hub(attempt, self._tell),
            Watchdog(attempt.config.cluster.hang_timeout, self._workers),
        )
        self._job, self._steered, self._halt, self._answers = (self._job[0] + 1, job), steered, False, {}
        self._wake_workers()

    async def watch(self, seconds: float) -> View:
        """Returns after `seconds`, or as soon as there is something to act on."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._for_driver.wait(), seconds)
        self._for_driver.clear()
        if self._view.question:
            self._watchdog.excuse(time.monotonic())
        culprits = self._watchdog.culprits(time.monotonic())
        view, self._view = self._view, replace(self._view, news=[], members={})
        return replace(view, results=dict(view.results), culprits=culprits)

    async def answer(self, index: int, decision: Decision) -> None:
        self._view.question = None
        self._answers = {index: decision}  # every worker has had the one before, or this could not have been asked
        self._watchdog.excuse(time.monotonic())
        self._wake_workers()

    async def halt(self) -> None:
        self._halt = True

    async def finish(self, crashed: Pulse | None) -> Ending | None:
        """Close the job's records. Returns the hub's own failure, if it had one."""
        hub, self._hub = self._hub, None
        if hub:
            hub.close(crashed)
        return hub.failure if hub else None

    async def dismiss(self) -> None:
        self._dismissed = True
        self._wake_workers()

    # For the workers

    async def join(self, rank: int, member: Member, address: tuple[str, int] | None) -> tuple[str, int] | None:
        """Worker 0 brings the address at which all meet. None means that they are not wanted any more."""
        self._view.members[rank] = member
        self._address = address or self._address
        self._for_driver.set()
        self._wake_workers()
        await self._until(lambda: self._address or self._dismissed)
        return self._address

    async def gather(self, topic: str, rank: int, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        values = self._gathered.setdefault(topic, {})
        values[rank] = value
        self._wake_workers()
        await self._until(lambda: len(values) == self._workers)
        return [values[rank] for rank in sorted(values)]

    async def next_job(self, last: int) -> tuple[int, bytes] | None:
        await self._until(lambda: self._job[0] > last or self._dismissed)
        return None if self._dismissed else self._job

    async def receive(self, report: Report) -> None:
        if not self._hub:
            return
        self._hub.receive(report)
        while self._hub.decisions:
            index, decision = self._hub.decisions.popitem()
            if self._steered and decision.value is not None:
                position = self._hub.position
                self._view.question = Question(index, position.step, position.epoch, position.rows_seen, decision)
                self._for_driver.set()
            else:
                await self.answer(index, replace(decision, halt=decision.halt or self._halt))

    async def ask(self, report: Report) -> Decision:
        await self.receive(report)
        await self._until(lambda: report.index in self._answers)
        return self._answers[report.index]

    async def saved(self, saved: Saved) -> None:
        if self._hub:
            self._hub.saved(saved)

    async def beat(self, job: int, rank: int, pulse: Pulse, output: list[tuple[str, str]]) -> bool:
        """Returns whether the job should save and leave."""
        for stream, text in output:
            self._tell({"kind": "output", "stream": stream, "text": f"[worker {rank}] {text}"})
        if job != self._job[0] or not self._hub:
            return False
        self._watchdog.beat(rank, pulse.ticks, pulse.doing, time.monotonic())
        if rank == 0:
            self._hub.beat(pulse)
        return self._halt or self._hub.failure is not None

    async def done(self, rank: int, result: Result) -> None:
        self._view.results[rank] = result
        if result.pulse or len(self._view.results) == self._workers:
            self._for_driver.set()
