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
    """Holds the sweep's lease. Entering it reopens failed trials, but not those that diverged.

    The folder of an earlier start stays as it is until `begin`, as the config may yet be refused.
    """

    def __init__(self, config: Config, base: str, log: Callable[[str], None]) -> None:
        assert config.dir and config.tune
        self.config, self.tune, self.base, self.folder = config, config.tune, base, Location(config.dir)
        self.entries: list[TrialRecord] = []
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
            self.entries = metadata.trials if metadata else []
            if metadata and any(map(self.has_saved, self.entries)):
                self._began -= metadata.seconds
                self._changes = metadata.changes
                self._compare(metadata)
            else:  # nothing has come of it, so any config will do
                self.entries = []
            for entry in self.entries:
                cut_short = entry.stop_at and RunStatus.read(self.folder_of(entry)).status != "stopped_early"
                if entry.state == "failed" or (entry.state == "stopped" and cut_short):
                    entry.state, entry.error = "open", None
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
        if isinstance(error, InputError) and self._is_new and not any(map(self.has_saved, self.entries)):
            layout.remove_own(self.folder)

    def compare_data(self, entry: TrialRecord, fingerprints: dict[str, str]) -> None:
        """`fingerprints` are those of the trial's data today. Scores on other data could not be ranked with its own."""
        known = (RunMetadata.read(self.folder_of(entry)) or RunMetadata()).data
        changes = {key: change_in(known[key], mark) for key, mark in fingerprints.items() if key in known}
        problem = f"the data is not what trial {entry.name} was trained with"
        if problems := [f"{key}: {problem}: {how}" for key, how in changes.items() if how]:
            raise identity.refusal(self.folder, "sweep", problems)

    def begin(self) -> None:
        """Show as running, under this config."""
        if not lease.holds(self.folder, self.lease.token):
            return
        self._begun = True
        for change in self._new_changes:
            self._log(f"from here on, {change}")
            self._changes.append({**change._asdict(), "trials": [entry.name for entry in self.entries]})
        stopped = [entry.name for entry in self.entries if entry.state == "stopped"]
        if stopped and any(change.key in (*LIMITS, "tune.scheduler") for change in self._new_changes):
            self._log(f"what the scheduler has stopped stays so: {named(stopped)}")
        self._new_changes = []
        self.store()
        store_config(self.folder, self.config)

    def note_edit(self, file: str, old: str, new: str, names: list[str]) -> None:
        """These trials are over, and ran a file whose digest was `old`."""
        self._log(f"{file} has been edited since {named(names)} ran; to score all on one version, give another dir")
        record = {"key": "code", "file": file, "old": old, "new": new, "trials": names}
        if record not in self._changes:
            self._changes.append(record)
            self.store()

    def end(self, status: str, reason: str) -> None:
        """No later error changes this status."""
        self.store(status, reason)
        self._begun = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def out_of_time(self) -> bool:
        return self.seconds > (self.tune.budget or math.inf)

    def has_saved(self, entry: TrialRecord) -> bool:
        folder = self.folder_of(entry)
        return bool(RunStatus.read(folder).saved or store.folders(folder))

    def note_time(self) -> None:
        """Now and then, so that a kill takes little off the time spent."""
        with self._lock:
            if time.monotonic() - self._stored > 10:
                self.store()

    def folder_of(self, entry: TrialRecord) -> Location:
        return Location(str(self.folder / layout.TRIALS / entry.name))

    def add(self, params: dict[str, Any], point: dict[str, Any]) -> TrialRecord:
        with self._lock:
            self.entries.append(TrialRecord(self.next_name, _shown(params), storable(point)))
            self.store()
            return self.entries[-1]

    @property
    def next_name(self) -> str:
        return f"{len(self.entries):03}"

    def update(self, entry: TrialRecord, **changes: Any) -> None:
        with self._lock:
            vars(entry).update(storable(changes))
            self.store()

    def mutate(self, entry: TrialRecord, params: dict[str, Any], point: dict[str, Any]) -> None:
        """PBT has given the trial other values, from its latest checkpoint on."""
        saved = store.committed(self.folder_of(entry))
        step = saved[-1].step if saved else 0
        earlier = [[min(until, step), values] for until, values in [*entry.earlier, [step, entry.params]]]
        self.update(entry, params=_shown(params), point=point, earlier=earlier)

    def adopt(self, entry: TrialRecord, donor: Checkpoint, name: str) -> None:
        """PBT has given the trial a checkpoint of trial `name`. If that is of an earlier step, its own best is kept."""
        folder, keep_best, mode = self.folder_of(entry), self.config.checkpoint.keep_best, self.config.validate.mode
        for own in store.best(store.committed(folder), mode)[:keep_best]:
            if own.step > donor.step:
                exploit.put_aside(folder, own, entry.params_at(own.step))
        exploit.adopt(folder, donor, f"goes on from the checkpoint of trial {name}")
        exploit.prune_aside(folder, keep_best, mode)

    def record(self, entry: TrialRecord, outcome: Outcome) -> None:
        """An interrupted trial stays open. One that is over keeps only its best and its latest checkpoints."""
        folder = self.folder_of(entry)
        if outcome.status == "failed":
            state = "diverged" if outcome.reason == DIVERGED else "failed"
            self.update(entry, state=state, error=None if (folder / layout.ERROR).exists() else outcome.message)
        elif outcome.status != "interrupted":
            self.update(entry, state="stopped" if outcome.reason == SCHEDULER else "finished")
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
            trials=self.entries,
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
        for entry in self.entries:
            _mask_secrets(entry, stored.tune.space if stored.tune else {})
        if any(change.key in LIMITS for change in changes):
            for entry in self.entries:
                entry.state = "open" if entry.state == "finished" else entry.state


def _mask_secrets(entry: TrialRecord, space: dict[str, Axis]) -> None:
    """An older sweep.json has searched secrets in full, where a point now has the secret's place in its list."""
    for key, axis in space.items():
        value = entry.point.get(key)
        is_in_full = value == entry.params.get(key) and value in axis.values
        if is_in_full and axis.kind in LISTS and secrets_in({key: axis.values}, arguments=True):
            entry.point[key] = axis.values.index(value)
    entry.params, entry.error = _shown(entry.params), entry.error and redact(entry.error)
    entry.earlier = [[until, _shown(params)] for until, params in entry.earlier]


def _shown(params: dict[str, Any]) -> Any:
    return redacted(storable(params), arguments=True)


def _only_stops(config: Config) -> bool:
    """Such schedulers can stand in for each other, as a trial is the same under any of them for as long as it runs."""
    return bool(config.tune and config.tune.scheduler in ("auto", "asha", "median", "none"))
