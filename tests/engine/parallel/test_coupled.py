"""Losses that couple rows, and tasks that call collectives, equal plain PyTorch on whole batches."""

import pytest
import torch
from kit import series
from layoutkit import (
    VALID_ROWS,
    Contrastive,
    Language,
    Talkative,
    TalkativeContrastive,
    Terms,
    batch_of,
    language,
    mean_of,
    plain_loop,
    together,
)

import distrain

# With 3 rows a micro-batch, the steps have 6, 6 and 1 of them; with 4, they have 4, 4 and 1.
CASES = {
    "whole": (Contrastive, 3),
    "terms": (Terms, 4),
    "talkative": (Talkative, 4),
    "talkative whole": (TalkativeContrastive, 4),
}
LAYOUTS = {"replicas": (), "shards": ("shard=true",)}


def assert_plain(run, kind, batch_size=16):
    task, losses = plain_loop(kind("plain"))
    torch.testing.assert_close(run.weights("latest"), dict(task.state_dict()), rtol=0, atol=2e-5)
    assert [loss for _, loss in series(run)] == pytest.approx(losses, rel=1e-4)
    assert series(run, phase="valid")[-1][1] == pytest.approx(validation_loss(task, batch_size), rel=1e-4)


def validation_loss(task, batch_size):
    batches = [range(at, min(at + batch_size, VALID_ROWS)) for at in range(0, VALID_ROWS, batch_size)]
    return sum(mean_of(task.loss(batch_of(rows), None)).item() * len(rows) for rows in batches) / VALID_ROWS


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    top = tmp_path_factory.mktemp("coupled")
    jobs = {
        f"{name}, {layout}": (language(top / name / layout, kind, micro_batch_size=size), *overrides)
        for name, (kind, size) in CASES.items()
        for layout, overrides in LAYOUTS.items()
    }
    jobs["talkative, exact"] = (language(top / "exact", Talkative, exact=True),)
    return jobs, together(3, jobs)


@pytest.mark.processes
@pytest.mark.parametrize("job", [*(f"{name}, {layout}" for name in CASES for layout in LAYOUTS), "talkative, exact"])
def test_three_workers_with_short_rounds_equal_plain_pytorch(on_three, job):
    jobs, errors = on_three
    assert errors[job] is None
    assert_plain(jobs[job][0].open(), CASES[job.partition(",")[0]][0])


@pytest.mark.parametrize(("kind", "size"), [(Contrastive, 3), (Contrastive, 16), (Terms, 1)])
def test_one_process_equals_plain_pytorch(tmp_path, kind, size):
    run = language(tmp_path, kind, micro_batch_size=size).train()
    assert_plain(run, kind)
    assert not run.events


def test_validation_gives_the_function_batch_size_rows_at_a_time_and_logs_its_metrics(tmp_path):
    project = language(tmp_path, Contrastive, batch_size=4, accumulate=4, micro_batch_size=3)
    assert_plain(project.train(), Contrastive, batch_size=4)
    first = Contrastive("plain").loss(batch_of(range(16)), None)["best"].item()
    assert series(project.open(), "best")[0] == (1, pytest.approx(first, rel=1e-5))
    assert distrain.evaluate(project.dir, which="latest")["loss"] == series(project.open(), phase="valid")[-1][1]
    assert all(finding.kept for finding in distrain.check(project.config))


def test_the_extra_pass_leaves_no_trace_in_buffers(tmp_path):
    run = language(tmp_path, Contrastive, "noisy", micro_batch_size=4, steps=2).train()
    assert run.weights("latest")["blocks.0.norm.num_batches_tracked"] == 8


class Misused(Language):
    def loss(self, batch, ctx):
        h = self.hidden(batch["tokens"])
        if "ragged" in self.how:
            return distrain.Whole(torch.mean, h)
        if "scalar" in self.how:
            return distrain.Whole(torch.mean, h[:, 0], self.heat)
        if "pooled" in self.how:
            return distrain.Whole(torch.mean, h[:, 0].mean(0, keepdim=True))
        if "metric" in self.how:
            return {"loss": h.mean(), "recall": distrain.Whole(torch.mean, h)}
        return distrain.Whole(torch.mean, h[:, 0]) if 0 in batch["id"] else h[:, 0].mean()


@pytest.mark.parametrize(
    ("how", "size", "message"),
    [
        ("ragged", 1, r"part 1 of a Whole is \[rows, \d, 10\] and \[rows, \d, 10\].*pad it"),
        ("scalar", 4, "part 2 of its Whole is a single number"),
        ("metric", 4, "a Whole for 'recall'"),
        ("sometimes", 4, "for all of a step's micro-batches or none"),
        ("pooled", "auto", "depends on how a step is split"),
    ],
)
def test_a_misused_whole_is_refused_with_the_cause(tmp_path, how, size, message):
    with pytest.raises(distrain.InputError, match=message):
        language(tmp_path, Misused, how, batch_size=8, accumulate=2, micro_batch_size=size).train()
