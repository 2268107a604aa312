"""One run on three workers meets fault after fault, at seeded times, and must end as an unbroken run does.

sudo tests/tools/sealed .venv/bin/python benchmarks/soak/run.py [--faults 100] [--seed 0]
"""

import argparse
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import simulated_hosts
import torch
import yaml
from simulated_hosts import DOOMED, HEAD, SPARED, Hosts
from trainee import write_at_once

import distrain

# How many of 100 faults are of each kind. A double kill is two, of which the second comes while the first is healed.
KINDS = {"kill": 62, "freeze": 12, "double kill": 8, "hub kill": 6, "host kill": 2, "host unplugging": 2}
STEPS_PER_FAULT = 40
HANG_SECONDS = 300
MAX_MEMORY, MAX_THREADS = 1.15, 1.25  # of the worker that outlives them all, late over early


def config(folder: Path, steps: int) -> Path:
    folder.mkdir()
    code = Path(__file__).with_name("trainee.py")
    settings = {
        "task": f"{code}:Regression",
        "data": {"train": {"use": f"{code}:rows", "count": 1000}, "valid": {"use": f"{code}:rows", "count": 500}},
        "callbacks": [{"use": f"{code}:Gate", "notes": str(folder)}],
        "optimizer": {"use": "torch.optim:AdamW", "lr": {"cosine": [1e-3, 0]}},
        "log": {"every": 7},
        "spike": {"snapshot_every": 20},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | {"dir": "run", "steps": steps, "batch_size": 48}))
    write_at_once(folder / "limit", steps)
    write_at_once(folder / "step", 0)
    return folder / "run.yaml"


def schedule(faults: int, generator: random.Random) -> list[str]:
    kinds = [kind for kind, count in KINDS.items() for _ in range(round(count * faults / 100))]
    kinds += ["kill"] * (faults - len(kinds) - kinds.count("double kill"))
    generator.shuffle(kinds)
    return kinds


class Soak:
    def __init__(self, hosts: Hosts, folder: Path, generator: random.Random) -> None:
        self._hosts, self._folder, self._generator = hosts, folder, generator
        command = [sys.executable, "-m", "distrain", "train", str(folder / "run.yaml"), "cluster.workers=3"]
        write_at_once(folder / "limit", STEPS_PER_FAULT)
        self._driver = hosts.start_on_head(command, folder / "log")
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.survivors: list[tuple[int, int, int]] = []  # after each fault: the process, its bytes and its threads

    def _step(self) -> int:
        return int((self._folder / "step").read_text())

    def _says(self, words: str) -> int:
        return (self._folder / "log").read_text().count(words)

    def _wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline or (self._driver.poll() is not None and not condition()):
                sys.exit(f"the run hangs or has ended:\n{(self._folder / 'log').read_text()[-4000:]}")
            time.sleep(0.01)

    def meet(self, kind: str, number: int) -> None:
        due = (number + 1) * STEPS_PER_FAULT + self._generator.randrange(STEPS_PER_FAULT // 2)
        write_at_once(self._folder / "limit", (number + 2) * STEPS_PER_FAULT + STEPS_PER_FAULT // 2)
        self._wait(lambda: self._step() >= due)
        [survivor] = self._hosts.actors(SPARED, "WorkerActor")
        self.survivors.append((survivor.pid, survivor.memory_info().rss, survivor.num_threads()))
        victims, [hub] = self._hosts.actors(DOOMED, "WorkerActor"), self._hosts.actors(HEAD, "HubActor")
        self._generator.shuffle(victims)
        recoveries = self._says("going on from") + self._says("restarting from")
        time.sleep(self._generator.uniform(0, 0.05))
        began = time.monotonic()
        self._strike(kind, victims, hub)
        self._wait(lambda: self._says("going on from") + self._says("restarting from") > recoveries)
        self.seconds[kind].append(time.monotonic() - began)

    def _strike(self, kind: str, victims: list[psutil.Process], hub: psutil.Process) -> None:
        if kind == "host unplugging":
            losses = self._says("on host1)")
            self._hosts.do("cut", DOOMED)
            self._wait(lambda: self._says("on host1)") > losses)
        if kind.startswith("host"):
            self._hosts.do("kill", DOOMED)
            self._hosts.do("start", DOOMED)
            return
        (hub if kind == "hub kill" else victims[0]).send_signal(signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
        if kind == "double kill":
            time.sleep(self._generator.uniform(0, 0.8) * min(self.seconds["kill"], default=1.0))
            victims[1].kill()

    def finish(self, steps: int) -> None:
        write_at_once(self._folder / "limit", steps)
        self._wait(lambda: self._driver.poll() == 0)


def history(run: distrain.Run) -> list[dict[str, Any]]:
    return [{key: value for key, value in line.items() if key != "time"} for line in run.records]


def judge(soak: Soak, run: distrain.Run, unbroken: distrain.Run) -> bool:
    for kind, seconds in sorted(soak.seconds.items()):
        print(f"{kind}: {len(seconds)}, healed in {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s")
    restarts = Counter(each["reason"] for each in run.attempts[1:] if "in_place" not in each)
    print(f"restarts from a checkpoint: {restarts.total()}", *restarts, sep="\n  ")
    processes, memory, threads = zip(*soak.survivors, strict=True)
    quarter = max(len(memory) // 4, 1)
    (early_memory, late_memory), (early_threads, late_threads) = (
        (max(each[:quarter]), max(each[-quarter:])) for each in (memory, threads)
    )
    print(f"the survivor, early and late: {early_memory / 1e6:.0f} and {late_memory / 1e6:.0f} MB", end=", ")
    print(f"{early_threads} and {late_threads} threads")
    weights, expected = run.weights("latest"), unbroken.weights("latest")
    checks = {
        "the same weights": all(torch.equal(weights[name], expected[name]) for name in expected),
        "the same history": history(run) == history(unbroken) and run.events == unbroken.events,
        "one survivor throughout": len(set(processes)) == 1,
        "bounded memory": late_memory <= MAX_MEMORY * early_memory,
        "bounded threads": late_threads <= MAX_THREADS * early_threads,
    }
    for name, has_passed in checks.items():
        print(f"{name}: {'yes' if has_passed else 'NO'}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KINDS, help="these faults, in this order")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their logs")
    options = parser.parse_args()
    generator = random.Random(options.seed)
    kinds = options.only or schedule(options.faults, generator)
    steps = (len(kinds) + 2) * STEPS_PER_FAULT
    with tempfile.TemporaryDirectory(prefix="h", dir="/tmp") as scratch:  # Ray's socket paths must be short
        folder = options.keep or Path(scratch, "runs")
        folder.mkdir()
        soaked, unbroken = (config(folder.resolve() / name, steps) for name in ("soaked", "unbroken"))
        with simulated_hosts.running(Path(scratch)) as hosts:
            soak = Soak(hosts, soaked.parent, generator)
            for number, kind in enumerate(kinds):
                soak.meet(kind, number)
                print(f"{number + 1} of {len(kinds)}: {kind}, {soak.seconds[kind][-1]:.1f} s", flush=True)
            soak.finish(steps)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=3"]
        subprocess.run([*torchrun, "-m", "distrain", "train", str(unbroken)], check=True, capture_output=True)
        runs: list[Any] = [distrain.open(each.with_name("run")) for each in (soaked, unbroken)]
        sys.exit(not judge(soak, *runs))


if __name__ == "__main__":
    main()
