import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrain.checkpoint import store
from distrain.checkpoint.manifest import Saved
from distrain.checkpoint.store import Checkpoint
from distrain.config.loading import load_config
from distrain.hub.hub import Hub
from distrain.hub.messages import WAITING, Heartbeat, Mark, Report
from distrain.hub.watchdog import Watchdog
from distrain.metrics.totals import Totals
from distrain.ray.workers.hub_actor import HubActor
from distrain.ray.workers.outbox import Outbox
from distrain.results.run import open_run
from distrain.runs.owner import OwnedRun
from distrain.schedule.plan import Extent
from distrain.schedule.progress import Counts, Position
from distrain.storage import Location


@pytest.fixture
def run(tmp_path):
    settings = {"task": "t.py:T", "data": {"train": "t", "valid": "v"}, "optimizer": "torch.optim:SGD"}
    config = load_config(settings | {"batch_size": 2, "epochs": 1, "dir": tmp_path / "out"})
    with OwnedRun(config, str(tmp_path), print) as run:
        run.meet_data(Extent(10), {})
        yield run


def totals(**pairs):
    found = Totals()
    for name, (total, count) in pairs.items():
        found.add(name, [total], [count])
    return found


def report(index, rank, train, valid=None, memory=0, **what):
    mark = Mark(Position(step=index + 1, row=2 * index + 2, turns={"": Counts()}), **what) if rank == 0 else None
    return Report(index, rank, train, Totals(), memory, valid, mark)


class Handle:
    """Calls the actor's class as Ray would, each call in a thread, and counts the calls."""

    def __init__(self, actor, threads):
        self.actor, self.threads, self.calls = actor, threads, 0

    def __getattr__(self, method):
        self.calls += 1
        return SimpleNamespace(remote=partial(self.threads.submit, getattr(self.actor, method)))


def test_a_large_groups_reports_ride_on_its_heartbeats_and_none_is_lost(run):
    workers, actor = 40, HubActor()
    actor.open(run.attempt(workers, workers), steered=False)
    actor.begin(1, workers)
    with ThreadPoolExecutor(workers) as threads:
        hub = Handle(actor, threads)
        boxes = [Outbox(hub, 1, rank, workers) for rank in range(workers)]
        for index, (rank, box) in itertools.product(range(3), enumerate(boxes)):
            box.send(report(index, rank, totals(loss=(rank + index, 1)), closes_window=True))
        assert hub.calls == 0
        assert not any(box.beat(Heartbeat(), [])[0].result().halt for box in boxes[::2])
        asked = [box.ask(report(3, rank, Totals(), {None: totals(loss=(rank, 2))})) for rank, box in enumerate(boxes)]
        assert {answer.result(60).value for answer in asked} == {19.5 / 2} and hub.calls == 20 + 40
    assert actor.finish(None) is None
    assert [line["metrics"]["loss"] for line in open_run(run.folder).records] == [19.5, 20.5, 21.5, 19.5 / 2]


def test_reports_in_any_order_and_with_different_keys_give_the_same_history(run):
    reports = [
        report(0, 0, totals(a=(1, 1), b=(10, 1)), memory=2e9, closes_window=True),
        report(0, 1, totals(c=(7, 1), a=(3, 1)), memory=3e9),
        report(1, 0, totals(a=(4, 1)), closes_window=True, closes_epoch=True),
        report(1, 1, totals(a=(0, 3))),
    ]
    for order in itertools.permutations(reports):
        hub = Hub(run.attempt(2, 2), lambda event: None)
        for each in order:
            hub.receive(each)
        hub.close()
        lines = open_run(run.folder).records
        whole = {"a": 8 / 6, "b": 10, "c": 7}
        assert [line["metrics"] for line in lines] == [{"a": 2, "b": 10, "c": 7}, {"a": 1}, whole]
        assert [line["time"].get("gpu_memory_gb") for line in lines] == [3, None, 3]


def test_a_mean_with_no_weight_is_null_and_warns_once(run):
    events = []
    hub = Hub(run.attempt(1, 1), events.append)
    for index in range(2):
        hub.receive(report(index, 0, totals(a=(0, 0)), closes_window=True))
    assert [line["metrics"] for line in open_run(run.folder).records] == [{"a": None}] * 2
    assert [each["kind"] for each in events].count("warning") == 1


def test_a_checkpoint_is_committed_only_with_every_workers_history(run):
    hub = Hub(run.attempt(2, 2), lambda event: None)
    hub.receive(report(0, 0, totals(a=(1, 1)), saves=True))
    hub.saved(Saved(0, "step-1", {}))
    assert not store.committed(run.folder)
    hub.receive(report(0, 1, totals(a=(2, 1))))
    [saved] = store.committed(run.folder)
    assert Totals.from_state_dict(saved.manifest.hub.window["train"]).means() == {"a": 1.5}


@pytest.mark.parametrize("alone", [False, True])
def test_checkpoints_are_committed_in_order_with_all_their_files_unless_worker_0_is_left_alone(run, alone):
    hub = Hub(run.attempt(2, 2), lambda event: None)
    hub.receive(report(0, 0, Totals(), saves=True))
    hub.receive(report(0, 1, Totals()))
    hub.receive(report(1, 0, Totals(), saves=True, alone=alone))
    if not alone:
        hub.receive(report(1, 1, Totals()))
    hub.saved(Saved(0, "step-1", {}, 0, writers=(0, 1)))
    hub.saved(Saved(1, "step-2", {}, 0, writers=(0,)))
    assert [each.step for each in store.committed(run.folder)] == ([2] if alone else [])
    hub.saved(Saved(0, "step-1", {}, 1, writers=(0, 1)))
    assert [each.step for each in store.committed(run.folder)] == ([2] if alone else [1, 2]) and not hub.failure


@given(st.lists(st.none() | st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 3), st.integers(1, 3))
def test_retention_keeps_just_the_newest_and_the_best(values, keep, keep_best):
    kept = []
    for step, value in enumerate(values):
        kept.append(Checkpoint(step, value, Location(f"/{step}"), {}))
        kept = [each for each in kept if each not in store.surplus(kept, keep, keep_best, "max")]
    best = sorted((-value, step) for step, value in enumerate(values) if value is not None)[:keep_best]
    assert {each.step for each in kept} == {*range(len(values))[-keep:], *(step for _, step in best)}


def test_the_watchdog_waits_for_the_first_step_and_then_names_the_culprit():
    dog = Watchdog(10, 2)
    dog.beat(0, 0, "starting", 0)
    assert not dog.culprits(1000)
    for now in (1000, 1009):
        dog.beat(0, 5, WAITING, now)
        dog.beat(1, 5, "loading data", now)
    assert not dog.culprits(1009)
    assert dog.culprits(1011) == {1: "loading data"}
    dog.beat(1, 5, WAITING, 1020)
    assert dog.culprits(1020) == {0: "in a call that holds the GIL"}
    dog.excuse(1020)
    assert not dog.culprits(1021)


def test_a_worker_that_was_never_heard_from_is_the_culprit():
    dog = Watchdog(10, 2)
    for now in (0, 11):
        dog.beat(0, 1, WAITING, now)
    assert dog.culprits(11) == {1: "in a call that holds the GIL"}
