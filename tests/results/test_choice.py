"""`which` and `average`: any kept checkpoint, or the mean of the best."""

import math
from fractions import Fraction

import pytest
import torch
from forks import launch
from kit import Project
from safetensors.torch import load_file

import distrain
from distrain.checkpoint import averaging
from distrain.checkpoint.encoding import is_dense
from distrain.checkpoint.lazy import ResidentTensor, read_all
from distrain.checkpoint.serialization import pack_late_buffer, unpack
from distrain.runs import exploit
from distrain.storage import Location
from distrain.trees import map_tensors

TASK = """
import torch, distrain

class Climb(distrain.Task):
    '''`w` is the number of steps taken. Validation gives the score of that step, and `w` itself.'''

    def __init__(self, scores):
        super().__init__()
        self.scores, self.w = scores, torch.nn.Parameter(torch.zeros(()))
        self.tied = self.w
        self.frozen = torch.nn.Parameter(torch.randn(99, dtype=torch.float64), requires_grad=False)
        self.norm = torch.nn.BatchNorm1d(1, affine=False)

    def loss(self, batch, ctx):
        if self.training:
            self.norm(torch.tensor([[0.0], [float(ctx.step)]]))
            return -self.w
        return {"loss": torch.tensor(float(self.scores[ctx.step])), "w": self.w}
"""


def climb(folder, scores=(5, 1, 4, 6, 2, 3, 9), **config):
    settings = {
        "task": {"use": "climb.py:Climb", "scores": list(scores)},
        "data": {"train": "t.parquet", "valid": "t.parquet"},
        "steps": len(scores),
        "batch_size": 2,
        "optimizer": {"use": "torch.optim:SGD", "lr": 1.0},
        "validate": {"every": 1},
        "checkpoint": {"keep": 1, "keep_best": 3},
    }
    project = Project(folder, **settings | config).table(v=[1, 2])
    (project.folder / "climb.py").write_text(TASK)
    return project


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return climb(tmp_path_factory.mktemp("climb")).train()


def test_each_way_to_use_weights_takes_a_step_or_an_average(run, tmp_path):
    for number, (choice, w) in enumerate([({}, 2), ({"which": 5}, 5), ({"average": 1}, 2), ({"average": 2}, 3.5)]):
        run.export(out := tmp_path / str(number), **choice)
        found = [run.weights(**choice)["w"], run.task(**choice).w, load_file(out)["w"], load_file(out)["tied"]]
        assert [each.item() for each in found] == [w] * 4
    assert distrain.evaluate(run.dir, which=6) == {"loss": 3, "w": 6}
    assert distrain.evaluate(run.dir, average=2) == {"loss": 1, "w": 3.5}


def test_an_average_has_the_mean_of_statistics_and_the_best_ones_counters_and_frozen_bits(run):
    averaged, parts = run.weights(average=3), [run.weights(step) for step in (2, 5, 6)]
    means = torch.stack([each["norm.running_mean"] for each in parts]).double().mean(0)
    assert torch.equal(averaged["norm.running_mean"], means.float())
    assert averaged["norm.num_batches_tracked"] == 2 and averaged["norm.num_batches_tracked"].dtype == torch.int64
    assert torch.equal(averaged["frozen"], parts[0]["frozen"])
    assert not torch.equal(sum(each["frozen"] for each in parts) / 3, parts[0]["frozen"])  # as a plain mean would be


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"which": 3}, "keeps no checkpoint of step 3; it has steps 2, 5, 6, 7"),
        ({"which": "worst"}, "best, latest and the step"),
        ({"which": True}, "best, latest and the step"),
        ({"average": 0}, "at least 1"),
        ({"average": 2.0}, "the number of checkpoints"),
        ({"average": 2, "which": "latest"}, "leave one out"),
        (
            {"average": 4},
            "no checkpoint of step 3, .*; average 3, or .*keep_best=4",
        ),  # step 7 is kept, and is the worst
        ({"average": 8}, "only 7 of the validations"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(run, choice, message):
    with pytest.raises(distrain.InputError, match=message):
        run.weights(**choice)


def test_checkpoints_from_before_and_after_pbt_replaced_the_weights_are_not_averaged(run, tmp_path):
    project = climb(tmp_path, scores=(5, 1, 4, 6, 2, 3, 0.5), steps=6)
    project.train()
    exploit.adopt(Location(str(project.dir)), run.checkpoint(6), "goes on from another trial")
    assert project.open().weights(average=2)["w"] == 3.5
    with pytest.raises(distrain.InputError, match="not of one model"):
        project.train("steps=7").weights(average=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
def test_a_mean_is_the_exact_one_rounded(dtype, monkeypatch):
    monkeypatch.setattr(averaging, "_VALUES_AT_ONCE", 7)
    tensors = list((torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0)) * 50).to(dtype).transpose(1, 2))
    before = [each.double() for each in tensors]
    exact = [
        float(sum(map(Fraction, values)) / 5)
        for values in zip(*(each.flatten().tolist() for each in before), strict=True)
    ]
    found = averaging.MeanTensor([ResidentTensor(each) for each in tensors]).read()
    assert found.dtype == dtype
    assert torch.equal(found.double(), torch.tensor(exact, dtype=torch.float64).to(dtype).double().view(6, 4))
    assert all(torch.equal(each.double(), was) for each, was in zip(tensors, before, strict=True))


def test_what_has_no_mean_is_the_best_checkpoints():
    def weights(n):
        return {
            "mask": torch.tensor([-math.inf, -0.0, n]),
            "half": torch.tensor(60000.0 + 64 * n, dtype=torch.float16),
            "empty": torch.zeros(0, 3),
            "complex": torch.tensor(n * 1j),
            "late": pack_late_buffer(torch.tensor(float(n))),
            "grown": torch.ones(n),
            "sparse": torch.tensor([float(n)]).to_sparse(),
            "net._extra_state": torch.tensor(float(n)),
            "note": {"step": n},
            f"only {n}": torch.tensor(float(n)),
        }

    lazy = [map_tensors(weights(n), lambda each: ResidentTensor(each) if is_dense(each) else each) for n in (1, 3)]
    found = unpack(read_all(averaging.averaged(lazy)))
    means = {name: weights(2)[name] for name in ("mask", "half", "complex", "late")}
    torch.testing.assert_close(found, unpack(weights(1) | means), rtol=0, atol=0)
    assert found["mask"][1].signbit()


@pytest.mark.processes
def test_the_commands_take_the_choice_on_any_workers_and_leave_nothing_behind(run, tmp_path):
    project, before = Project(tmp_path), sorted(Location(run.dir).names())
    done = launch(project, words=["eval", run.dir, "--average", "2"], ranks=2)
    assert done.wait() == [0, 0] and "w  3.5" in done.output, done.output
    assert sorted(Location(run.dir).names()) == before
    done = launch(project, words=["export", run.dir, str(tmp_path / "w"), "--average", "3"])
    assert done.wait() == [0] and "wrote the average of steps 2, 5 and 6 to" in done.output, done.output
