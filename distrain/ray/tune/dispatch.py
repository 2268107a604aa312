"""Runs on the driver's worker groups what Tune asks of its trials."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from distrain import data, layout
from distrain.config.sections.data import Data
from distrain.console.sweep_progress import SweepProgress
from distrain.errors import HostError
from distrain.launch.training import meet_data
from distrain.ray.training import prepare_data
from distrain.ray.tune import results
from distrain.ray.tune.results import TuneResult
from distrain.ray.tune.space import Point, Space
from distrain.ray.tune.supervisor_pool import SupervisorPool
from distrain.ray.tune.trial_session import TrialSession
from distrain.ray.workers.supervisor import Supervisor
from distrain.runs.metadata import TrialRecord
from distrain.runs.outcome import SCHEDULER, Outcome
from distrain.runs.owner import OwnedRun
from distrain.runs.status import RunStatus
from distrain.sweeps.donors import Donors, Pointer
from distrain.sweeps.sweep_state import SweepState
from distrain.sweeps.trial_policy import Command
from distrain.sweeps.trials import trial_config
from distrain.sweeps.warmup import warmup_steps


class Dispatcher:
    """Gives each trial that Tune runs a thread, a supervisor and a `TrialSession`.

    `advance` and `save` are called for Tune's proxies, each from a thread of its own; the rest by Tune's loop.
    """

    def __init__(
        self,
        sweep: SweepState,
        space: Space,
        pool: SupervisorPool,
        progress: SweepProgress,
        halted: Callable[[], bool],
        prepared: Data,
    ) -> None:
        self._sweep, self._space, self._pool = sweep, space, pool
        self._progress, self._halted = progress, halted
        self._donors = Donors(sweep.folder)
        self._prepared = deque([prepared], maxlen=64)
        self._trials: dict[str, TrialRecord] = {}  # by Tune's id
        self._sessions: dict[str, TrialSession] = {}  # each trial's latest, by name
        self._threads: dict[str, threading.Thread] = {}
        self.max_concurrent = len(pool)
        self.fatal: BaseException | None = None
        self.global_state = threading.Lock()  # held while importing the user's code, or using the global generators

    def register(self, trial_id: str, trial: TrialRecord) -> None:
        self._trials[trial_id] = trial

    def halted(self) -> bool:
        return self.fatal is not None or self._halted()

    def advance(self, trial_id: str, point: Point, pointer: Pointer | None) -> TuneResult:
        """Trains up to the next validation, or the end."""
        trial = self._trials[trial_id]
        if session := self._unpaused_session(trial):
            session.send(Command.CONTINUE)
        else:
            self._join(trial)
            session = self._start(trial, point, pointer)
        return session.results.get()

    def save(self, trial_id: str) -> Pointer:
        """Pauses the trial, since its checkpoint is written only once its validation has been answered."""
        trial = self._trials[trial_id]
        self.pause(trial)
        self._join(trial)
        if self._sweep.tune.is_pbt:
            return self._donors.offer(trial.name, self._sweep.folder_of(trial))
        return {"trial": trial.name}

    def pause(self, trial: TrialRecord) -> None:
        if session := self._unpaused_session(trial):
            session.send(Command.PAUSE)

    def stop(self, trial: TrialRecord) -> None:
        session = self._sessions.get(trial.name)
        if session and (step := session.stoppable_at) is not None:
            self._sweep.update(trial, state="stopped", stop_at=step)  # first, so that a kill cannot undo the decision
            session.send(Command.STOP)
            return
        self._join(trial)
        folder = self._sweep.folder_of(trial)
        if (folder / layout.STATUS).exists():
            replace(RunStatus.read(folder), status="stopped_early", reason=SCHEDULER).write(folder, durable=True)
        self._record(trial, Outcome("stopped_early", SCHEDULER))

    def finish(self) -> None:
        """Waits for the trials that are still saving."""
        for trial in self._sweep.trials:
            self._join(trial)
        if not self._sweep.lease.lost:
            self._donors.clear()

    def _unpaused_session(self, trial: TrialRecord) -> TrialSession | None:
        session = self._sessions.get(trial.name)
        return session if session and not session.is_paused else None

    def _join(self, trial: TrialRecord) -> None:
        if thread := self._threads.get(trial.name):
            thread.join()

    def _start(self, trial: TrialRecord, point: Point, pointer: Pointer | None) -> TrialSession:
        session = self._sessions[trial.name] = TrialSession(self._sweep.config.validate.mode, trial.stop_at)
        thread = threading.Thread(target=self._run_session, args=(trial, point, pointer, session), daemon=True)
        self._threads[trial.name] = thread
        thread.start()
        return session

    def _run_session(self, trial: TrialRecord, point: Point, pointer: Pointer | None, session: TrialSession) -> None:
        supervisor = self._pool.take()
        try:
            if self.halted():
                outcome = Outcome("interrupted")
            else:
                self._exploit_and_explore(trial, point, pointer)
                outcome = self._train(trial, point, session, supervisor)
        except BaseException as error:
            outcome = Outcome.crash(error)
        try:
            if self._sweep.tune.fresh_workers:
                supervisor.release()
            self._record(trial, outcome)
        finally:
            self._pool.give_back(supervisor)
            session.end()

    def _exploit_and_explore(self, trial: TrialRecord, point: Point, pointer: Pointer | None) -> None:
        """Gives the trial another's checkpoint, and other values, if PBT has chosen so."""
        if pointer and pointer["trial"] != trial.name and (donor := self._donors.find(pointer)):
            self._sweep.adopt(trial, donor, pointer["trial"])
            self._progress.log(f"trial {trial.name} goes on from trial {pointer['trial']}'s step {donor.step}")
        if point != trial.point:
            self._sweep.mutate(trial, self._space.params(point), point)

    def _train(self, trial: TrialRecord, point: Point, session: TrialSession, supervisor: Supervisor) -> Outcome:
        def halt() -> bool:
            return session.is_paused or self.halted()

        sweep, params, watcher = self._sweep, self._space.params(point), self._progress.watcher(trial)
        with self.global_state:
            config = trial_config(sweep.config, sweep.base, params, str(sweep.folder_of(trial)))
        with OwnedRun(config, sweep.base, watcher.warn, free=tuple(params) if sweep.tune.is_pbt else ()) as run:
            run.cache = sweep.folder / layout.PREPARED
            self._prepare_data(run, supervisor)
            with self.global_state:
                outcome = meet_data(run, watcher.warn)
                warmup = warmup_steps(config, run.plan)
            if not outcome:
                session.begin(results.history(sweep, trial), run.length, warmup)
                supervisor.reconfigure(config.cluster)
                outcome = supervisor.train(run, watcher, halt, lambda pending: session.on_validation(pending, halt()))
            run.end(outcome)
        return outcome

    def _prepare_data(self, run: OwnedRun, supervisor: Supervisor) -> None:
        if run.config.data not in list(self._prepared):  # a copy, as other trials add to it
            self._prepared.append(run.config.data)
            if data.needs_ray(run.config):
                supervisor.release()  # or Ray Data might find every CPU reserved
        prepare_data(run.config, run.cache)

    def _record(self, trial: TrialRecord, outcome: Outcome) -> None:
        if outcome.error is HostError:  # every other trial would meet the same host
            self.fatal = HostError(outcome.message)
        else:
            self._sweep.record(trial, outcome)
            self._progress.ended(trial, outcome)
