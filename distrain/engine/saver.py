"""A worker's side of saving: it agrees with the others on a checkpoint's folder and pieces, and has them written."""

from collections.abc import Mapping
from typing import Any

from distrain import layout
from distrain.checkpoint import file_names, store
from distrain.checkpoint.manifest import Saved
from distrain.checkpoint.parts import Division, assemble
from distrain.checkpoint.reader import PartReader
from distrain.checkpoint.writer import CheckpointWriter, Parts
from distrain.engine.checkpoint_contents import CheckpointContents
from distrain.engine.parallel.world import World
from distrain.engine.teamwork import divide
from distrain.storage import Location


class Saver:
    """All its calls are collectives."""

    def __init__(self, run: Location, world: World, contents: CheckpointContents, writer: CheckpointWriter) -> None:
        self._top, self._world, self._contents, self._writer = run / layout.CHECKPOINTS, world, contents, writer
        self._state, self._frozen = contents.state, contents.state.frozen
        self._taken: list[str] = world.gather(self._top.names() if world.is_rank_zero else None)[0]
        for tree in contents.trees(with_callbacks=True):
            Division(tree)  # state that cannot be saved is refused now, and not at the first checkpoint

    def get_ready(self) -> None:
        """Has the memory for the copy set aside."""
        weights, training = self._contents.trees()
        frozen = set(self._frozen.names)
        changing = {name: value for name, value in weights.items() if name not in frozen}
        self._writer.get_ready(self._divide(changing, training, self._world, spreads=True))

    def save(self, index: int, step: int, after_error: Mapping[str, Any] | None = None, alone: bool = False) -> None:
        """The checkpoint that report `index` announced. If `alone`, worker 0 calls it, and no other.

        `after_error` is what more it then holds. One worker's callback may have got further than another's by then,
        so worker 0 writes all that it has, and no other worker's rows are mixed in.
        """
        world, spreads = World(self._world.device) if alone else self._world, after_error is None
        weights, training = self._contents.trees()
        training |= {"attributes": self._state.attributes.gather(world), **(after_error or {})}
        frozen = self._frozen.refresh(weights, world)
        training["frozen"] = self._frozen.state_dict()
        if frozen and not self._frozen.stored:
            self._store_frozen({name: weights[name] for name in frozen}, world)
        weights |= {name: self._frozen.stored[name] for name in frozen}
        parts = self._divide(weights, training, world, spreads)
        if not alone and (way_back := self._contents.rollback.way_back()):
            parts[file_names.WAY_BACK] = way_back
        self._taken.append(store.new_name(self._taken, step))
        has_word = world.is_rank_zero or self._writer.failure or any(part.pieces for part in parts.values())
        writers = tuple(rank for rank, writes in enumerate(world.gather(bool(has_word))) if writes)
        files = self._frozen.files if frozen and world.is_rank_zero else {}
        saved = Saved(index, self._taken[-1], files, world.rank, writers)
        self._writer.save(saved, parts, in_background=spreads)

    def _divide(self, weights: dict[str, Any], training: dict[str, Any], world: World, spreads: bool) -> Parts:
        common, stored = self._state.common_tensors(weights, training), set(map(id, self._frozen.stored.values()))
        trees = {file_names.WEIGHTS: weights, file_names.TRAINING: training}
        divisions = {name: Division(tree, common, lambda tensor: id(tensor) in stored) for name, tree in trees.items()}
        return {name: divide(division, world, spreads) for name, division in divisions.items()}

    def _store_frozen(self, tensors: dict[str, Any], world: World) -> None:
        """A worker that cannot write its pieces tells the hub with the checkpoint, which is then not committed."""
        folder = world.gather(file_names.new_frozen_folder())[0]
        part = divide(Division(tensors, tensors), world)
        written = world.gather(self._writer.write_frozen(folder, part.pieces))
        self._frozen.files = {name: record for files in written for name, record in files.items()}
        reader = PartReader(self._top / folder, file_names.WEIGHTS, self._frozen.files)
        self._frozen.stored = assemble(part.outline, lambda found: reader.tensor(found | {"folder": folder}))
