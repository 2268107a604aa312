"""The model, the group and the job have lifetimes of their own."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from forks import finish
from kit import Project, assert_same_run, fragile, series

import distrain
from distrain.engine import job
from distrain.engine.parallel.world import World
from distrain.launch import in_process


def test_evaluation_builds_no_optimizer_and_gives_the_runs_own_validation(tmp_path, monkeypatch):
    run = fragile(tmp_path, epochs=1, ema=0.9).train()
    [validated] = [line["metrics"] for line in run.records if line["phase"] == "valid"]
    monkeypatch.setattr(torch.optim.AdamW, "__init__", lambda *_, **__: pytest.fail("an optimizer was built"))
    assert distrain.evaluate(run.dir) == validated


def test_a_model_outlives_its_process_group_and_trains_on_in_another(tmp_path, monkeypatch):
    unbroken = fragile(tmp_path / "unbroken", epochs=2).train()
    states, worlds = [], []

    def prepare_in_new_group(attempt, world, link):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        worlds.append(weakref.ref(world := World(world.device, joined=True)))
        return job.prepare_job(attempt, world, link)

    def build_once(*arguments, build=job.TrainState):
        if not states:
            states.append(build(*arguments))
        return states[0]

    monkeypatch.setattr(in_process, "prepare_job", prepare_in_new_group)
    monkeypatch.setattr(job, "TrainState", build_once)
    project = fragile(tmp_path / "regrouped", epochs=2)
    for halts in (True, False):
        monkeypatch.setattr(in_process.HostLink, "halt", halts)
        try:
            run = project.train()
        except distrain.Interrupted:
            assert project.open().step == 1
        finally:
            gc.collect()
            dist.destroy_process_group()
        assert worlds[-1]() is None
    assert len(worlds) == 2
    assert_same_run(run, unbroken)


def vocabulary_rows(name, known=[]):  # noqa: B006
    known.append(name)
    return [{"v": float(known[0] == "train")}] * 2


@pytest.mark.processes
def test_every_worker_builds_its_training_data_before_its_validation_data(tmp_path):
    data = {name: {"use": "test_job:vocabulary_rows", "name": name} for name in ("train", "valid")}
    run = finish(Project(tmp_path, task="samples.py:Level", data=data, epochs=1, batch_size=2), ranks=2)
    assert series(run) == [(1, 1)]
