"""A real hub actor fed by 1,024 simulated workers, each with one report a second and its heartbeats."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil
import ray

from distrain.config.loading import load_config
from distrain.config.sections.cluster import Cluster
from distrain.hub.messages import Heartbeat, Mark, Report
from distrain.metrics.totals import Totals
from distrain.ray.cluster.connection import connected
from distrain.ray.workers.hub_actor import HubActor, start_hub
from distrain.ray.workers.outbox import Outbox
from distrain.runs.owner import OwnedRun
from distrain.schedule.plan import Extent
from distrain.schedule.progress import Counts, Position
from distrain.storage import Location

WORKERS = 1024

P = ParamSpec("P")
R = TypeVar("R")


def call(hub: Any, method: Callable[Concatenate[HubActor, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
    """A blocking call to the actor that mypy can check, as it cannot one through a handle."""
    return ray.get(getattr(hub, method.__name__).remote(*args, **kwargs))


def report(index: int, rank: int) -> Report:
    train, timings = Totals(), Totals()
    for name in ("loss", "accuracy", "aux"):
        train.add(name, [float(rank)], [1])
    timings.add("compute_seconds", [1.0], [1])
    position = Position(step=index + 1, row=index + 1, turns={"": Counts()})
    return Report(index, rank, train, timings, mark=Mark(position, closes_window=True) if rank == 0 else None)


def feed(hub: Any, seconds: int) -> None:
    """In tenths of a second. The workers' heartbeats are spread evenly, and this one process sends for them all."""
    call(hub, HubActor.poll, 0)
    children = psutil.Process().children(recursive=True)
    [process] = [each for each in children if HubActor.__name__ in " ".join(each.cmdline())]
    outboxes = [Outbox(hub, 1, rank, WORKERS) for rank in range(WORKERS)]
    beats = [box.pause * rank / WORKERS for rank, box in enumerate(outboxes)]
    began, busy = time.monotonic(), sum(process.cpu_times()[:2])
    lags: list[float] = []
    sends, memory = [], []
    for tenth in range(10 * seconds):
        for rank, box in enumerate(outboxes):
            if tenth % 10 == 0:
                message, before = report(tenth // 10, rank), time.perf_counter()
                box.send(message)
                sends.append(time.perf_counter() - before)
            if beats[rank] <= tenth / 10:
                beats[rank] += box.pause
                box.beat(Heartbeat(ticks=tenth), [])
        events = call(hub, HubActor.poll, 0).events
        for line in (event["line"] for event in events if event["kind"] == "line"):
            assert line["metrics"]["loss"] == (WORKERS - 1) / 2 and line["step"] == len(lags) + 1
            lags.append(time.monotonic() - began - len(lags))
        memory.append(process.memory_info().rss / 1e6)
        time.sleep(max(began + (tenth + 1) / 10 - time.monotonic(), 0))
    share = (sum(process.cpu_times()[:2]) - busy) / (time.monotonic() - began)
    quarters = [f"{memory[len(memory) * part // 4 - 1]:.0f}" for part in (1, 2, 3, 4)]
    first, last = statistics.median(lags[:10]), statistics.median(lags[-10:])
    print(f"hub: {len(lags)} seconds' reports merged; the first ten {first:.1f} s late, the last ten {last:.1f} s")
    print(f"  it uses {share:.0%} of a core, and at each quarter of the time {', '.join(quarters)} MB")
    print(f"  sending a report takes a worker {statistics.median(sends) * 1e6:.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300)
    settings = {"task": "none:None", "data": {"train": "none"}, "optimizer": "none:None", "batch_size": 1, "epochs": 1}
    with (
        tempfile.TemporaryDirectory() as scratch,
        connected(Cluster(), Location(scratch) / "log"),
        OwnedRun(load_config(settings | {"dir": f"{scratch}/run"}), scratch, print) as run,
    ):
        run.meet_data(Extent(10**6), {})
        hub = start_hub(WORKERS)
        call(hub, HubActor.open, run.attempt(WORKERS, WORKERS), False)
        call(hub, HubActor.begin, 1, WORKERS)
        feed(hub, parser.parse_args().seconds)


if __name__ == "__main__":
    main()
