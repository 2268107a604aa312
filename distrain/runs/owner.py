"""The one process that may write a run: it starts each attempt, and records how the run ends."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.latest_valid import is_large, latest_valid_checkpoint
from distrain.checkpoint.store import Checkpoint
from distrain.config.changes import Change
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.runs import archive, code_digests, horizon, identity, reranking, status
from distrain.runs.attempt import Attempt, Evaluating, plan_of
from distrain.runs.branching import rules
from distrain.runs.branching.trunk import Trunk, open_trunk
from distrain.runs.changelog import Changelog
from distrain.runs.config_file import exposes_secrets, store_config, stored_config
from distrain.runs.fork import Fork
from distrain.runs.lease import claim
from distrain.runs.metadata import RunMetadata
from distrain.runs.outcome import PATIENCE, SCHEDULER, TIME_LIMIT, Outcome
from distrain.runs.status import RunStatus
from distrain.schedule.plan import FROM_SCRATCH, Extent, Plan
from distrain.storage import Location

Log = Callable[[str], None]

_LIMITS = {PATIENCE: "validate.patience", TIME_LIMIT: "time_limit"}


class OwnedRun:
    """Holds a run's lease. `base` is the folder that the config's paths started from.

    Keys in `free` may differ from the stored config although they are not declared to.
    """

    def __init__(self, config: Config, base: str, log: Log, free: tuple[str, ...] = ()) -> None:
        assert config.dir
        self.config, self.folder = config, Location(config.dir)
        self.cache = self.folder / layout.PREPARED
        self.evaluating: Evaluating | None = None
        self._base, self._log, self._free = base, log, free
        self._size_is_set = isinstance(config.micro_batch_size, int)
        self._metadata = RunMetadata()
        self.trained_under: Config | None = None  # the config of its checkpoint
        self._plan: Plan | None = None
        self._begun = self._verified = False
        self.checkpoint: Checkpoint | None = None
        self._is_unchecked = False  # only the sizes of the checkpoint's files have been checked
        self._found_by_workers: dict[str, str] = {}
        self._opened_at: float | None = time.time()  # until the first attempt
        self.trunk: Trunk | None = None  # only if the run has just been branched from it

    def __enter__(self) -> "OwnedRun":
        self._is_new = self.folder.local and not self.folder.exists()
        self.lease = claim(self.folder, layout.METADATA, self._log, _also_written(self.config))
        try:
            stored = RunMetadata.read(self.folder)
            self._metadata = stored or RunMetadata()
            self.checkpoint, self._verified = self._find_checkpoint(), True
            if self.checkpoint and not stored:
                raise InputError(
                    f"{self.folder} has checkpoints but no {layout.METADATA}; restore it or choose another dir"
                )
            changes = self._go_on_or_start()
            self._changelog = Changelog(self._metadata, changes, code_digests.digests(self.config), self._log)
            self._rerank()
        except BaseException as error:
            self._release(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and self._begun:
            self.end(_outcome_of(error))
        self._release(error)

    def _release(self, error: BaseException | None) -> None:
        self.lease.release()
        first_step = self._metadata.fork.step if self._metadata.fork else 0
        if isinstance(error, InputError) and self._is_new and RunStatus.read(self.folder).step <= first_step:
            layout.remove_own(self.folder)  # this call made it, and no step was taken

    @property
    def plan(self) -> Plan:
        """Known after `meet_data`."""
        assert self._plan
        return self._plan

    @property
    def length(self) -> int:
        return self.plan.length

    def _ended(self) -> Outcome | None:
        if not self.checkpoint or not (ended := self.checkpoint.manifest.ended) or not self._plan:
            return None
        manifest, config = self.checkpoint.manifest, self.config
        outcome = Outcome(*ended)
        if self.checkpoint.step >= self._plan.length:
            return outcome
        if config.time_limit and manifest.position.seconds >= config.time_limit:
            return Outcome("finished", TIME_LIMIT) if outcome.status == "finished" else outcome
        if outcome.reason == SCHEDULER:
            return outcome
        out_of_patience = manifest.hub.standing.out_of_patience(config.validate.patience)
        return Outcome("stopped_early", PATIENCE) if out_of_patience else None

    @property
    def fingerprints(self) -> dict[str, str] | None:
        """Those of the data that the run has been trained with; None if it has saved no step of its own."""
        return self._metadata.data if self.checkpoint and not self.at_fork else None

    @property
    def at_fork(self) -> Fork | None:
        """For a branch that has saved no step of its own: where it left its trunk."""
        fork = self._metadata.fork
        return fork if fork and self.checkpoint and self.checkpoint.step == fork.step else None

    def place_in_data(self, has_other_data: bool) -> None:
        """For a branch `at_fork`, before `meet_data`."""
        assert self.at_fork
        self._metadata.fork = replace(self.at_fork, has_other_data=has_other_data)
        self.checkpoint = self._find_checkpoint()

    def meet_data(self, extent: Extent, fingerprints: Mapping[str, str]) -> None:
        """`fingerprints` are the ones to record, keyed by the setting that names the data."""
        fork = self._metadata.fork
        self._plan = plan_of(self.config, extent, fork.start(extent) if fork else FROM_SCRATCH)
        if self.at_fork:
            rules.require_steps(self._plan, self.at_fork.step)
            if self.at_fork.has_other_data:
                self._log(rules.describe_start(self._plan))
        self._metadata.data = dict(fingerprints)

    def attempt(self, workers: int, max_workers: int, reason: str = "", lost_at: float | None = None) -> Attempt:
        """Record that `workers` workers are about to go on from the newest sound checkpoint.

        If the last attempt's workers were lost, `lost_at` is the time of their last progress.
        """
        if not self._verified or (workers == 1 and self._is_unchecked):
            self.checkpoint = self._find_checkpoint(thorough=workers == 1)
            self._rerank()
        self._verified = False
        step = self.checkpoint.step if self.checkpoint else 0
        self._keep_found_size()
        given = self.config.micro_batch_size
        size = given if isinstance(given, int) else self.config.default_micro_batch_size(max_workers)
        self.config = replace(self.config, micro_batch_size=given or size)
        self._changelog.record_settings(step)
        self._changelog.record_length(step, self.length, horizon.follows_length(self.config))
        self._changelog.adopt_code(step)
        self._metadata.attempts.append(_attempt_record(step, workers, reason))
        self._store()
        began, self._opened_at = lost_at or self._opened_at or time.time(), None
        return Attempt(
            config=self.config,
            folder=self.folder,
            cache=self.cache,
            plan=self.plan,
            curve_steps=self.length,
            micro_batch_size=size,
            workers=workers,
            checkpoint=self.checkpoint,
            token=self.lease.token,
            evaluating=self.evaluating,
            micro_batch_size_is_set=self._size_is_set,
            replays_scheduler=self._changelog.changed_since(step, "lr_scheduler"),
            changed_options=rules.optimizer_options(self._changelog.keys_since(step)),
            is_unchecked=self._is_unchecked,
            began=began,
            follows_failure=lost_at is not None,
        )

    def note_regrouping(self, step: int, workers: int, reason: str) -> None:
        """The run goes on in place after `step` steps, with other workers."""
        self._metadata.attempts.append(_attempt_record(step, workers, reason) | {"in_place": True})
        self._metadata.write(self.folder)

    def note_damage(self, damage: Mapping[str, str]) -> None:
        """The workers of the last attempt have found this, and taken no step. The next attempt passes over it."""
        self._found_by_workers |= damage
        self._metadata.attempts.pop()
        self._metadata.write(self.folder)

    def begin(self) -> Outcome | None:
        """After `meet_data`: show as running or, if under this config there is nothing left to do, say how it ended."""
        if self._ended() and self._is_unchecked:  # no worker would come to check it
            self.checkpoint = self._find_checkpoint(thorough=True)
            self._rerank()
        if outcome := self._ended():
            self._stay_ended(outcome)
            return outcome
        scheduler, old_length = self.config.lr_scheduler, self._metadata.curve_steps or self.length
        if scheduler and horizon.has_horizon(scheduler) and self.length > old_length:
            horizon.check_scheduler(scheduler, self.plan, old_length)
        self._begun = True
        self._set_status("running", "")
        (self.folder / layout.ERROR).remove()
        return None

    def end(self, outcome: Outcome) -> None:
        self._begun = False
        if self.lease.lost:
            return
        with contextlib.suppress(OSError):  # a full disk may be why it ends
            self._set_status(outcome.status, outcome.reason)
            if outcome.status == "failed":
                (self.folder / layout.ERROR).write(f"{outcome.message.rstrip()}\n".encode(errors="replace"))

    def _stay_ended(self, outcome: Outcome) -> None:
        """Of what has changed, only that is stored which bears on reading the run later."""
        assert self.checkpoint
        step, changelog = self.checkpoint.step, self._changelog
        status.catch_up(self.folder, self.checkpoint, self.plan)
        limit = _LIMITS.get(outcome.reason)
        advice = f"to go on, raise {limit}" if limit else "there is nothing left to do"
        if self.config.epochs and self.config.steps and step >= self.length:
            advice = f"to go on, raise {'steps' if self.config.steps == self.length else 'epochs'}, the first limit met"
        self._log(f"{self.folder} has {outcome.status.replace('_', ' ')} already; {advice}")
        if edited := ", ".join(changelog.record_edits(step)):
            self._log(f"code has been edited since this run was trained: {edited}; for a run of it, give another dir")
            self._metadata.write(self.folder)
        bears_on_reading = any(change.is_secret or change.key == "validate.mode" for change in changelog.pending)
        if bears_on_reading or exposes_secrets(self.folder):
            changelog.record_settings(step)
            self._store()
        elif changelog.pending:
            self._log(f"so these changes have no effect: {', '.join(change.key for change in changelog.pending)}")

    def _find_checkpoint(self, thorough: bool = False) -> Checkpoint | None:
        """Unless it is `thorough`, it leaves the checksums of a large one to the workers."""
        saved = RunStatus.read(self.folder).saved
        found = latest_valid_checkpoint(self.folder, saved, self._log, None if thorough else self._found_by_workers)
        self._is_unchecked = found is not None and is_large(found) and not thorough
        return self._metadata.fork.placed(found) if found and self._metadata.fork else found

    def _rerank(self) -> None:
        if self.checkpoint and self._changelog.changed_since(self.checkpoint.step, "validate.mode"):
            self.checkpoint = reranking.reranked(self.checkpoint, self.folder, self.config)

    def _keep_found_size(self) -> None:
        if self.config.micro_batch_size == "auto" and self.checkpoint:
            self.config = replace(self.config, micro_batch_size=self.checkpoint.manifest.position.micro_batch_size)

    def _set_status(self, state: str, reason: str) -> None:
        replace(RunStatus.read(self.folder), status=state, reason=reason).write(self.folder)

    def _store(self) -> None:
        metadata, rule = self._metadata, self.config.validate
        metadata.base, metadata.dir, metadata.metric, metadata.mode = (
            self._base,
            str(self.folder),
            rule.metric,
            rule.mode,
        )
        metadata.write(self.folder)
        store_config(self.folder, self.config)

    def _go_on_or_start(self) -> list[Change]:
        """Returns the changes to the config. A run that has saved no step of its own takes any config."""
        if self.checkpoint:
            given = self.config
            try:
                return self._compare_configs(self.checkpoint)
            except InputError:
                if not (self.at_fork and given.branch_from):
                    raise
                self.config = given
        if self.config.branch_from:
            self._branch(open_trunk(self.config, self._base))
        else:
            self._start_afresh()
        return []

    def _branch(self, trunk: Trunk) -> None:
        """The checkpoint comes last, so that a branch which is killed before it has that starts over."""
        RunStatus().write(self.folder, durable=True)
        for folder in store.folders(self.folder):
            store.remove(folder)
        self.trunk, self.config = trunk, trunk.branch
        self._start_afresh()
        trunk.pass_on(self._metadata)
        self._store()
        trunk.copy_checkpoint(self.folder)
        self.checkpoint = self._find_checkpoint()
        for change in trunk.changes:
            self._log(f"from step {trunk.checkpoint.step} on, {change}")

    def _start_afresh(self) -> None:
        attempts = self._metadata.attempts
        if attempts:
            kept = archive.keep_history(self.folder)
            note = f"; its history so far is kept in {kept}" if kept else ""
            start = "its trunk" if self.config.branch_from else "the first step"
            self._log(f"{self.folder} was begun before but has no checkpoint, so it starts from {start}{note}")
        self._metadata = RunMetadata(attempts=attempts, micro_batch_size_is_set=self._size_is_set)
        self._store()

    def _compare_configs(self, checkpoint: Checkpoint) -> list[Change]:
        """Returns the changes, if all of them are allowed."""
        stored, base = stored_config(self.folder, self._metadata)
        self.trained_under = stored
        if self.config.micro_batch_size == "auto" != stored.micro_batch_size:
            self._log(f"micro_batch_size stays {stored.micro_batch_size}: `auto` is only for a new run")
        if not isinstance(self.config.micro_batch_size, int):
            self.config = replace(self.config, micro_batch_size=stored.micro_batch_size)
        changes = identity.changes(stored, base, self.config, self._base)
        if refused := identity.forbidden(changes, [*self._free, *_free_keys(stored, self.config, checkpoint)]):
            raise identity.refusal(self.folder, "run", refused)
        profile = self.config.profile
        if profile and profile != stored.profile and profile[1] <= checkpoint.step:
            raise InputError(f"profile: the run has taken {checkpoint.step} steps already; give later ones")
        mode_was_assumed = self._metadata.code is None and self.config.validate.mode == "min"
        if mode_was_assumed and reranking.may_rerank(stored):
            metric = stored.validate.metric
            self._log(f"this run takes the lowest {metric} for the best; if higher is better, add validate.mode=max")
        return changes


def _attempt_record(step: int, workers: int, reason: str) -> dict[str, Any]:
    started = datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="seconds")
    return {"step": step, "workers": workers, "started": started, "reason": reason}


def _free_keys(stored: Config, config: Config, checkpoint: Checkpoint) -> list[str]:
    """What may change in this run as it stands, besides the settings that are declared to."""
    free = list(identity.tables(stored) & identity.tables(config))  # a fingerprint tells whether a table is the same
    if not checkpoint.manifest.position.validated:
        free += ["validate", "derived"]
        if not isinstance(stored.data.valid, float) and not isinstance(config.data.valid, float):
            free.append("data.valid")
    if horizon.has_horizon(stored.lr_scheduler) and config.lr_scheduler:
        free += horizon.HORIZON_KEYS
    if reranking.may_rerank(stored):
        free.append("validate.mode")
    return free


def _also_written(config: Config) -> list[str]:
    uses = {
        layout.OUTPUTS: config.callbacks,
        layout.TRACKERS: config.log.to,
        layout.WANDB: "wandb" in config.log.to,
        layout.PROFILES: config.profile,
    }
    return [name for name, is_used in uses.items() if is_used]


def _outcome_of(error: BaseException) -> Outcome:
    return Outcome("interrupted", str(error)) if isinstance(error, KeyboardInterrupt) else Outcome.crash(error)
