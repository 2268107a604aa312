"""A real hub actor fed by 1,024 simulated workers, each with one report a second and its heartbeats."""

import argparse
import statistics
import tempfile
import time

import psutil
import ray

from distrain.config.cluster import Cluster
from distrain.config.loading import load_config
from distrain.hub.messages import Mark, Pulse, Report
from distrain.metrics.totals import Totals
from distrain.progress import Counts, Position
from distrain.ray.connection import connected
from distrain.ray.hub_actor import HubActor
from distrain.ray.link import beat_seconds
from distrain.runs.owner import OwnedRun
from distrain.storage import Location

WORKERS = 1024


def report(index: int, rank: int) -> Report:
    train, timings = Totals(), Totals()
    for name in ("loss", "accuracy", "aux"):
        train.add(name, [float(rank)], [1])
    timings.add("compute_seconds", [1.0], [1])
    position = Position(step=index + 1, row=index + 1, turns={"": Counts()})
    return Report(index, rank, train, timings, mark=Mark(position, closes_window=True) if rank == 0 else None)


def feed(hub, seconds: int) -> None:
    [process] = [each for each in psutil.Process().children(recursive=True) if "HubActor" in " ".join(each.cmdline())]
    began, busy, lags, sends, memory, beats = time.monotonic(), sum(process.cpu_times()[:2]), [], [], [], 0.0
    for index in range(seconds):
        calls = []
        for rank in range(WORKERS):
            message, before = report(index, rank), time.perf_counter()
            calls.append(hub.receive.remote(message))
            sends.append(time.perf_counter() - before)
            beats += 1 / beat_seconds(WORKERS)
            while beats >= 1:
                beats -= 1
                calls.append(hub.beat.remote(1, rank, Pulse(ticks=index), []))
        ray.get(calls)
        lags.append(time.monotonic() - began - index)
        [line] = [news["line"] for news in ray.get(hub.watch.remote(0)).news if news["kind"] == "line"]
        assert line["metrics"]["loss"] == (WORKERS - 1) / 2
        memory.append(process.memory_info().rss / 1e6)
        time.sleep(max(began + index + 1 - time.monotonic(), 0))
    share = (sum(process.cpu_times()[:2]) - busy) / (time.monotonic() - began)
    print(f"each second's reports are merged {statistics.median(lags):.2f} s into it (the last at {lags[-1]:.2f} s)")
    print(f"the hub uses {share:.0%} of a core, and {memory[2]:.0f} MB after 3 s, {memory[-1]:.0f} MB at the end")
    print(f"sending a report takes a worker {statistics.median(sends) * 1e6:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20)
    settings = {"task": "none:None", "data": {"train": "none"}, "optimizer": "none:None", "batch_size": 1, "epochs": 1}
    with (
        tempfile.TemporaryDirectory() as scratch,
        connected(Cluster(), Location(scratch) / "log"),
        OwnedRun(load_config(settings | {"dir": f"{scratch}/run"}), scratch, print) as run,
    ):
        run.meet_data(10**6, {})
        hub = ray.remote(HubActor).options(max_concurrency=1000 + 8 * WORKERS).remote(WORKERS)
        ray.get(hub.begin.remote(run.attempt(WORKERS, WORKERS), b"", False))
        feed(hub, parser.parse_args().seconds)


if __name__ == "__main__":
    main()
