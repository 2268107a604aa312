"""A step under `exact` beside bare DDP's, and under `shard` beside a bare FSDP2 loop's, in torchrun's processes."""

import argparse
import itertools
import tempfile
from functools import partial

import loops
import torch.distributed as dist
from cases import CASES, Case
from rounds import beside_bare, interleaved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["transformer-1", "transformer-4"], help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(scratch := [own])
        folders = (f"{scratch[0]}/{number}" for number in itertools.count())

        def with_distrain(case: Case, setting: str) -> float:
            more = {setting: True, "micro_batch_size": case.rows}
            return loops.with_distrain(case, next(folders), dist.get_world_size(), more=more)

        for name, (setting, peer) in itertools.product(
            options.cases, [("exact", loops.bare), ("shard", loops.bare_fsdp)]
        ):
            case = CASES[name]
            seconds = interleaved(
                {"bare": partial(peer, case), setting: partial(with_distrain, case, setting)}, options.rounds
            )
            if dist.get_rank() == 0:
                print(beside_bare(f"{name}, {peer.__name__}", seconds, case.steps * case.accumulate), flush=True)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
