"""Runs on the warm pools what Tune asks of its trials."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from distrain import data
from distrain.config.data import Data
from distrain.errors import HostError
from distrain.launch.training import meet_data
from distrain.outputs.board import Board
from distrain.ray.pool import Pool
from distrain.ray.training import prepare_data
from distrain.ray.tune import results
from distrain.ray.tune.pools import Pools
from distrain.ray.tune.results import Result
from distrain.ray.tune.space import Point, Space
from distrain.ray.tune.stint import Stint
from distrain.runs import layout
from distrain.runs.ending import SCHEDULER, Ending
from distrain.runs.owner import OwnedRun
from distrain.sweeps.donors import Donors, Pointer
from distrain.sweeps.ledger import Entry, Ledger
from distrain.sweeps.trials import trial_config
from distrain.sweeps.warmup import warmup_steps


@dataclass
class _Active:
    stint: Stint
    thread: threading.Thread


class Dispatcher:
    """`advance` and `save` are called for Tune's trials, each from a thread of its own; the rest by Tune's loop."""

    def __init__(
        self,
        ledger: Ledger,
        space: Space,
        pools: Pools,
        board: Board,
        halted: Callable[[], bool],
        prepared: Data,
    ) -> None:
        self._ledger, self._space, self._board, self._clones = ledger, space, board, ledger.tune.is_pbt
        self._halted, self._pools, self.size = halted, pools, len(pools)
        self.fatal: BaseException | None = None
        self.global_state = threading.Lock()  # held while importing the user's code, or using the global generators
        self._donors, self._prepared = Donors(ledger.folder), [prepared]
        self._entries: dict[str, Entry] = {}
        self._active: dict[str, _Active] = {}

    def know(self, trial_id: str, entry: Entry) -> None:
        self._entries[trial_id] = entry

    def halted(self) -> bool:
        return self.fatal is not None or self._halted()

    def advance(self, trial_id: str, point: Point, pointer: Pointer | None) -> Result:
        """Train up to the next validation, or the end."""
        entry = self._entries[trial_id]
        active = self._active.get(entry.name)
        if active and not active.stint.paused:
            active.stint.say("go")
        else:
            self._wait_for(entry)
            active = self._start(entry, point, pointer)
        return active.stint.results.get()

    def save(self, trial_id: str) -> Pointer:
        """A checkpoint is written after its validation has been answered, so to have one the trial pauses."""
        entry = self._entries[trial_id]
        self.pause(entry)
        self._wait_for(entry)
        return self._donors.offer(entry.name, self._ledger.folder_of(entry)) if self._clones else {"trial": entry.name}

    def pause(self, entry: Entry) -> None:
        if (active := self._active.get(entry.name)) and not active.stint.paused:
            active.stint.say("pause")

    def stop(self, entry: Entry) -> None:
        active = self._active.get(entry.name)
        if active and active.stint.history and not active.stint.paused:
            # First, so that a kill cannot undo the scheduler's decision.
            self._ledger.update(entry, state="stopped", stop_at=active.stint.history[-1]["step"])
            active.stint.say("stop")
            return
        self._wait_for(entry)
        folder = self._ledger.folder_of(entry)
        if status := layout.read_status(folder):
            (folder / layout.STATUS).write_json(status | {"status": "stopped_early", "reason": SCHEDULER})
        self._record(entry, Ending("stopped_early", SCHEDULER))

    def finish(self) -> None:
        """Waits for the trials that are still saving."""
        for entry in self._ledger.entries:
            self._wait_for(entry)
        if not self._ledger.lease.lost:
            self._donors.clear()

    def _wait_for(self, entry: Entry) -> None:
        if active := self._active.get(entry.name):
            active.thread.join()

    def _start(self, entry: Entry, point: Point, pointer: Pointer | None) -> _Active:
        stint = Stint(self._ledger.config.validate.mode, entry.stop_at)
        thread = threading.Thread(target=self._serve, args=(entry, point, pointer, stint), daemon=True)
        active = self._active[entry.name] = _Active(stint, thread)
        thread.start()
        return active

    def _serve(self, entry: Entry, point: Point, pointer: Pointer | None, stint: Stint) -> None:
        pool = self._pools.take()
        try:
            ending = self._train(entry, point, pointer, stint, pool)
        except BaseException as error:
            ending = Ending.crash(error)
        try:
            if self._ledger.tune.fresh_workers:
                pool.rest()
            self._record(entry, ending)
        finally:
            self._pools.give_back(pool)
            stint.history = []
            stint.results.put(stint.last | {"done": True})

    def _train(self, entry: Entry, point: Point, pointer: Pointer | None, stint: Stint, pool: Pool) -> Ending:
        ledger, folder, watcher = self._ledger, self._ledger.folder_of(entry), self._board.watcher(entry)
        if self.halted():
            return Ending("interrupted")
        if pointer and pointer["trial"] != entry.name and (donor := self._donors.find(pointer)):
            ledger.adopt(entry, donor, pointer["trial"])
            self._board.say(f"trial {entry.name} goes on from trial {pointer['trial']}'s step {donor.step}")
        params = self._space.params(point)
        if point != entry.point:
            ledger.mutate(entry, params, point)
        with self.global_state:
            config = trial_config(ledger.config, ledger.base, params, str(folder))
        with OwnedRun(config, ledger.base, watcher.warn, free=tuple(params) if self._clones else ()) as run:
            run.cache = ledger.folder / layout.PREPARED
            self._prepare(run, pool)
            with self.global_state:
                ending = meet_data(run, watcher.warn)
                stint.warmup = warmup_steps(config, run.plan)
            if not ending:
                stint.history, stint.length = results.history(ledger, entry), run.length
                pool.suit(config.cluster)

                def halt() -> bool:
                    return stint.paused or self.halted()

                ending = pool.train(run, watcher, halt, lambda question: stint.steer(question, halt()))
            run.end(ending)
        return ending

    def _prepare(self, run: OwnedRun, pool: Pool) -> None:
        if run.config.data not in self._prepared:
            self._prepared = [*self._prepared[-63:], run.config.data]
            if data.needs_ray(run.config):
                pool.rest()  # or Ray Data might find every CPU reserved
        prepare_data(run.config, run.cache)

    def _record(self, entry: Entry, ending: Ending) -> None:
        if ending.error is HostError:
            self.fatal = HostError(ending.message)
        else:
            self._ledger.record(entry, ending)
            self._board.ended(entry, ending)
