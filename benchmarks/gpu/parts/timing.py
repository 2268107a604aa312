"""Times the loops of benchmarks/speed in turns, for as many rounds as a part has time."""

import gc
import os
import socket
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import loops
import rounds
import torch
import torch.distributed as dist
from cases import Case, Transformer
from part import Part

import distrain

GPT2 = {"words": 50304, "length": 1024, "width": 768, "layers": 12}
TINY = {"words": 32, "length": 4, "width": 64, "layers": 1}
# So that a run of four steps has snapshots, and updates that do not wait for the guard.
HURRIED = {"log": {"every": 2}, "spike": {"warmup": 2}}


@dataclass
class Entrant:
    """A loop on a case, with the seconds a step that it took in each round, and the most GPU memory."""

    case: Case
    loop: Callable[[Case], float]
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    failure: str = ""

    def measure(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        left_over = torch.cuda.memory_allocated()
        if self.case.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.step_seconds.append(self.loop(self.case) / self.case.steps)
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated() - left_over)

    @property
    def median(self) -> float:
        return statistics.median(self.step_seconds)

    @property
    def excuse(self) -> str:
        """Why it has no figures, if it has none."""
        return self.failure or ("" if self.step_seconds else "Not measured")

    def over(self, peer: "Entrant") -> str:
        """The ratio of their times, with its range if they share several rounds."""
        shared = min(len(self.step_seconds), len(peer.step_seconds))
        if shared > 1:
            return rounds.ratio(self.step_seconds[:shared], peer.step_seconds[:shared])
        return f"{self.step_seconds[0] / peer.step_seconds[0]:.3f}" if shared else ""


def case_of(shape: dict[str, int], part: Part) -> Case:
    """From step 101 on, the guard's snapshots are evenly spaced, so that the 100 timed steps have their share."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if part.cpu:
        return Case(Transformer, TINY, rows=2, accumulate=1, steps=2, device=device, warm_up=2)
    return Case(Transformer, shape, rows=16, accumulate=1, steps=100, device=device, warm_up=100)


def halved(case: Case, part: Part) -> Case:
    """For steps that are slow. It times steps 51 to 100, which have no snapshot."""
    return case if part.cpu else case._replace(warm_up=50, steps=50)


def with_distrain(part: Part, settings: Mapping[str, Any], case: Case) -> float:
    with tempfile.TemporaryDirectory(dir=part.scratch) as folder:
        more = {**(HURRIED if part.cpu else {}), **settings}
        return loops.with_distrain(case, f"{folder}/run", 1, _train_and_log, more)


def _train_and_log(settings: dict[str, Any]) -> distrain.Run:
    """The untimed steps show what the start costs, and steps 51 to 100, which have no snapshot, what those cost."""
    run = distrain.train(settings)
    for line in (each for each in run.records if "summary" not in each):
        print(f"  to step {line['step']}: {line['time']}", file=sys.stderr)
    return run


def _be_the_only_worker() -> None:
    """As under torchrun, whose workers would leave the process group that is killed at the deadline."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")


def take_turns(part: Part, entrants: Mapping[str, Entrant], most_rounds: int, show: Callable[[], None]) -> NoReturn:
    """Every other round goes in reverse. One that fails leaves the race. Then the process ends."""
    show()
    _be_the_only_worker()
    for number in range(1 if part.cpu else most_rounds):
        began = time.monotonic()
        for name in reversed(list(entrants)) if number % 2 else entrants:
            if not entrants[name].failure:
                _measure(name, entrants[name])
                show()
        if part.seconds_left < 1.1 * (time.monotonic() - began):
            break
    os._exit(any(each.failure for each in entrants.values()))  # winding torch and NCCL down would take seconds


def _measure(name: str, entrant: Entrant) -> None:
    print(name)
    began = time.monotonic()
    try:
        entrant.measure()
    except Exception as error:
        traceback.print_exc()
        entrant.failure = f"{type(error).__name__}: {error}"[:200]
    else:
        print(f"  {entrant.step_seconds[-1] * 1e3:.3f} ms a step, and {time.monotonic() - began:.1f} s in all")
