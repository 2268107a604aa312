"""Time per micro-batch and collectives per step, in torchrun's processes."""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import loops
import torch.distributed as dist
from cases import CASES, WARM_UP, Case
from rounds import beside_bare, interleaved

PEERS = {"Accelerate": loops.with_accelerate, "Lightning": loops.with_lightning}


def collectives_per_step(loop: Callable[[Case], float], case: Case) -> float:
    """What a run of 50 more steps adds to the process group's own count."""
    world: Any = dist.group.WORLD  # torch's stubs leave out its count
    counts = [world._get_sequence_number_for_group()]
    for steps in (WARM_UP, 2 * WARM_UP):
        loop(case._replace(steps=steps))
        counts.append(world._get_sequence_number_for_group())
    return (counts[2] - 2 * counts[1] + counts[0]) / WARM_UP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer-rounds", type=int, default=2, help="for Accelerate and Lightning")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    say = partial(print, flush=True) if dist.get_rank() == 0 else lambda line: None
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(scratch := [own])
        folders = (f"{scratch[0]}/{number}" for number in itertools.count())
        pair = {"bare": loops.bare, "distrain": lambda c: loops.with_distrain(c, next(folders), dist.get_world_size())}
        for name in options.cases:
            case = CASES[name]
            for entrants, rounds in ((pair, options.rounds), ({"bare": loops.bare} | PEERS, options.peer_rounds)):
                if rounds:
                    seconds = interleaved({who: partial(loop, case) for who, loop in entrants.items()}, rounds)
                    say(beside_bare(f"{name}, torchrun", seconds, case.steps * case.accumulate))
            if name in ("mlp-4", "transformer-1"):
                counts = (f"{who} {collectives_per_step(loop, case):g}" for who, loop in pair.items())
                say(f"{name}, collectives a step: {', '.join(counts)}")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
