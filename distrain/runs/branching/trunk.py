"""Finds the checkpoint that `branch_from` names, and gives the branch a copy. The trunk is only ever read."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from distrain import layout
from distrain.checkpoint import store
from distrain.checkpoint.manifest import HistoryLengths, HubState
from distrain.checkpoint.store import Checkpoint
from distrain.config.changes import Change
from distrain.config.schema import is_within
from distrain.config.sections.data import Mix
from distrain.config.sections.run import Config
from distrain.errors import InputError
from distrain.metrics.ranking import Standing
from distrain.runs import exploit, horizon, identity
from distrain.runs.attempt import plan_of
from distrain.runs.branching import rules
from distrain.runs.config_file import stored_config
from distrain.runs.fork import Fork
from distrain.runs.metadata import RunMetadata
from distrain.runs.status import RunStatus
from distrain.schedule.mixture import Mixture
from distrain.schedule.plan import FROM_SCRATCH, Continued, Extent, Share, Start
from distrain.schedule.progress import Position
from distrain.storage import Location

_IN_STATE = ("optimizer", "optimizers", "lr_scheduler")  # settings of which a checkpoint has a copy


@dataclass(frozen=True)
class Trunk:
    """A run, and one of its checkpoints. `branch` is the config that goes on from there, with its `changes`."""

    folder: Location
    metadata: RunMetadata
    config: Config
    checkpoint: Checkpoint
    branch: Config
    changes: list[Change]

    def pass_on(self, metadata: RunMetadata) -> None:
        """Puts into a new branch's record what it must know once the trunk is gone."""
        step, own = self.checkpoint.step, self.metadata
        metadata.fork, metadata.code, metadata.curve_steps = self._fork(), own.code, horizon.length_at(step, own)
        # The trunk's config may have changed since this checkpoint was saved.
        later = [each for each in own.changes if each["step"] >= step and is_within(each["key"], _IN_STATE)]
        metadata.changes = [each | {"step": step} for each in later]
        metadata.changes += [{"step": step, **change._asdict()} for change in self.changes]

    def _fork(self) -> Fork:
        own, extent = self.metadata.fork, self._mixture_extent()
        start = own.start(extent) if own else FROM_SCRATCH
        manifest = (own.placed(self.checkpoint) if own else self.checkpoint).manifest
        position = manifest.position
        is_epoch_over = position.row > 0 and manifest.hub.epoch["rows"] == position.rows_seen  # it has had its summary
        training = {key: value for key, value in self.metadata.data.items() if is_within(key, ["data.train"])}
        return Fork(
            step=self.checkpoint.step,
            trunk_start=start,
            fingerprints=None if rules.reorders_rows(self.changes) else training,
            held_out=self._held_out(),
            epoch=position.epoch + is_epoch_over,
            sources=tuple(self._sources_at(position, extent, start)) if extent.shares else (),
        )

    def _held_out(self) -> dict[str, str]:
        """A mixture's fingerprint leaves out its sources' content, which has keys of its own."""
        if not isinstance(self.branch.data.valid, float):
            return {}
        known = self.metadata.data
        sources = {key: value for key, value in known.items() if is_within(key, ["data.train.mix"])}
        return {"data.valid": known.get("data.valid", ""), **sources}

    def _sources_at(self, position: Position, extent: Extent, start: Start) -> Iterator[Continued]:
        drawn = Mixture(plan_of(self.config, extent, start)).drawn(position.epoch, position.row)
        first_shares, whole = {each.name: each.share for each in start.sources}, sum(x.weight for x in extent.shares)
        for (name, rows, weight), count in zip(extent.shares, drawn, strict=True):
            yield Continued(name, rows, count, first_shares.get(name, weight / whole))

    def _mixture_extent(self) -> Extent:
        """From its status, since its data may be gone. Without a mixture, or with batches by a budget, it is empty."""
        mix, sources = self.config.data.train, RunStatus.read(self.folder).sources
        if not isinstance(mix, Mix) or not isinstance(self.config.batch_size, int):
            return Extent(0)
        if sources.keys() != mix.sources.keys():
            raise InputError(f"branch_from: {self.folder / layout.STATUS} is damaged; resume that run to write it anew")
        shares = tuple(Share(name, int(sources[name]["rows"]), mix.sources[name].weight) for name in sorted(sources))
        return Extent(sum(share.rows for share in shares), shares)

    def copy_checkpoint(self, run: Location) -> None:
        """Makes it the first checkpoint of `run`, whose history, clock and scores begin here."""
        manifest, hub = self.checkpoint.manifest, self.checkpoint.manifest.hub
        window, epoch = (each | {"seconds": each["seconds"] - manifest.position.seconds} for each in hub[:2])
        has_patience = not hub.standing.out_of_patience(self.branch.validate.patience)
        keeps_patience = has_patience and rules.trains_alike(self.changes)
        first = replace(
            manifest,
            value=None,
            ended=None,
            params=None,
            position=replace(manifest.position, seconds=0.0),
            lengths=HistoryLengths(),
            hub=HubState(window, epoch, hub.standing if keeps_patience else Standing()),
        )
        try:
            exploit.pin(replace(self.checkpoint, manifest=first), store.new_folder(run, manifest.step))
        except FileNotFoundError:
            raise InputError(f"branch_from: {self.checkpoint.path} has just been removed; choose another") from None

    def share_prepared_data(self, cache: Location) -> None:
        """Links the trunk's, where a disk allows it. Such files are named for their content, and never edited."""
        source = self.folder / layout.PREPARED
        if not (source.local and cache.local):
            return
        files = [file.relative_to(source.path) for file in Path(source.path).rglob("*") if file.is_file()]
        with contextlib.suppress(OSError):  # then the branch prepares the rest
            # A JSON file says that the files beside or below it are whole, so it comes after them.
            for file in sorted(files, key=lambda file: (file.suffix == ".json", -len(file.parts))):
                if not (target := Path(cache.path, file)).exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.hardlink_to(Path(source.path, file))


def open_trunk(config: Config, base: str) -> Trunk:
    """Refuses a checkpoint that is damaged, and a config that cannot go on from it."""
    folder = trunk_folder(config)
    checkpoint = _find_checkpoint(Location(str(config.branch_from)), folder)
    metadata = RunMetadata.read(folder)
    if metadata is None:
        raise InputError(
            f"branch_from: {folder} has no {layout.METADATA}. A branch needs the checkpoint within its run's folder; "
            "to take only the weights, use init_from"
        )
    stored, stored_base = stored_config(folder, metadata)
    if not isinstance(config.micro_batch_size, int):
        config = replace(config, micro_batch_size=stored.micro_batch_size)
    changes = identity.changes(stored, stored_base, config, base)
    if refused := rules.refusals(changes, stored, config):
        lines = "".join(f"\n  {each}" for each in refused)
        raise InputError(
            f"branch_from: a branch of {folder} may have other rates, curves, length and data, but not:{lines}\n"
            f"Undo that or, to start a new run from only the weights, give init_from={checkpoint.path} in its place"
        )
    if damage := checkpoint.damage():
        raise InputError(f"branch_from: {checkpoint.path} is damaged: {damage}; choose another")
    return Trunk(folder, metadata, stored, checkpoint, config, changes)


def trunk_folder(config: Config) -> Location:
    """It need not exist any more. Refuses a branch that would write to it."""
    named, own = Location(str(config.branch_from)), Location(str(config.dir))
    is_checkpoint = named.parent.name == layout.CHECKPOINTS and not (named / layout.METADATA).exists()
    folder = named.parent.parent if is_checkpoint else named
    if str(folder / layout.METADATA) == str(own / layout.METADATA) or (
        folder.local and own.local and os.path.realpath(folder.path) == os.path.realpath(own.path)
    ):
        raise InputError(f"dir: a branch is a new run, and {folder} is its trunk; give it another dir")
    return folder


def _find_checkpoint(named: Location, folder: Location) -> Checkpoint:
    """A run's folder stands for its newest."""
    try:
        found = store.read(named)
    except ValueError as error:
        raise InputError(f"branch_from: {named} is damaged: {error}; choose another") from None
    except NotADirectoryError:
        raise InputError(f"branch_from: {named} is a file; give a checkpoint's folder, or use init_from") from None
    kept = [] if found else store.committed(folder)
    if found or (kept and named == folder):
        return found or kept[-1]
    choice = f"{folder} has {', '.join(each.folder.name for each in kept)}" if kept else "give DIR/checkpoints/step-N"
    raise InputError(f"branch_from: there is no checkpoint at {named}; {choice}")
