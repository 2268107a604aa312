"""Snapshots and the checkpoint's copy take only the memory that there is."""

import psutil
import pytest
import torch
from forks import finish
from kit import assert_same_run
from spikekit import gauge, regression, rollbacks, through_crashes, use

from distrain.checkpoint import host_memory, staging
from distrain.checkpoint.parts import Part
from distrain.engine.parallel.world import World
from distrain.engine.rollback.snapshots import Snapshots

ALONE = World(torch.device("cpu"))


def said_of_memory(run):
    return " ".join(event["message"] for event in run.events if event["kind"] == "memory")


@pytest.mark.parametrize(
    "limit, spare, said", [("RLIMIT_AS", 1.75, "no room for a snapshot"), ("RLIMIT_DATA", 2.75, "one snapshot only")]
)
@pytest.mark.processes
def test_a_process_with_a_limit_keeps_the_snapshots_that_fit_and_says_so(tmp_path, limit, spare, said):
    confined = {"task": use("Heavy"), "callbacks": [use("Confine", limit=limit, spare=spare)]}
    run = finish(gauge(tmp_path, 34, optimizer={"use": "torch.optim:SGD", "lr": 0.001}, **confined))
    assert run.status == "finished" and said in said_of_memory(run)


def test_with_room_for_one_snapshot_it_is_the_newest(monkeypatch):
    snapshots = Snapshots(ALONE)
    snapshots.add(8, Part(None, {"w": torch.full((4,), 8.0)}))
    monkeypatch.setattr(staging, "free_bytes", lambda: 0)
    snapshots.add(32, Part(None, {"w": torch.full((4,), 32.0)}))
    assert (snapshots.capacity, snapshots.steps, snapshots.own_part(32).pieces["w"][0]) == (1, [32], 32)


def test_no_snapshot_takes_the_memory_that_the_process_has_needed_before(monkeypatch):
    torch.ones(25 * 10**6)  # 100 MB, as a step's activations come and go
    monkeypatch.setattr(staging, "free_bytes", lambda: 80 * 10**6)
    snapshots = Snapshots(ALONE)
    snapshots.add(8, Part(None, {"w": torch.zeros(4)}))
    assert snapshots.steps == []


def test_an_allocation_that_fails_all_the_same_costs_only_the_snapshot(monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda: 1 << 62)
    snapshots = Snapshots(ALONE)
    snapshots.add(8, Part(None, {"w": torch.zeros(()).expand(1 << 55)}))
    assert (snapshots.capacity, snapshots.steps) == (0, [])


def test_with_no_room_for_any_copy_checkpoints_are_written_and_stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda: 0)
    run = gauge(tmp_path, 80, hurt=[55], checkpoint={"every": 10}).train()
    assert (rollbacks(run), run.weights()["harm"]) == ([(57, 50)], 0)
    assert "training waits while each checkpoint" in said_of_memory(run) and "no room for a snap" in said_of_memory(run)


def test_a_checkpoint_that_is_written_with_no_copy_resumes_exactly(tmp_path, monkeypatch):
    calm = regression(tmp_path / "calm", 16 * 7).train()
    monkeypatch.setattr(staging, "free_bytes", lambda: 0)
    hit = regression(tmp_path / "hit", 16 * 7, callbacks=[use("Crash", at=[5])], checkpoint={"every": 2})
    run = through_crashes(hit)
    monkeypatch.setattr(type(run), "events", [])
    assert_same_run(calm, run)


V1 = ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize("member, folder, limit, usage, cache", [V1, V2], ids=["version 1", "version 2"])
def test_the_limit_of_a_cgroup_above_the_process_counts_less_its_cache(
    tmp_path, monkeypatch, member, folder, limit, usage, cache
):
    for group, most in ((tmp_path / folder, 1000), (tmp_path / folder / "step", "max" if folder == "job" else 1 << 62)):
        group.mkdir(parents=True)
        (group / limit).write_text(f"{most}\n")
        (group / usage).write_text("900\n")
        (group / "memory.stat").write_text(f"anon 600\n{cache} 250\n")
    (tmp_path / "membership").write_text(f"9:name=systemd:/\n{member}\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    assert host_memory.free_bytes() == 1000 - 900 + 250


def test_the_hosts_available_memory_counts(monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=123)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    assert host_memory.free_bytes() == 123
