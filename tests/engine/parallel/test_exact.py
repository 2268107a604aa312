"""With `exact`, any workers give the same bits and history, sharded or not."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same_run, series
from layoutkit import Contrastive, Language, Terms, Wrecker, Writer, batch_of, language, plain_loop, together, use

import distrain
from distrain.engine import determinism
from distrain.engine.parallel import exact_norm

ADAM = {"use": "torch.optim:AdamW", "lr": 0.01}
MUON = {"match": "blocks.*.weight", "use": "torch.optim:Muon", "lr": 0.02}
CASES = {
    "habits": {
        "how": "noisy sometimes hooked metered hollow",
        "optimizer": ADAM,
        "ema": 0.8,
        "callbacks": [use(Writer)],
    },
    "narrow": {"how": "narrow", "optimizer": ADAM, "freeze": ["blocks.0"]},
    "autocast": {"precision": "bf16", "optimizer": ADAM | {"foreach": True, "groups": [MUON]}},
    "whole": {"kind": Contrastive, "how": "noisy", "optimizer": {"use": "torch.optim:Adafactor"}},
    "terms": {"kind": Terms, "precision": "fp16"},
    "turns": {
        "optimizer": None,
        "optimizers": {"a": ADAM | {"module": ["blocks.1", "heat"]}, "b": ADAM | {"module": ["embed", "blocks.2"]}},
        "spike": {"rule": "running_mean", "action": "skip", "rtol": 0.01},
    },
    "rollback": {"steps": 20, "batch_size": 6, "micro_batch_size": 2, "callbacks": [use(Wrecker)]},
}
LAYOUTS = {"replicas": (), "shards": ("shard=true", "recompute=true")}


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """Each case alone, and on three workers in each layout."""
    top = tmp_path_factory.mktemp("exact")
    found = {
        (name, layout): language(top / f"{name}-{layout}", exact=True, **case)
        for name, case in CASES.items()
        for layout in ("alone", *LAYOUTS)
    }
    jobs = {f"{name}-{layout}": (found[name, layout], *LAYOUTS[layout]) for name in CASES for layout in LAYOUTS}
    return found, together(3, jobs)


@pytest.mark.processes
@pytest.mark.parametrize("name", CASES)
def test_any_layout_gives_the_bits_and_history_of_one_process(projects, name):
    found, errors = projects
    alone = found[name, "alone"].train()
    for layout in LAYOUTS:
        assert errors[f"{name}-{layout}"] is None
        assert_same_run(found[name, layout].open(), alone)
        written = [
            {f.name: f.read_text() for f in found[name, each].dir.glob("outputs/*")} for each in (layout, "alone")
        ]
        assert written[0] == written[1] and bool(written[0]) == (name == "habits")
    kinds = {event["kind"] for event in alone.events}
    assert ("rollback" in kinds) == (name == "rollback") and ("alarm" in kinds) == (name == "turns")


@pytest.mark.processes
def test_a_run_moves_between_layouts_and_keeps_its_bits(tmp_path):
    settings = CASES["habits"] | {"how": "noisy sometimes", "exact": True, "steps": 9, "validate": {"every": 3}}
    moved, still = (language(tmp_path / name, **settings) for name in ("moved", "still"))
    assert together(2, {"shards": (moved, "steps=3", "shard=true"), "whole": (moved, "steps=6")}) == {
        "shards": None,
        "whole": None,
    }
    torch.testing.assert_close(moved.train().weights("latest"), still.train().weights("latest"), rtol=0, atol=0)
    assert series(moved.open()) == series(still.open())


def test_the_fold_adds_micro_batches_as_a_plain_loop_does(tmp_path):
    """Bit for bit, as a count of 1 and a rate of 1 round nothing."""

    run = language(
        tmp_path, Summed, exact=True, steps=1, clip=None, optimizer={"use": "torch.optim:SGD", "lr": 1}
    ).train()
    task = Summed()
    for start in range(0, 16, 2):
        task.loss(batch_of([start, start + 1]), None).sum.backward()
    assert run.config.micro_batch_size == 2
    assert torch.equal(run.weights("latest")["embed.weight"], task.embed.weight - task.embed.weight.grad)


class Summed(Language):
    def loss(self, batch, ctx):
        return distrain.Mean(self.embed(batch["tokens"][:, :3]).sin().sum(), len(batch["id"]) / 16)


def test_an_exact_run_equals_plain_pytorch_and_leaves_unused_parameters_alone(tmp_path):
    run = language(tmp_path, how="sometimes", exact=True, micro_batch_size=16).train()
    task, losses = plain_loop(Language("sometimes"))
    torch.testing.assert_close(run.weights("latest"), dict(task.state_dict()), rtol=0, atol=1e-5)
    assert [loss for _, loss in series(run)] == pytest.approx(losses, rel=1e-5)


class Counting(Language):
    def __init__(self, how: str = ""):
        super().__init__(how)
        self.level = 1.0

    def loss(self, batch, ctx):
        self.level *= 0.5
        errors, real, _ = self.errors(batch)
        return distrain.Mean(errors[real].sum() * (1 + self.level), real.sum())


def test_state_in_a_plain_attribute_and_a_size_that_follows_the_gpu_are_refused(tmp_path):
    with pytest.raises(distrain.InputError, match=r"exact: each forward pass changes level.*Keep it in a buffer"):
        language(tmp_path / "a", Counting, exact=True).train()
    with pytest.raises(distrain.InputError, match="micro_batch_size: `auto` cannot go with `exact`"):
        language(tmp_path / "b", exact=True, micro_batch_size="auto").train()


def test_kernels_are_deterministic_within_and_one_that_cannot_be_is_named():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        refused = pytest.raises(distrain.InputError, match="no deterministic kernel for put_")
        with refused, determinism.deterministic_kernels(torch.device("cuda")):
            assert torch.get_num_threads() == 1 and not torch.backends.cudnn.benchmark
            torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
        assert torch.get_num_threads() == 2 and not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(threads)


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=40), st.integers(1, 9))
def test_the_norm_is_right_and_the_same_however_the_values_are_cut(values, size):
    def norm(tensors):
        largest = float(exact_norm.largest_of(tensors))
        return exact_norm.norm_from(exact_norm.sum_of_squares(tensors, largest), largest)

    whole = torch.tensor(values)
    assert norm([whole]) == norm(whole.flip(0).split(size)) == pytest.approx(math.hypot(*values), rel=1e-6, abs=1e-34)
    assert math.isnan(norm([whole, torch.tensor([math.nan])])) and norm([torch.tensor([-math.inf]), whole]) == math.inf
