"""Runs on the warm pools what Tune asks of its trials."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from distrain import data, layout
from distrain.config.sections.data import Data
from distrain.console.sweep_progress import SweepProgress
from distrain.errors import HostError
from distrain.launch.training import meet_data
from distrain.ray.training import prepare_data
from distrain.ray.tune import results
from distrain.ray.tune.results import Result
from distrain.ray.tune.space import Point, Space
from distrain.ray.tune.supervisors import Supervisors
from distrain.ray.tune.trial_session import TrialSession
from distrain.ray.workers.supervisor import Supervisor
from distrain.runs.metadata import TrialRecord
from distrain.runs.outcome import SCHEDULER, Outcome
from distrain.runs.owner import OwnedRun
from distrain.runs.status import RunStatus
from distrain.sweeps.donors import Donors, Pointer
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trials import trial_config
from distrain.sweeps.warmup import warmup_steps


@dataclass
class _Active:
    stint: TrialSession
    thread: threading.Thread


class Dispatcher:
    """`advance` and `save` are called for Tune's trials, each from a thread of its own; the rest by Tune's loop."""

    def __init__(
        self,
        sweep_state: SweepState,
        space: Space,
        pools: Supervisors,
        board: SweepProgress,
        halted: Callable[[], bool],
        prepared: Data,
    ) -> None:
        self._sweep_state, self._space, self._board, self._clones = sweep_state, space, board, sweep_state.tune.is_pbt
        self._halted, self._pools, self.size = halted, pools, len(pools)
        self.fatal: BaseException | None = None
        self.global_state = threading.Lock()  # held while importing the user's code, or using the global generators
        self._donors, self._prepared = Donors(sweep_state.folder), [prepared]
        self._entries: dict[str, TrialRecord] = {}
        self._active: dict[str, _Active] = {}

    def know(self, trial_id: str, entry: TrialRecord) -> None:
        self._entries[trial_id] = entry

    def halted(self) -> bool:
        return self.fatal is not None or self._halted()

    def advance(self, trial_id: str, point: Point, pointer: Pointer | None) -> Result:
        """Train up to the next validation, or the end."""
        entry = self._entries[trial_id]
        active = self._active.get(entry.name)
        if active and not active.stint.paused:
            active.stint.answer("go")
        else:
            self._wait_for(entry)
            active = self._start(entry, point, pointer)
        return active.stint.results.get()

    def save(self, trial_id: str) -> Pointer:
        """A checkpoint is written after its validation has been answered, so to have one the trial pauses."""
        entry = self._entries[trial_id]
        self.pause(entry)
        self._wait_for(entry)
        return (
            self._donors.offer(entry.name, self._sweep_state.folder_of(entry))
            if self._clones
            else {"trial": entry.name}
        )

    def pause(self, entry: TrialRecord) -> None:
        if (active := self._active.get(entry.name)) and not active.stint.paused:
            active.stint.answer("pause")

    def stop(self, entry: TrialRecord) -> None:
        active = self._active.get(entry.name)
        if active and active.stint.history and not active.stint.paused:
            # First, so that a kill cannot undo the scheduler's decision.
            self._sweep_state.update(entry, state="stopped", stop_at=active.stint.history[-1]["step"])
            active.stint.answer("stop")
            return
        self._wait_for(entry)
        folder = self._sweep_state.folder_of(entry)
        if (folder / layout.STATUS).exists():
            replace(RunStatus.read(folder), status="stopped_early", reason=SCHEDULER).write(folder, durable=True)
        self._record(entry, Outcome("stopped_early", SCHEDULER))

    def finish(self) -> None:
        """Waits for the trials that are still saving."""
        for entry in self._sweep_state.entries:
            self._wait_for(entry)
        if not self._sweep_state.lease.lost:
            self._donors.clear()

    def _wait_for(self, entry: TrialRecord) -> None:
        if active := self._active.get(entry.name):
            active.thread.join()

    def _start(self, entry: TrialRecord, point: Point, pointer: Pointer | None) -> _Active:
        stint = TrialSession(self._sweep_state.config.validate.mode, entry.stop_at)
        thread = threading.Thread(target=self._serve, args=(entry, point, pointer, stint), daemon=True)
        active = self._active[entry.name] = _Active(stint, thread)
        thread.start()
        return active

    def _serve(self, entry: TrialRecord, point: Point, pointer: Pointer | None, stint: TrialSession) -> None:
        pool = self._pools.take()
        try:
            outcome = self._train(entry, point, pointer, stint, pool)
        except BaseException as error:
            outcome = Outcome.crash(error)
        try:
            if self._sweep_state.tune.fresh_workers:
                pool.rest()
            self._record(entry, outcome)
        finally:
            self._pools.give_back(pool)
            stint.history = []
            stint.results.put(stint.last | {"done": True})

    def _train(
        self, entry: TrialRecord, point: Point, pointer: Pointer | None, stint: TrialSession, pool: Supervisor
    ) -> Outcome:
        sweep_state, folder, watcher = self._sweep_state, self._sweep_state.folder_of(entry), self._board.watcher(entry)
        if self.halted():
            return Outcome("interrupted")
        if pointer and pointer["trial"] != entry.name and (donor := self._donors.find(pointer)):
            sweep_state.adopt(entry, donor, pointer["trial"])
            self._board.log(f"trial {entry.name} goes on from trial {pointer['trial']}'s step {donor.step}")
        params = self._space.params(point)
        if point != entry.point:
            sweep_state.mutate(entry, params, point)
        with self.global_state:
            config = trial_config(sweep_state.config, sweep_state.base, params, str(folder))
        with OwnedRun(config, sweep_state.base, watcher.warn, free=tuple(params) if self._clones else ()) as run:
            run.cache = sweep_state.folder / layout.PREPARED
            self._prepare(run, pool)
            with self.global_state:
                outcome = meet_data(run, watcher.warn)
                stint.warmup = warmup_steps(config, run.plan)
            if not outcome:
                stint.history, stint.length = results.history(sweep_state, entry), run.length
                pool.suit(config.cluster)

                def halt() -> bool:
                    return stint.paused or self.halted()

                outcome = pool.train(run, watcher, halt, lambda question: stint.steer(question, halt()))
            run.end(outcome)
        return outcome

    def _prepare(self, run: OwnedRun, pool: Supervisor) -> None:
        if run.config.data not in self._prepared:
            self._prepared = [*self._prepared[-63:], run.config.data]
            if data.needs_ray(run.config):
                pool.rest()  # or Ray Data might find every CPU reserved
        prepare_data(run.config, run.cache)

    def _record(self, entry: TrialRecord, outcome: Outcome) -> None:
        if outcome.error is HostError:
            self.fatal = HostError(outcome.message)
        else:
            self._sweep_state.record(entry, outcome)
            self._board.ended(entry, outcome)
