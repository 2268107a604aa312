"""A fused Adam updates before the host has judged the step. The oracle is the plain Adam, which waits for it."""

import math

import numpy as np
import pytest
import torch
from forks import finish
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same_run
from spikekit import reading, regression, rollbacks, through_crashes, use

from distrain.config.sections.spike import Spike
from distrain.engine.optim.fused_step import FusedStep
from distrain.spikes.guard import Guard

GPUS = [0, pytest.param(1, marks=pytest.mark.cuda)]


def spoil(x, y):
    x[16 * 40] = math.nan
    y[16 * 45] = 300
    y[16 * 54 : 16 * 57] = -99


def upset(folder, gpus, fused, crash=()):
    """A NaN, a lone spike, a burst and wrecked weights, with a clip that only some steps reach."""
    optimizer = {"use": "torch.optim:AdamW", "lr": {"cosine": [0.01, 0.001]}, "fused": fused}
    callbacks = [use("Hurt", at=[70]), use("Crash", at=list(crash))]
    settings = {"spike": {"snapshot_every": 20}, "checkpoint": {"every": 10}, "cluster": {"workers": 0, "gpus": gpus}}
    settings |= {"clip": 0.4, "micro_batch_size": 5, "log": {"every": 1}}
    return regression(folder, 16 * 100, spoil, optimizer=optimizer, callbacks=callbacks, **settings)


def actions(run):
    return [(event["step"], event.get("action", event["kind"])) for event in run.events]


@pytest.mark.parametrize("gpus", GPUS)
def test_it_trains_as_plain_adam_does_through_every_rung_and_resumes_exactly(tmp_path, monkeypatch, gpus):
    vetoes, update = [], FusedStep.update
    monkeypatch.setattr(FusedStep, "update", lambda self, *pair: (vetoes.append(pair[1]), update(self, *pair)))
    plain = upset(tmp_path / "plain", gpus, False).train()
    assert not vetoes
    early = upset(tmp_path / "early", gpus, True).train()
    assert len(vetoes) > 40 and sum(vetoes) >= early.skipped > 3
    assert actions(early) == actions(plain) and (46, "clip") in actions(early) and rollbacks(early) == [(72, 60)]
    norms = [line["metrics"]["grad_norm"] for line in early.records[58:69]]
    assert min(norms) < 0.4 < max(norms)
    torch.testing.assert_close(early.weights("latest"), plain.weights("latest"), rtol=0, atol=1e-5)
    assert_same_run(early, through_crashes(upset(tmp_path / "crashed", gpus, True, crash=[53, 95]), 2))


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), *(pytest.param(1, n, marks=pytest.mark.cuda(n)) for n in (1, 2))])
@pytest.mark.processes
def test_it_does_so_under_ddp(tmp_path, gpus, ranks):
    plain, early = upset(tmp_path / "plain", 0, False).train(), finish(upset(tmp_path / "b", gpus, True), ranks=ranks)
    assert actions(early) == actions(plain)
    torch.testing.assert_close(early.weights("latest"), plain.weights("latest"), rtol=0, atol=1e-4)


@given(st.integers(0, 99), st.sampled_from([0, 5]), st.floats(), st.floats(min_value=0) | st.just(math.nan))
def test_the_device_never_lets_pass_what_the_guard_would_not(seed, shift, loss, norm):
    def calm_guard():
        guard = Guard(Spike())
        for step, (each, other) in enumerate(np.random.default_rng(seed).uniform(1, 2, (40, 2)).tolist()):
            guard.judge(step, reading(each - shift, other))
        return guard

    limits = calm_guard().calm_limits(40, 1)
    near = [(limits[0] + side, 1) for side in (-1e-6, 1e-12)] + [(-9, limits[1] + side) for side in (-1e-6, 1e-12)]
    cases = [(loss, norm), (loss, 1), (-9, norm), *near]
    vetoes = [FusedStep(None, *limits, 1).judge(*torch.tensor([*case, 4], dtype=torch.float64))[1] for case in cases]
    assert all(
        veto or not calm_guard().judge(40, reading(*case)).alarm for case, veto in zip(cases, vetoes, strict=True)
    )
    assert vetoes[3:] == [0, 1, 0, 1]
