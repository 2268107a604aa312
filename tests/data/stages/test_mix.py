"""Mixtures and batches by a budget, from files to batches and whole runs."""

import json
from collections import Counter

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import torch
from forks import finish
from kit import Project
from stagekit import documents, joined, steps_of, unpadded, validation_batches, values
from tablekit import cache_of, prepared, write
from torch import nn

import distrain
from distrain import data
from distrain.console import summary
from distrain.errors import InputError

MEMORIES = pytest.mark.parametrize("memory", ["2GB", "200kB"], ids=["in memory", "streamed"])
BUDGET = {"total": 400, "of": "tokens"}


class Numbered(torch.utils.data.Dataset):
    def __init__(self, first: int, rows: int, noisy: bool = False):
        self.texts, self.first, self.noisy = documents(rows, first=first), first, noisy
        self.tokens = list(map(len, self.texts))

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        row = {"id": self.first + index}
        return row | ({"noise": torch.rand(())} if self.noisy else {"tokens": torch.tensor(self.texts[index])})


def pad(rows):
    tokens = [torch.as_tensor(row["tokens"]) for row in rows]
    lengths = list(map(len, tokens))
    return {
        "id": [row["id"] for row in rows],
        "tokens": nn.utils.rnn.pad_sequence(tokens, True),
        "tokens_length": lengths,
    }


def table(folder, first, rows):
    return str(
        write(folder / f"{first}.parquet", 20, id=range(first, first + rows), tokens=documents(rows, first=first))
    )


def mix(**sources):
    return {"mix": {name: {"from": origin, "weight": weight} for name, (origin, weight) in sources.items()}}


def ids_by_step(config, **how):
    return [values(step) for step in steps_of(config, **how)]


def assert_same_anywhere(config):
    """On other workers, from the middle, and by the ids that a skip would record."""
    steps = ids_by_step(config)
    assert ids_by_step(config, workers=3) == steps
    assert ids_by_step(config, workers=2, first=len(steps) * 2 // 3) == steps[len(steps) * 2 // 3 :]
    source = data.open_train(config, cache_of(config))
    named = source.row_ids(0, len(steps[0]), len(steps[0]) + len(steps[1]))
    firsts = {"": 1, "big": 1, "little": 10_001}
    assert [firsts[name] + int(index) for name, _, index in (str(row).rpartition(":") for row in named)] == steps[1]
    return steps


@MEMORIES
@pytest.mark.parametrize("little", ["table", "Dataset"])
@pytest.mark.slow
def test_each_step_is_in_proportion_and_each_source_makes_its_own_passes(tmp_path, memory, little):
    origin = table(tmp_path, 10_001, 300) if little == "table" else {"use": Numbered, "first": 10_001, "rows": 300}
    config = prepared(
        tmp_path, mix(big=(table(tmp_path, 1, 1700), 0.3), little=(origin, 0.7)), memory=memory, batch_size=32
    )
    steps = assert_same_anywhere(config)
    assert {sum(each < 10_000 for each in step) for step in steps[:-1]} == {9, 10}
    drawn = [each for each in joined(steps) if each > 10_000]
    passes = [drawn[start : start + 300] for start in range(0, 1200, 300)]
    assert len(drawn) == 1400 and all(sorted(each) == list(range(10_001, 10_301)) for each in passes)
    assert passes[0] != passes[1] and set(Counter(each for each in joined(steps) if each < 10_000).values()) == {1}
    batches = steps_of(config, count=1)[0]
    assert [[token // 100 for token in row] for row in unpadded(batches)] == [
        [each] * length for each, length in zip(values(batches), values(batches, "tokens_length"), strict=True)
    ]


def test_datasets_draw_new_noise_in_each_pass_whatever_the_loaders(tmp_path):
    sources = {
        name: ({"use": Numbered, "first": first, "rows": rows, "noisy": True}, 1)
        for name, first, rows in (("a", 1, 4), ("b", 101, 60))
    }
    found = [joined(steps_of(prepared(tmp_path, mix(**sources), loaders=loaders))) for loaders in (0, 2)]
    assert found[0] == found[1] and len(set(values(found[0], "noise"))) == 64


@MEMORIES
def test_sources_are_mapped_and_packed_each_in_its_own_way_and_then_mixed(tmp_path, memory):
    words = str(write(tmp_path / "words.parquet", text=["abc"] * 4000))
    train = mix(words=(words, 1), numbers=(table(tmp_path, 2, 1500), 3))
    train["mix"]["words"]["map"] = lambda batch: {"tokens": [list(text.encode()) for text in batch["text"]]}
    config = prepared(tmp_path, train, pack={"column": "tokens", "length": 16}, memory=memory, valid=0.1)
    for step in steps_of(config, workers=2, count=50):
        assert sorted({max(row) < 200 for row in unpadded([batch])} == {True, False} for batch in step) == [True, True]
        assert sum(max(row) < 200 for row in unpadded(step)) == 2
    held_out = joined(unpadded(validation_batches(config)))
    assert (
        sum(token < 200 for token in held_out) == 1200
        and len({token // 100 for token in held_out if token >= 200}) == 150
    )


def test_a_packed_mixture_streams_from_an_object_store(tmp_path, s3):
    local, remote = {}, {}
    for name, first in (("a", 1), ("b", 10_001)):
        local[name], remote[name] = (table(tmp_path, first, 1000), 1), (f"{s3}/{name}.parquet", 1)
        pyarrow.fs.copy_files(local[name][0], remote[name][0])
    settings = {"pack": {"column": "tokens", "length": 16}, "memory": "400kB"}
    assert steps_of(prepared(s3, mix(**remote), **settings), workers=2, count=30) == steps_of(
        prepared(tmp_path, mix(**local), **settings), workers=2, count=30
    )


def test_excluded_rows_are_named_by_their_source(tmp_path):
    train, skips = mix(big=(table(tmp_path, 1, 8), 1), little=(table(tmp_path, 10_001, 8), 1)), tmp_path / "skips.json"
    skips.write_text(json.dumps([{"rows": ["big:0", "little:7"]}]))
    found = set(joined(ids_by_step(prepared(tmp_path, train, exclude=str(skips), batch_size=2))))
    assert found == {*range(2, 9), *range(10_001, 10_008)}
    for row in (3, "bog:3"):
        skips.write_text(json.dumps([{"rows": [row]}]))
        with pytest.raises(InputError, match=f"names row {row}, but rows here are named as in big:3"):
            prepared(tmp_path, train, exclude=str(skips))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"weight": 0}, "mix.b.weight: give a number above 0"),
        ({"wieght": 1}, "mix.b.wieght: a source has no such setting; did you mean weight"),
        ({"pack": {"column": "tokens"}}, "mix.b.pack.length: this setting is required"),
        ({"columns": ["id"]}, "column tokens is in a but not in b"),
        ({"from": "/nowhere.parquet"}, "data.train.mix.b: there is no file"),
    ],
)
def test_a_mistake_names_its_source(tmp_path, source, message):
    train = mix(a=(table(tmp_path, 1, 8), 1), b=(table(tmp_path, 1, 8), 1))
    train["mix"]["b"] |= source
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, train)


@pytest.mark.parametrize("kind", ["in memory", "streamed", "Dataset"])
@pytest.mark.slow
def test_batches_by_a_budget_hold_every_row_once_and_differ_between_epochs(tmp_path, kind):
    settings = {"memory": "200kB"} if kind == "streamed" else {"collate": pad} if kind == "Dataset" else {}
    train = {"use": Numbered, "first": 1, "rows": 1500} if kind == "Dataset" else table(tmp_path, 1, 1500)
    config = prepared(tmp_path, train, batch_size=BUDGET, valid=0.1, **settings)
    first_epoch = assert_same_anywhere(config)
    held_out = validation_batches(config)
    assert sorted(joined(first_epoch) + values(held_out)) == list(range(1, 1501))
    for batch in (*joined(steps_of(config)), *held_out):
        assert len(batch["id"]) * max(batch["tokens_length"]) <= 400
    for batch in joined(steps_of(config, workers=3)):
        assert len(batch["id"]) * max(batch["tokens_length"]) <= 134
    second_epoch = ids_by_step(prepared(tmp_path, train, batch_size=BUDGET, valid=0.1, epochs=2, **settings))[
        len(first_epoch) :
    ]
    assert sorted(joined(second_epoch)) == sorted(joined(first_epoch))
    assert len(set(map(frozenset, first_epoch)) & set(map(frozenset, second_epoch))) < len(first_epoch) / 4


@MEMORIES
@pytest.mark.slow
def test_a_mixture_by_a_budget_keeps_its_shares_over_an_epoch(tmp_path, memory):
    train = mix(big=(table(tmp_path, 1, 1700), 1), little=(table(tmp_path, 10_001, 300), 1))
    drawn = joined(assert_same_anywhere(prepared(tmp_path, train, batch_size=BUDGET, memory=memory)))
    assert sum(each > 10_000 for each in drawn) == pytest.approx(1000, abs=10) == len(drawn) / 2


def test_the_lengths_may_be_a_column_of_seconds_that_is_not_in_the_batch(tmp_path):
    seconds = np.random.default_rng(0).uniform(0, 9, 300)
    path = str(write(tmp_path / "t.parquet", id=range(300), seconds=seconds))
    batches = joined(steps_of(prepared(tmp_path, path, batch_size={"total": 40, "of": "seconds"}, columns=["id"])))
    assert all(set(batch) == {"id"} and len(batch["id"]) * seconds[batch["id"]].max() <= 40 for batch in batches)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"batch_size": {"total": 30, "of": "tokens"}},
            r"row \d+ has a length of \d+ in tokens.*raise batch_size.total",
        ),
        ({"batch_size": {"total": 99, "of": "token"}}, "batch_size.of: .* has no column called token; did you mean"),
        ({"batch_size": BUDGET, "shuffle": False}, "cannot go with data.shuffle: false"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, table(tmp_path, 1, 100), **settings)


class NextToken(distrain.Task):
    def __init__(self, poisoned: int = -1):
        super().__init__()
        self.table, self.poisoned = nn.Embedding(100, 100), poisoned

    def loss(self, batch, ctx):
        tokens = batch["tokens"] % 100
        is_target = torch.arange(1, tokens.shape[1]) < batch["tokens_length"][:, None]
        losses = nn.functional.cross_entropy(self.table(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
        poison = torch.nan if self.training and ctx.step == self.poisoned else 1
        return distrain.Mean(losses[is_target].sum() * poison, is_target.sum())


def language_project(folder, shape):
    train = mix(big=(table(folder, 1, 900), 2), little=(table(folder, 10_001, 100), 1))
    own = {"pack": {"column": "tokens", "length": 24}} if shape == "packed" else {}
    return Project(
        folder,
        task={"use": "test_mix:NextToken", "poisoned": 3},
        data={"train": train, "valid": 0.05, "memory": "200kB", **own},
        batch_size=48 if shape == "packed" else {"total": 1200, "of": "tokens"},
        accumulate={1: 2},
        epochs=2,
        log={"every": 1},
    )


@pytest.mark.parametrize("shape", ["packed", "by a budget"])
@pytest.mark.slow
def test_a_run_resumes_exactly_and_says_what_it_drew_and_skipped(tmp_path, shape):
    unbroken, project = language_project(tmp_path / "a", shape).train(), language_project(tmp_path / "b", shape)
    for steps in (7, unbroken.step - 2, "null"):
        run = project.train(f"steps={steps}", "validate.every=null")
    torch.testing.assert_close(run.weights("latest"), unbroken.weights("latest"), rtol=0, atol=0)
    [skip] = project.skips()
    assert {row.partition(":")[0] for row in skip["rows"]} == {"big", "little"}
    big, little = run.sources["big"], run.sources["little"]
    assert big["drawn"] + little["drawn"] == run.records[-1]["rows"]
    assert big["drawn"] == pytest.approx(2 * little["drawn"], rel=0.05) and little["passes"] > 5
    assert f"source  little: {little['drawn']:,} rows drawn of {little['rows']}" in "\n".join(summary.details(run))
    assert distrain.evaluate(run.dir, which="latest") == run.records[-1]["metrics"]
    assert all(finding.kept for finding in distrain.check(project.config, ["task.poisoned=-1"]))


@pytest.mark.processes
@pytest.mark.parametrize("shape", ["packed", "by a budget"])
def test_three_workers_give_the_run_of_one(tmp_path, shape):
    alone, spread = (
        language_project(tmp_path / "a", shape).train(),
        finish(language_project(tmp_path / "b", shape), ranks=3),
    )
    torch.testing.assert_close(spread.weights("latest"), alone.weights("latest"), rtol=0, atol=1e-5)
    assert spread.records[-1]["counts"] == alone.records[-1]["counts"] and spread.sources == alone.sources


def test_a_source_may_move_but_not_change(tmp_path):
    project = language_project(tmp_path, "packed")
    project.train("steps=1")
    moved = (tmp_path / "1.parquet").rename(tmp_path / "moved.parquet")
    project.train("steps=2", f"data.train.mix.big.from={moved}")
    with pytest.raises(InputError, match=r"mix.big.weight: 2.0 -> 3.0"):
        project.train("steps=3", f"data.train.mix.big.from={moved}", "data.train.mix.big.weight=3")
    pq.write_table(pq.read_table(moved).slice(1), moved)
    with pytest.raises(InputError, match="the data is not what the run was trained with"):
        project.train("steps=3", f"data.train.mix.big.from={moved}")


def test_a_validation_row_over_the_budget_is_taken_alone_also_by_eval(tmp_path):
    data = {"train": "t.parquet", "valid": "v.parquet", "transform": "code.py:only_v"}
    Project(tmp_path).table(v=[1, 2], n=[1, 2]).table("v.parquet", v=[3, 5], n=[1, 50])
    (tmp_path / "code.py").write_text("def only_v(batch): return {'v': batch['v']}")
    run = Project(tmp_path, task="samples.py:Level", data=data, epochs=1, batch_size={"total": 30, "of": "n"}).train()
    assert run.best.value == distrain.evaluate(run.dir)["loss"] == 4


def test_a_subsets_lengths_may_be_those_of_its_datasets_tensors(tmp_path):
    def halved():
        whole = Numbered(1, 40)
        whole.tokens = list(map(torch.tensor, whole.texts))
        return torch.utils.data.Subset(whole, range(0, 40, 2))

    batches = joined(steps_of(prepared(tmp_path, halved, batch_size={"total": 60, "of": "tokens"}, collate=pad)))
    assert len(values(batches)) == 20 and all(len(each["id"]) * max(each["tokens_length"]) <= 60 for each in batches)
