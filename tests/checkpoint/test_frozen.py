"""Frozen weights are stored once for a run and stay out of snapshots, unless they turn out to change."""

import shutil

import pytest
import torch
from checkpoint_tasks import Adapted
from checkpointkit import adapted, flip, frozen_folders, own
from kit import assert_same_run
from spikekit import assert_equal, rollbacks, through_crashes, use, witnessed

import distrain
from distrain.checkpoint import store
from distrain.engine.frozen_weights import FrozenWeights
from distrain.engine.parallel.world import World
from distrain.engine.rollback.snapshots import Snapshots
from distrain.runs import exploit
from distrain.storage import Location
from distrain.sweeps.donors import Donors

BASE_BYTES = 75_000 * 4 * 4
EACH_STEP = {"every": 1, "keep": 99}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    project = adapted(tmp_path_factory.mktemp("calm"), 4, checkpoint=EACH_STEP, ema=0.5)
    project.train()
    return project


def test_a_run_stores_its_base_once_through_restarts_and_moves(tmp_path, calm):
    adapted(tmp_path / "old", 4, checkpoint=EACH_STEP, ema=0.5).train("steps=2")
    (tmp_path / "old").rename(tmp_path / "new")
    run = distrain.resume(tmp_path / "new/out", ["steps=4"])
    assert_equal(run.weights("latest"), calm.open().weights("latest"))
    assert len(run.checkpoints) == 4 and BASE_BYTES < size_of(tmp_path / "new/out") < 1.1 * BASE_BYTES


def test_a_run_from_anothers_checkpoint_does_not_need_that_run(tmp_path, calm):
    source = shutil.copytree(calm.dir, tmp_path / "source")
    (link := tmp_path / "best").symlink_to(source / "checkpoints/step-4")
    run = adapted(tmp_path / "next", 1, init_from=str(link), seed=9).train()
    shutil.rmtree(source)
    assert_equal(run.weights()["base.weight"], calm.open().weights()["base.weight"])


def test_a_branch_stores_the_base_itself_and_once(tmp_path, calm):
    trunk = shutil.copytree(calm.dir, tmp_path / "trunk")
    branch = calm.train(f"dir={tmp_path}/branch", f"branch_from={trunk}/checkpoints/step-2")
    shutil.rmtree(trunk)
    assert_equal(branch.weights("latest"), calm.open().weights("latest"))
    assert size_of(tmp_path / "branch") < 1.1 * BASE_BYTES


def test_a_base_that_is_damaged_or_left_behind_is_named(tmp_path, calm):
    alone = shutil.copytree(calm.dir / "checkpoints/step-4", tmp_path / "step-4")
    with pytest.raises(distrain.InputError, match=r"frozen-\w+/weights.* is missing; its frozen weights belong beside"):
        adapted(tmp_path / "next", 1, init_from=str(alone)).train()
    copy = shutil.copytree(calm.folder, tmp_path / "copy")
    flip(next(copy.glob("out/checkpoints/frozen-*/*")))
    with pytest.raises(distrain.InputError, match=r"no usable checkpoint left\n.*frozen-.* does not match"):
        distrain.resume(copy / "out")
    assert len(distrain.open(copy / "out").checkpoints) == 4  # so restoring that one file is enough


def test_a_base_that_a_callback_changes_is_saved_as_it_then_is_and_the_old_one_goes(tmp_path):
    def project(name, *more):
        callbacks = [own("ChangeBase", at=[2], by=-1.0), *more]
        return adapted(tmp_path / name, 6, checkpoint={"every": 1, "keep": 2}, callbacks=callbacks)

    unbroken, hit = project("a"), project("b", use("Crash", at=[4]))
    first = unbroken.train("steps=1").weights()["base.weight"]
    assert len(frozen_folders(unbroken.dir / "checkpoints")) == 1
    hit.train("steps=1")
    assert_same_run(unbroken.train(), run := through_crashes(hit))
    assert_equal(run.weights()["base.weight"], -first)
    assert not frozen_folders(hit.dir / "checkpoints")


@pytest.mark.parametrize(
    "callbacks, every, in_snapshots",
    [
        ([use("Hurt", at=[11])], 1000, False),
        ([use("Hurt", at=[11]), own("ChangeBase", at=list(range(14)), by=0.999)], 1000, True),
        ([own("ChangeBase", at=[11], by=float("nan"))], 10, False),
    ],
    ids=["a base that stays", "a teacher", "a stored base that is damaged"],
)
def test_a_rollback_restores_frozen_weights_too(tmp_path, monkeypatch, callbacks, every, in_snapshots):
    held, add = [], Snapshots.add
    monkeypatch.setattr(Snapshots, "add", lambda *call: (held.append(set(call[2].pieces)), add(*call)))
    callbacks = [use("Witness", at=[12, 13]), *callbacks, use("Witness", at=[8])]
    project = adapted(tmp_path, 14, callbacks=callbacks, checkpoint={"every": every})
    [(step, to)] = rollbacks(project.train())
    assert to == 8 and {"weights/base.weight" in names for names in held} == {in_snapshots}
    assert_equal(witnessed(project, step), witnessed(project, 8))


def changes_in_place(weight):
    yield weight.neg_
    yield weight[:, 1].neg_
    yield lambda: weight.copy_(weight.flip(0))
    yield lambda: weight.copy_(weight.flip(1))
    yield lambda: weight.view(-1)[: 1 << 18].copy_(weight.view(-1)[: 1 << 18].view(2, -1).flip(0).flatten())
    yield lambda: weight.view(-1).view(torch.int16)[-1:].add_(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype, rows", [(torch.float32, 75_000), (torch.bfloat16, 175_001)])
def test_no_change_of_a_frozen_weight_goes_unseen(dtype, rows, device):
    weights = {"w": torch.randn(rows, 5, dtype=dtype, device=device), "other": torch.ones(2)}
    world = World(weights["w"].device)
    for change in changes_in_place(weights["w"]):
        (frozen := FrozenWeights()).watch(weights)
        assert list(frozen.refresh(weights, world)) == ["w", "other"]
        change()
        assert list(frozen.refresh(weights, world)) == ["other"]


def test_a_trial_that_takes_anothers_checkpoint_gets_its_base_and_keeps_its_own_while_it_needs_it(tmp_path, calm):
    donor = shutil.copytree(calm.dir, tmp_path / "donor")
    donors, project = Donors(Location(str(tmp_path))), adapted(tmp_path / "trial", 4, ema=0.5, seed=9)
    mine, folder = project.train("steps=2"), Location(str(project.dir))
    my_weights = mine.weights()
    pointer = [donors.offer("000", Location(str(donor))) for _ in range(5)][-1]
    shutil.rmtree(donor)
    assert len(frozen_folders(tmp_path / "donors/000")) == 1
    exploit.put_aside(folder, mine.latest, {})
    exploit.adopt(folder, donors.find(pointer), "")
    donors.clear()
    store.remove(mine.latest.folder)
    store.remove_unused_frozen(folder / "checkpoints")
    assert_equal(exploit.set_aside(folder)[0].load(store.WEIGHTS), my_weights)
    exploit.prune_aside(folder, 1, "min")
    assert frozen_folders(project.dir / "checkpoints") == frozen_folders(calm.dir / "checkpoints")
    assert_equal(project.open().task("latest", use=Adapted).state_dict(), calm.open().task("latest").state_dict())
