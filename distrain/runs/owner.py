"""The one process that may write a run: it starts each attempt, and records how the run ends."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from distrain.config.changes import Change
from distrain.config.settings import Config
from distrain.errors import InputError
from distrain.metrics.ranking import Standing
from distrain.plan import Plan, ceil_div
from distrain.runs import code, identity, layout
from distrain.runs.attempt import Attempt, Evaluating, plan_of
from distrain.runs.checkpoints import Checkpoint
from distrain.runs.ending import PATIENCE, SCHEDULER, TIME_LIMIT, Ending
from distrain.runs.lease import claim
from distrain.runs.salvage import newest_sound
from distrain.runs.stored import exposes_secrets, store_config
from distrain.storage import Location

Say = Callable[[str], None]

_LIMITS = {PATIENCE: "validate.patience", TIME_LIMIT: "time_limit"}


class OwnedRun:
    """Holds a run's lease. `base` is the folder that the config's paths started from.

    Keys in `free` may differ from the stored config although they are not declared to.
    """

    def __init__(self, config: Config, base: str, say: Say, free: tuple[str, ...] = ()) -> None:
        assert config.dir
        self.config, self.folder = config, Location(config.dir)
        self.cache = self.folder / layout.PREPARED
        self.evaluating: Evaluating | None = None
        self._base, self._say, self._free = base, say, free
        self._size_is_set = isinstance(config.micro_batch_size, int)
        self._facts: dict[str, Any] = {}
        self._changes: list[Change] = []
        self._plan: Plan | None = None
        self._begun = self._verified = False
        self.checkpoint: Checkpoint | None = None

    def __enter__(self) -> "OwnedRun":
        self._is_new = not self.folder.local or not self.folder.exists()
        self.lease = claim(self.folder, layout.FACTS, self._say)
        try:
            self._facts = layout.read_facts(self.folder) or {}
            self._code = code.digests(self.config)
            self._find_checkpoint()
            if self.checkpoint:
                self._compare_configs(self.checkpoint)
            else:
                self._start_afresh()
        except BaseException:
            self.lease.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and self._begun:
            self.end(_ending_of(error))
        self.lease.release()
        mistaken = isinstance(error, InputError) and self._is_new and self.folder.local
        if mistaken and not layout.read_status(self.folder).get("step"):
            self.folder.remove()  # this call made it, and no step was taken

    @property
    def plan(self) -> Plan:
        """Known after `meet_data`."""
        assert self._plan
        return self._plan

    @property
    def length(self) -> int:
        return self.plan.length

    def _ended(self) -> Ending | None:
        if not self.checkpoint or not self.checkpoint.manifest["ending"] or not self._plan:
            return None
        manifest, config = self.checkpoint.manifest, self.config
        ending = Ending(*manifest["ending"])
        if self.checkpoint.step >= self._plan.length:
            return ending
        if config.time_limit and manifest["position"]["seconds"] >= config.time_limit:
            return Ending("finished", TIME_LIMIT) if ending.status == "finished" else ending
        if ending.reason == SCHEDULER:
            return ending
        out_of_patience = Standing(**manifest["hub"]["standing"]).out_of_patience(config.validate.patience)
        return Ending("stopped_early", PATIENCE) if out_of_patience else None

    def meet_data(self, rows: int, fingerprints: Mapping[str, str]) -> None:
        """`fingerprints` are keyed by the setting that names the data."""
        if self.evaluating and self.evaluating.held_out not in (None, fingerprints.get("data.valid")):
            raise InputError(
                "data.valid: these are not the rows that the run held out, so it may have trained on them. "
                "Restore data.train and its settings, or say what to evaluate on, with --data"
            )
        self._plan = plan_of(self.config, rows)
        if not self.checkpoint:
            self._facts |= {"curve_steps": self._plan.length, "data": dict(fingerprints)}
        elif changed := [key for key, mark in fingerprints.items() if self._facts["data"].get(key) != mark]:
            problems = [f"{key}: the data is not what the run was trained with" for key in changed]
            raise identity.refusal(self.folder, "run", problems)

    def attempt(self, workers: int, most_workers: int, reason: str = "") -> Attempt:
        """Record that `workers` workers are about to go on from the newest sound checkpoint."""
        assert self._plan
        if not self._verified:
            self._find_checkpoint()
        self._verified = False
        step = self.checkpoint.step if self.checkpoint else 0
        self._keep_found_size()
        given = self.config.micro_batch_size
        size = given if isinstance(given, int) else ceil_div(self.config.batch_size, most_workers)
        self.config = replace(self.config, micro_batch_size=given or size)
        self._record_changes(step)
        if edited := self._record_edits(step):
            self._say(f"from step {step} on, the run goes on with edited code: {edited}")
        self._facts["code"] = self._code
        started = datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="seconds")
        self._facts["attempts"].append({"step": step, "workers": workers, "started": started, "reason": reason})
        self._store()
        sizes = (self._facts["curve_steps"], size, workers)
        start = (self.checkpoint, self.lease.token, self.evaluating, self._size_is_set)
        return Attempt(self.config, self.folder, self.cache, self._plan, *sizes, *start)

    def begin(self) -> Ending | None:
        """After `meet_data`: show as running or, if under this config there is nothing left to do, say how it ended."""
        if ending := self._ended():
            self._note_while_ended()
            limit = _LIMITS.get(ending.reason)
            advice = f"to go on, raise {limit}" if limit else "there is nothing left to do"
            self._say(f"{self.folder} has {ending.status.replace('_', ' ')} already; {advice}")
            return ending
        self._begun = True
        self._set_status("running", "")
        (self.folder / layout.ERROR).remove()
        return None

    def end(self, ending: Ending) -> None:
        self._begun = False
        if self.lease.lost:
            return
        with contextlib.suppress(OSError):  # a full disk may be why it ends
            self._set_status(ending.status, ending.reason)
            if ending.status == "failed":
                (self.folder / layout.ERROR).write(f"{ending.message.rstrip()}\n".encode(errors="replace"))

    def _record_changes(self, step: int) -> None:
        for change in self._changes:
            self._say(f"from step {step} on, {change}")
            self._facts["changes"].append({"step": step, **change._asdict()})
        self._changes = []

    def _record_edits(self, step: int) -> str:
        """Returns the names of the files that differ from those that the run was last trained with."""
        known = self._facts.get("code", {})
        names = code.edited(known, self._code)
        for name in names:
            record = {"step": step, "key": "code", "file": name, "old": known[name], "new": self._code[name]}
            if record not in self._facts["changes"]:
                self._facts["changes"].append(record)
        return ", ".join(names)

    def _note_while_ended(self) -> None:
        """Of a run with nothing left to do, only what bears on reading it later is stored."""
        assert self.checkpoint
        if edited := self._record_edits(self.checkpoint.step):
            self._say(f"code has been edited since this run was trained: {edited}; for a run of it, give another dir")
            (self.folder / layout.FACTS).write_json(self._facts)
        bears_on_reading = any(change.is_secret or change.key == "validate.mode" for change in self._changes)
        if bears_on_reading or exposes_secrets(self.folder):
            self._record_changes(self.checkpoint.step)
            self._store()

    def _keep_found_size(self) -> None:
        if self.config.micro_batch_size == "auto" and self.checkpoint:
            self.config = replace(
                self.config, micro_batch_size=self.checkpoint.manifest["position"]["micro_batch_size"]
            )

    def _set_status(self, status: str, reason: str) -> None:
        known = layout.read_status(self.folder)
        (self.folder / layout.STATUS).write_json(known | {"status": status, "reason": reason}, durable=False)

    def _store(self) -> None:
        self._facts |= {"base": self._base, "dir": str(self.folder)}
        self._facts |= {"metric": self.config.validate.metric, "mode": self.config.validate.mode}
        (self.folder / layout.FACTS).write_json(self._facts)
        store_config(self.folder, self.config)

    def _start_afresh(self) -> None:
        """With no checkpoint there is nothing to lose, so any config will do."""
        if self._facts.get("attempts"):
            self._say(f"{self.folder} was begun before but has no checkpoint, so it starts from the first step")
        self._facts = {"format": layout.FORMAT, "changes": [], "attempts": self._facts.get("attempts", [])}
        self._store()

    def _find_checkpoint(self) -> None:
        self.checkpoint, self._verified = newest_sound(self.folder, self._say), True

    def _compare_configs(self, checkpoint: Checkpoint) -> None:
        if not self._facts:
            raise InputError(f"{self.folder} has checkpoints but no {layout.FACTS}; restore it or choose another dir")
        stored, base = identity.recall(self.folder, self._facts)
        if self.config.micro_batch_size == "auto" != stored.micro_batch_size:
            self._say(f"micro_batch_size stays {stored.micro_batch_size}: `auto` is only for a new run")
        if not isinstance(self.config.micro_batch_size, int):
            self.config = replace(self.config, micro_batch_size=stored.micro_batch_size)
        self._changes = identity.changes(stored, base, self.config, self._base)
        # A table may move, as its fingerprint tells whether it is the same.
        free = [*self._free, *(identity.tables(stored) & identity.tables(self.config))]
        if not checkpoint.manifest["position"]["validated"]:
            free += ["validate", "derived"]
        if refused := identity.forbidden(self._changes, free):
            raise identity.refusal(self.folder, "run", refused)


def _ending_of(error: BaseException) -> Ending:
    return Ending("interrupted", str(error)) if isinstance(error, KeyboardInterrupt) else Ending.crash(error)
