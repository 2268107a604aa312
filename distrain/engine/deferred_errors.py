"""Holds back an exception from validation or a callback until all workers know of it, and training is saved."""

import contextlib
import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from distrain.engine.parallel.world import World
from distrain.runs.outcome import Outcome

PATIENCE_SECONDS = 30.0


class WorkerFailed(Exception):
    """Raised on every worker at the same point, once one of them holds an error."""


class Stranded(Exception):
    """This worker holds an error, and the others are stuck in a collective of the user's, which it never reached."""


class DeferredErrors:
    """The error that this worker holds back, if any.

    Each worker posts how far it has come through the user's code, in the group's store, and does not wait. One that
    has failed joins no collective until all the others are through, since theirs may be another one.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._error: BaseException | None = None
        self._sections = self._ticks = 0
        self._store: Any = None
        if world.size > 1:
            group: Any = dist.group.WORLD
            self._store = dist.PrefixStore(f"passed-{world.share(uuid.uuid4().hex)}", group.get_group_store())
            self.show_progress()

    @property
    def holds_one(self) -> bool:
        return self._error is not None

    def hold(self, error: BaseException) -> None:
        self._error = self._error or error
        if self._store:
            self._store.set("failed", "")

    def any_has_failed(self) -> bool:
        """Whether some worker holds an error by now. This waits for none of them."""
        return bool(self._store.check(["failed"])) if self._store else self.holds_one

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Around a section of the user's code that every worker runs."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._world.is_broken_by(error) or isinstance(error, torch.AcceleratorError):
                raise  # nothing can be saved now
            self.hold(error)
        self._sections += 1
        self.show_progress()
        if self._error and self._store:
            self._wait_for_the_others()

    def show_progress(self) -> None:
        if self._store:
            self._ticks += 1
            self._store.set(str(self._world.rank), f"{self._sections} {self._ticks}")

    def wait_while_others_work(self) -> None:
        """Before a collective that the others may reach later than it would wait."""
        with contextlib.suppress(Stranded):
            if self._store:
                self._wait_for_the_others()

    def _wait_for_the_others(self) -> None:
        ranks, seen, moved_at = [str(rank) for rank in range(self._world.size)], None, time.monotonic()
        while time.monotonic() - moved_at < PATIENCE_SECONDS:
            posted = self._store.multi_get(ranks)
            if all(int(each.split()[0]) >= self._sections for each in posted):
                return
            if posted != seen:
                seen, moved_at = posted, time.monotonic()
            self._world.check()
            time.sleep(0.05)
        raise Stranded

    def stop_if_any(self) -> None:
        """A collective."""
        if self._world.any(self.holds_one):
            raise WorkerFailed

    def own_outcome(self) -> Outcome | None:
        return (
            Outcome.crash(self._error, f"worker {self._world.rank} on {socket.gethostname()}") if self._error else None
        )

    def outcome(self) -> Outcome:
        """A collective: the error of the lowest worker that has one."""
        first: Outcome = next(filter(None, self._world.gather(self.own_outcome())))
        return first

    def conclude(self, agreed: Outcome | None) -> Outcome:
        """How a job ends on this worker. `agreed` is how it ended for all of them, or None if this one was stranded."""
        if self._error and (agreed is None or self._world.size == 1):
            raise self._error  # as it was, for the user's program or a debugger; the launcher ends the others
        assert agreed
        return agreed if agreed.status == "failed" else self.own_outcome() or agreed
