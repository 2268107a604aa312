"""The one process that may write a run: whether the run may go on under a config, and from where."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from distrain.config import text
from distrain.config.changes import Change, differences, followed, may_change
from distrain.config.loading import decode, storable
from distrain.config.schema import Place
from distrain.config.settings import Config
from distrain.errors import InputError
from distrain.plan import Plan, ceil_div
from distrain.runs import checkpoints, layout
from distrain.runs.attempt import SCHEDULER, TIME_LIMIT, Attempt, Ending, Evaluating
from distrain.runs.checkpoints import Checkpoint
from distrain.runs.lease import Lease
from distrain.runs.run import stored_values
from distrain.storage import Location

Say = Callable[[str], None]


def claim(folder: Location, marker: str, say: Say) -> Lease:
    """Take the lease of a folder that is new, or that `marker` shows to be of the right kind."""
    try:
        if folder.local and folder.exists() and folder.info().is_file:
            raise InputError(f"dir: {folder} is a file; choose a folder")
        names = folder.names()
        if marker not in names and (clash := [name for name in layout.WRITTEN if name in names]):
            kinds = {layout.FACTS: "a single run; use `distrain train`", layout.SWEEP: "a sweep; use `distrain tune`"}
            held = kinds.get(clash[0], f"a {clash[0]} that is not distrain's and would be overwritten; move it")
            raise InputError(f"dir: {folder} holds {held}, or choose another dir")
        lease = Lease(folder, say)
        lease.acquire()
    except OSError as error:
        raise InputError(f"dir: cannot write to {folder}: {error}") from None
    return lease


def plan_of(config: Config, rows: int) -> Plan:
    plan = Plan(rows, config.batch_size, config.factors, config.data.drop_last, config.epochs, config.steps)
    if not plan.epoch_rows:
        raise InputError(f"data.drop_last leaves nothing: there are {rows} rows, and batch_size is more than that")
    return plan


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
    def length(self) -> int:
        assert self._plan
        return self._plan.length

    def _ended(self) -> Ending | None:
        if not self.checkpoint or not self.checkpoint.manifest["ending"] or not self._plan:
            return None
        manifest, config = self.checkpoint.manifest, self.config
        ending = Ending(*manifest["ending"])
        if self.checkpoint.step >= self._plan.length:
            return ending
        if config.time_limit and manifest["position"]["seconds"] >= config.time_limit:
            return Ending("finished", TIME_LIMIT) if ending.status == "finished" else ending
        patience = config.validate.patience
        out_of_patience = patience is not None and manifest["hub"]["standing"]["stale"] > patience
        return ending if ending.reason == SCHEDULER or out_of_patience else None

    def meet_data(self, rows: int, fingerprints: Mapping[str, str]) -> None:
        """`fingerprints` are keyed by the setting that names the data."""
        self._plan = plan_of(self.config, rows)
        if not self.checkpoint:
            self._facts |= {"curve_steps": self._plan.length, "data": dict(fingerprints)}
        elif changed := [key for key, mark in fingerprints.items() if self._facts["data"].get(key) != mark]:
            self._refuse([f"{key}: the data is not what the run was trained with" for key in changed])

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
        for change in self._changes:
            self._say(f"from step {step} on, {change}")
            self._facts["changes"].append({"step": step, **change._asdict()})
        self._changes = []
        started = datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="seconds")
        self._facts["attempts"].append({"step": step, "workers": workers, "started": started, "reason": reason})
        self._store()
        sizes = (self._facts["curve_steps"], size, workers)
        return Attempt(
            self.config, self.folder, self.cache, self._plan, *sizes, self.checkpoint, self.lease.token, self.evaluating
        )

    def begin(self) -> Ending | None:
        """After `meet_data`: show as running or, if under this config there is nothing left to do, say how it ended."""
        if ending := self._ended():
            self._say(f"{self.folder} has {ending.status.replace('_', ' ')} already; there is nothing left to do")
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
        (self.folder / layout.CONFIG).write(text.dump(storable(self.config)).encode())

    def _start_afresh(self) -> None:
        """With no checkpoint there is nothing to lose, so any config will do."""
        if self._facts.get("attempts"):
            self._say(f"{self.folder} was begun before but has no checkpoint, so it starts from the first step")
        self._facts = {"format": layout.FORMAT, "changes": [], "attempts": self._facts.get("attempts", [])}
        self._store()

    def _find_checkpoint(self) -> None:
        damaged: list[tuple[Location, str]] = []
        self.checkpoint = None
        for folder in reversed(checkpoints.folders(self.folder)):
            try:
                found = checkpoints.read(folder)
                damage = found and found.damage()
            except ValueError:
                found, damage = None, "its manifest is unreadable"
            if damage:
                damaged.append((folder, damage))
            elif found:
                self.checkpoint = found
                break
            elif not (folder / checkpoints.PASSED_OVER).exists():
                self._say(f"passing over {folder}: it was never completely written")
        saved = layout.read_status(self.folder).get("saved")
        if not self.checkpoint and (damaged or saved):
            why = "".join(f"\n  {folder}: {damage}" for folder, damage in damaged)
            raise InputError(
                f"{self.folder} has no usable checkpoint left{why or f'; it had one at step {saved}'}\n"
                "Restore one from a backup, or start again: choose another dir, or delete this one."
            )
        for folder, damage in damaged:
            self._say(f"passing over the damaged checkpoint {folder}: {damage}")
            checkpoints.pass_over(folder)
        if self.checkpoint and not damaged and (saved or 0) > self.checkpoint.step:
            self._say(f"the checkpoint of step {saved} is gone; going back to step {self.checkpoint.step}")
        self._verified = True

    def _compare_configs(self, checkpoint: Checkpoint) -> None:
        if not self._facts:
            raise InputError(f"{self.folder} has checkpoints but no {layout.FACTS}; restore it or choose another dir")
        values, base = stored_values(self.folder, self._facts)
        stored = decode(values, Place(file=str(self.folder / layout.CONFIG)))
        if not isinstance(self.config.micro_batch_size, int):
            self.config = replace(self.config, micro_batch_size=stored.micro_batch_size)
        old, new = storable(stored), storable(self.config)
        changes = differences(followed(old, base, new, self._base), new)
        self._changes = [change for change in changes if change.key != "dir"]
        unranked = not checkpoint.manifest["position"]["validated"]
        free = (*self._free, "validate", "derived") if unranked else self._free
        free += tuple(
            _tables(stored) & _tables(self.config)
        )  # a table may move: its fingerprint tells if it is the same
        if refused := [str(change) for change in self._changes if not _is_allowed(change, free)]:
            self._refuse(refused)

    def _refuse(self, problems: list[str]) -> None:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"{self.folder} holds a run that this config would make into another:{lines}\n"
            f"To go on with it, undo that or run `distrain resume {self.folder}`. For a new run give dir=NEW_FOLDER, "
            f"and to start that from these weights add init_from={self.folder}"
        )


def _tables(config: Config) -> set[str]:
    valid = config.data.valid
    sets = (
        {f"data.valid.{name}": each for name, each in valid.items()}
        if isinstance(valid, dict)
        else {"data.valid": valid}
    )
    return {key for key, origin in {"data.train": config.data.train, **sets}.items() if isinstance(origin, str)}


def _is_allowed(change: Change, free: tuple[str, ...]) -> bool:
    parts = change.key.split(".")
    overlaps = any(all(a == b for a, b in zip(key.split("."), parts, strict=False)) for key in free)
    return overlaps or may_change(change.key)


def _ending_of(error: BaseException) -> Ending:
    return Ending("interrupted", str(error)) if isinstance(error, KeyboardInterrupt) else Ending.crash(error)
