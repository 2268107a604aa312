"""sweep.json: which trials there are, and which of them are over. With the trials' folders, it is the whole truth."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.store import Checkpoint
from distrain.config.changes import Change
from distrain.config.loading import storable
from distrain.config.sections.run import Config
from distrain.config.sections.tune import LISTS, Axis
from distrain.data.fingerprint import change_in
from distrain.errors import InputError
from distrain.redaction import redact, redacted, secrets_in
from distrain.results.sweep import named
from distrain.runs import exploit, identity, lease
from distrain.runs.config_file import store_config, stored_config
from distrain.runs.metadata import RunMetadata, SweepMetadata, TrialRecord
from distrain.runs.outcome import DIVERGED, SCHEDULER, Outcome
from distrain.runs.status import RunStatus
from distrain.storage import Location

LIMITS = ("epochs", "steps", "time_limit", "validate.patience")  # a change of one reopens the finished trials


class SweepState:
    """A sweep's trials, and its lease. Entering it reopens failed trials, but not those that diverged.

    The folder of an earlier start stays as it is until `begin`, as the config may yet be refused.
    """

    def __init__(self, config: Config, base: str, log: Callable[[str], None]) -> None:
        assert config.dir and config.tune
        self.config, self.tune, self.base, self.folder = config, config.tune, base, Location(config.dir)
        self.trials: list[TrialRecord] = []
        self._log, self._lock = log, threading.RLock()
        self._began = self._stored = time.monotonic()
        self._begun = False
        self._changes: list[dict[str, Any]] = []
        self._new_changes: list[Change] = []

    def __enter__(self) -> "SweepState":
        self._is_new = self.folder.local and not self.folder.exists()
        self.lease = lease.claim(self.folder, layout.SWEEP, self._log)
        try:
            metadata = SweepMetadata.read(self.folder)
            self.trials = metadata.trials if metadata else []
            if metadata and any(map(self.has_saved, self.trials)):
                self._began -= metadata.seconds
                self._changes = metadata.changes
                self._compare(metadata)
            else:  # nothing has come of it, so any config will do
                self.trials = []
            for trial in self.trials:
                cut_short = trial.stop_at and RunStatus.read(self.folder_of(trial)).status != "stopped_early"
                if trial.state == "failed" or (trial.state == "stopped" and cut_short):
                    trial.state, trial.error = "open", None
            if not metadata:
                self.begin()
        except BaseException:
            self.lease.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is not None and self._begun:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                self.store(status, str(error).partition("\n")[0])
        finally:
            self.lease.release()
        was_refused_at_once = isinstance(error, InputError) and self._is_new
        if was_refused_at_once and not any(map(self.has_saved, self.trials)):
            layout.remove_own(self.folder)

    def compare_data(self, trial: TrialRecord, fingerprints: dict[str, str]) -> None:
        """Refuses data, given by its `fingerprints`, other than the trial's: the scores could not be compared."""
        known = (RunMetadata.read(self.folder_of(trial)) or RunMetadata()).data
        changes = {key: change_in(known[key], mark) for key, mark in fingerprints.items() if key in known}
        problem = f"the data is not what trial {trial.name} was trained with"
        if problems := [f"{key}: {problem}: {how}" for key, how in changes.items() if how]:
            raise identity.refusal(self.folder, "sweep", problems)

    def begin(self) -> None:
        """Stores this config, and shows the sweep as running."""
        if not lease.holds(self.folder, self.lease.token):
            return
        self._begun = True
        for change in self._new_changes:
            self._log(f"from here on, {change}")
            self._changes.append({**change._asdict(), "trials": [trial.name for trial in self.trials]})
        stopped = [trial.name for trial in self.trials if trial.state == "stopped"]
        if stopped and any(change.key in (*LIMITS, "tune.scheduler") for change in self._new_changes):
            self._log(f"what the scheduler has stopped stays so: {named(stopped)}")
        self._new_changes = []
        self.store()
        store_config(self.folder, self.config)

    def note_edit(self, file: str, old: str, new: str, names: list[str]) -> None:
        """Records that these trials, which are over, ran a file whose digest was `old`."""
        self._log(f"{file} has been edited since {named(names)} ran; to score all on one version, give another dir")
        record = {"key": "code", "file": file, "old": old, "new": new, "trials": names}
        if record not in self._changes:
            self._changes.append(record)
            self.store()

    def end(self, status: str, reason: str) -> None:
        """Stores the final status, which no later error changes."""
        self.store(status, reason)
        self._begun = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def out_of_time(self) -> bool:
        return self.seconds > (self.tune.budget or math.inf)

    def has_saved(self, trial: TrialRecord) -> bool:
        folder = self.folder_of(trial)
        return bool(RunStatus.read(folder).saved or store.folders(folder))

    def note_time(self) -> None:
        """Stores the time spent now and then, so that a kill loses little of it."""
        with self._lock:
            if time.monotonic() - self._stored > 10:
                self.store()

    def folder_of(self, trial: TrialRecord) -> Location:
        return Location(str(self.folder / layout.TRIALS / trial.name))

    def add(self, params: dict[str, Any], point: dict[str, Any]) -> TrialRecord:
        with self._lock:
            self.trials.append(TrialRecord(self.next_name, _shown(params), storable(point)))
            self.store()
            return self.trials[-1]

    @property
    def next_name(self) -> str:
        return f"{len(self.trials):03}"

    def update(self, trial: TrialRecord, **changes: Any) -> None:
        with self._lock:
            vars(trial).update(storable(changes))
            self.store()

    def mutate(self, trial: TrialRecord, params: dict[str, Any], point: dict[str, Any]) -> None:
        """PBT has given the trial other values, from its latest checkpoint on."""
        saved = store.committed(self.folder_of(trial))
        step = saved[-1].step if saved else 0
        earlier = [[min(until, step), values] for until, values in [*trial.earlier, [step, trial.params]]]
        self.update(trial, params=_shown(params), point=point, earlier=earlier)

    def adopt(self, trial: TrialRecord, donor: Checkpoint, name: str) -> None:
        """PBT has given the trial a checkpoint of trial `name`. If that is of an earlier step, its own best is kept."""
        folder, keep_best, mode = self.folder_of(trial), self.config.checkpoint.keep_best, self.config.validate.mode
        for own in store.best(store.committed(folder), mode)[:keep_best]:
            if own.step > donor.step:
                exploit.put_aside(folder, own, trial.params_at(own.step))
        exploit.adopt(folder, donor, f"goes on from the checkpoint of trial {name}")
        exploit.prune_aside(folder, keep_best, mode)

    def record(self, trial: TrialRecord, outcome: Outcome) -> None:
        """Stores how a trial ended. If interrupted it stays open; if over it keeps its best and latest checkpoints."""
        folder = self.folder_of(trial)
        if outcome.status == "failed":
            state = "diverged" if outcome.reason == DIVERGED else "failed"
            self.update(trial, state=state, error=None if (folder / layout.ERROR).exists() else outcome.message)
        elif outcome.status != "interrupted":
            self.update(trial, state="stopped" if outcome.reason == SCHEDULER else "finished")
            best, mode = self.config.checkpoint.keep_best, self.config.validate.mode
            for each in store.surplus(store.committed(folder), 1, best, mode):
                store.remove(each.folder)
        exploit.prune_aside(folder, self.config.checkpoint.keep_best, self.config.validate.mode)

    def store(self, status: str = "running", reason: str = "") -> None:
        rule = self.config.validate
        metadata = SweepMetadata(
            base=self.base,
            dir=str(self.folder),
            metric=rule.metric,
            mode=rule.mode,
            changes=self._changes,
            status=status,
            reason=redact(reason),
            keys=list(self.tune.space),
            seconds=self.seconds,
            trials=self.trials,
        )
        with self._lock:
            self._stored = time.monotonic()
            if lease.holds(self.folder, self.lease.token):
                metadata.write(self.folder)

    def _compare(self, metadata: SweepMetadata) -> None:
        stored, base = stored_config(self.folder, metadata)
        changes = identity.changes(stored, base, self.config, self.base)
        refused = identity.forbidden(changes)
        if not (_only_stops(stored) and _only_stops(self.config)):
            refused += [change for change in changes if change.key == "tune.scheduler"]
        if refused:
            raise identity.refusal(self.folder, "sweep", refused)
        self._new_changes = changes
        for trial in self.trials:
            _mask_secrets(trial, stored.tune.space if stored.tune else {})
        if any(change.key in LIMITS for change in changes):
            for trial in self.trials:
                if trial.state == "finished":
                    trial.state = "open"


def _mask_secrets(trial: TrialRecord, space: dict[str, Axis]) -> None:
    """An older sweep.json has searched secrets in full, where a point now has the secret's place in its list."""
    for key, axis in space.items():
        value = trial.point.get(key)
        is_in_full = value == trial.params.get(key) and value in axis.values
        if is_in_full and axis.kind in LISTS and secrets_in({key: axis.values}, arguments=True):
            trial.point[key] = axis.values.index(value)
    trial.params, trial.error = _shown(trial.params), trial.error and redact(trial.error)
    trial.earlier = [[until, _shown(params)] for until, params in trial.earlier]


def _shown(params: dict[str, Any]) -> Any:
    return redacted(storable(params), arguments=True)


def _only_stops(config: Config) -> bool:
    """Whether its scheduler does nothing to a trial but stop it. Such schedulers can stand in for each other."""
    return bool(config.tune and config.tune.scheduler in ("auto", "asha", "median", "none"))
