"""The collectives by which workers share out the state that they save, and the checking of what they load."""

import socket
from collections.abc import Iterable

from distrain.checkpoint.parts import Division, Part
from distrain.checkpoint.store import Checkpoint
from distrain.engine.parallel.world import World
from distrain.errors import InputError


def workers_on_host(world: World) -> int:
    host = socket.gethostname()
    return world.gather(host).count(host)


def divide(division: Division, world: World, spreads: bool = True, keeps_own: bool = False) -> Part:
    """This worker's part."""
    return division.part(world.rank, world.size, can_spread(division, world) and spreads, keeps_own)


def can_spread(division: Division, world: World) -> bool:
    """Common tensors are left to worker 0 if the workers turn out not to have the same ones."""
    sharded, common = zip(*world.gather(division.signatures()), strict=True)
    if len(set(sharded)) > 1:
        names = [set(each) for each in world.gather(division.sharded_names)]
        odd = min(set.union(*names) - set.intersection(*names), default="a tensor")
        raise InputError(f"{odd} is sharded, but only some workers have it, so it cannot be saved; keep it on all")
    return len(set(common)) == 1


def find_damage(checkpoint: Checkpoint, world: World, names: Iterable[str] | None = None) -> dict[str, str]:
    """What is wrong with its files, by their paths. Each worker reads about as much of them as any other."""
    files = checkpoint.manifest.files
    loads, own = [0] * world.size, {}
    for name in sorted(files if names is None else names, key=lambda name: -files[name].size):
        worker = loads.index(min(loads))
        loads[worker] += files[name].size
        if worker == world.rank and (damage := checkpoint.damage([name])):
            own[str(checkpoint.file(name))] = damage
    return {path: damage for found in world.gather(own) for path, damage in found.items()}
