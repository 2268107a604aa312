"""Three workers write, check and hold the state together, sharded or not. One launch trains every case."""

import errno
import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpointkit import (
    STORED_IN_DOUBT,
    adapted,
    assert_ended_as_if_unbroken,
    copy_of_stored,
    flip,
    frozen_folders,
    own,
)
from forks import launch
from safetensors.torch import load_file
from spikekit import assert_equal, rollbacks, use, witnessed

import distrain
from distrain.checkpoint import latest_valid, parts, store
from distrain.engine.rollback.snapshots import Snapshots
from distrain.storage import Location

pytestmark = pytest.mark.processes
LAYOUTS = ["whole", "sharded"]
RANKS = range(3)


def share_even_what_is_small():
    parts.MIN_SHARE_BYTES, latest_valid.LARGE_BYTES = 1, 0


def note(top, what, text):
    with open(top / f"{what}.{os.environ['RANK']}", "a") as file:
        print(text, file=file)


def notes(top, what):
    return [(top / f"{what}.{rank}").read_text().split() for rank in RANKS]


def train_the_cases(tops):
    share_even_what_is_small()
    for top in tops:
        with pytest.MonkeyPatch.context() as patch:
            train_the_cases_in(top, patch)


def train_the_cases_in(top, patch):
    def train(name, *overrides):
        distrain.train(top / name / "run.yaml", overrides)

    add, sha256, replace = Snapshots.add, Location.sha256, os.replace

    def noting_add(snapshots, step, part):
        note(top, "held", sum(piece.nbytes for piece in part.pieces.values()))
        add(snapshots, step, part)

    def full_on_worker_2(source, target):
        if "step-3/training.worker-2" in target:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    for name in STORED_IN_DOUBT:
        distrain.resume(top / name / "run", {"shard": top.name.startswith("sharded")})
    train("calm")
    train("damaged", "steps=3")
    if dist.get_rank() == 0:
        flip(top / "damaged/out/checkpoints/step-3/training.worker-1.safetensors")
    patch.setattr(Location, "sha256", lambda file: (note(top, "checked", file), sha256(file))[1])
    train("damaged")
    patch.setattr(Location, "sha256", sha256)
    train("futile")
    patch.setattr(Snapshots, "add", noting_add)
    train("hurt")
    patch.setattr(os, "replace", full_on_worker_2)
    with pytest.raises(distrain.RunFailed, match="cannot write the checkpoint of step 3"):
        train("full")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    found = {}
    for layout in LAYOUTS:
        top = tmp_path_factory.mktemp(layout)

        def case(name, steps, *callbacks, top=top, layout=layout, **config):
            settings = {"callbacks": list(callbacks), "shard": layout == "sharded", "micro_batch_size": 4}
            return adapted(top / name, steps, **settings | config)

        usual = {"ema": 0.5, "checkpoint": {"every": 1, "keep": 3}}
        hurt = (use("Hurt", at=[10]), own("WholeWitness", at=[8, 11]))
        found[layout] = {
            "top": top,
            "calm": case("calm", 4, own("KeepsFirst"), own("WholeWitness", at=[4]), **usual),
            "damaged": case("damaged", 4, own("KeepsFirst"), **usual),
            "full": case("full", 4, **usual),
            "hurt": case("hurt", 11, *hurt, checkpoint={"every": 10}),
            "futile": case("futile", 11, own("Penalise", at=10), own("WholeWitness", at=[11])),
        }
        found[layout]["stored"] = [copy_of_stored(name, top) for name in STORED_IN_DOUBT]
    first = found[LAYOUTS[0]]["calm"]
    started = launch(
        first, ranks=3, before=functools.partial(train_the_cases, [each["top"] for each in found.values()])
    )
    assert started.wait() == [0, 0, 0], started.output
    return {layout: cases | {"said": started.output} for layout, cases in found.items()}


@pytest.fixture(params=LAYOUTS)
def cases(request, launched):
    return launched[request.param]


def test_each_worker_writes_its_share_and_one_process_reads_it_all(cases):
    project = cases["calm"]
    run, seen = project.open(), witnessed(project, 4)
    [frozen] = frozen_folders(top := project.dir / "checkpoints")
    shares = [load_file(top / frozen / f"weights.worker-{rank}.safetensors")["base.weight"] for rank in RANKS]
    assert [len(share) for share in shares] == [25_000] * 3
    assert_equal(torch.cat(shares), seen["weights"]["base.weight"])
    assert {f"{part}.worker-{rank}.safetensors" for part in ("weights", "training") for rank in RANKS} < {
        file.name for file in Path(run.latest.path).iterdir()
    }
    training = run.latest.load(store.TRAINING)
    trained, moments = training["average"]["trained"], training["turns"][""]["stepper"]["optimizer"]["state"]
    assert_equal(trained, {name: seen["weights"][name] for name in trained})
    assert_equal(moments, dict(zip(trained, seen["moments"].values(), strict=True)))


def test_the_workers_share_the_checking_and_pass_over_a_damaged_piece_by_name(cases):
    run, checked = cases["damaged"].open(), notes(cases["top"], "checked")
    assert f"{run.dir}/checkpoints/step-3: training.worker-1.safetensors does not match" in cases["said"]
    assert [attempt["step"] for attempt in run.attempts] == [0, 2]
    assert_equal(run.weights("latest"), cases["calm"].open().weights("latest"))
    own_files = [file for files in checked for file in files if "step-2/" in file]
    assert all(checked) and len(own_files) == len(set(own_files)) == 8


def test_a_rollback_joins_the_workers_shares_of_a_snapshot(cases):
    project, held = cases["hurt"], [int(sizes[-1]) for sizes in notes(cases["top"], "held")]
    assert rollbacks(project.open()) == [(11, 8)]
    for rank in RANKS:
        assert_equal(witnessed(project, 11, rank), witnessed(project, 8))
    assert min(held) > 0 and max(held) < 0.6 * sum(held) and sum(held) < 1000  # 68 numbers, with two moments each


def test_a_rollback_that_does_not_help_is_undone(cases, tmp_path):
    project, plain = cases["futile"], adapted(tmp_path, 11, callbacks=[own("WholeWitness", at=[11])])
    assert not rollbacks(project.open()) and "the loss itself has changed" in str(project.open().events)
    plain.train()
    for rank in RANKS:
        torch.testing.assert_close(witnessed(project, 11, rank), witnessed(plain, 11))


def test_stored_runs_of_either_format_go_on_and_take_their_way_back(cases):
    for folder in cases["stored"]:
        assert_ended_as_if_unbroken(distrain.open(folder))


def test_the_way_back_in_three_workers_checkpoint_serves_one(cases, tmp_path):
    project = cases["hurt"]
    flip(shutil.copytree(project.dir, tmp_path / "out") / "checkpoints/step-11/manifest.json")
    assert [attempt["step"] for attempt in project.train(f"dir={tmp_path}/out").attempts] == [0, 10]
    assert_equal(torch.load(tmp_path / "out.11.0.pt"), witnessed(project, 8))


def test_one_worker_that_cannot_write_stops_the_run_and_leaves_no_part_of_that_checkpoint(cases):
    project = cases["full"]
    assert project.open().status == "failed" and os.strerror(errno.ENOSPC) in project.open().error
    assert sorted(each.name for each in project.dir.glob("checkpoints/step-*")) == ["step-1", "step-2"]
    assert project.train().step == 4
