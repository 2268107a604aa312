"""The promises about order, for tables in memory and streamed alike."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tablekit import column, config_for, epoch_of, opened, opened_with_valid, refusal, share, validation_of, write

from distrain.data.sampling.selection import Split
from distrain.errors import InputError

HELD, STREAMED = "2GB", "400kB"
both = pytest.mark.parametrize("memory", [HELD, STREAMED])
ROWS = 20_000


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Sorted by label; label 9 weighs ten times as much as the others, and every fifth row nothing."""
    ids = np.arange(ROWS)
    weights = np.where(ids % 5 == 0, 0, np.where(ids >= 18_000, 10.0, 1.0))
    lengths = np.random.default_rng(0).integers(1, 200, ROWS)
    return write(tmp_path_factory.mktemp("table") / "t.parquet", 100, id=ids, label=ids // 2000, w=weights, n=lengths)


@settings(max_examples=40, deadline=None)
@given(
    rows=st.integers(2, 1500),
    group=st.integers(10, 300),
    batch_size=st.integers(1, 70),
    workers=st.integers(1, 4),
    size=st.none() | st.integers(3, 40),
    memory=st.sampled_from([HELD, "4kB"]),
    order=st.sampled_from([{}, {"shuffle": False}, {"weights": "w"}, {"group_by_length": "w"}, {"valid": 0.3}]),
    resume=st.floats(0, 0.99),
)
@pytest.mark.slow
def test_workers_however_many_and_from_wherever_read_one_order(
    tmp_path_factory, rows, group, batch_size, workers, size, memory, order, resume
):
    folder = tmp_path_factory.mktemp("order")
    path = write(folder / "t.parquet", group, id=np.arange(rows), w=1 + np.arange(rows) % 3)
    options = {"batch_size": batch_size, "memory": memory, **order}
    alone = opened(folder, path, **options)
    expected = [column(epoch_of(alone, 500, epoch)) for epoch in range(2)]
    for epoch, ids in enumerate(expected):
        assert ids == alone.row_ids(epoch, 0, alone.rows)
        assert "weights" in order or len(set(ids)) == len(ids) == rows - round(rows * order.get("valid", 0))
    first = int(resume * -(-alone.rows // batch_size))
    for rank in range(workers):
        parts = share(
            alone.rows, batch_size, size=size, rank=rank, workers=workers, epochs=2, first=first, accumulate={1: 2}
        )
        got = [batch["id"].tolist() for batch in opened(folder, path, **options).read(iter(parts))]
        assert got == [expected[part.epoch][part.start : part.stop] for part in parts]


@both
def test_the_order_changes_with_the_epoch_and_the_seed(tmp_path, table, memory):
    source, other = (opened(tmp_path, table, memory=memory, seed=seed) for seed in (0, 1))
    orders = np.array([source.row_ids(0, 0, ROWS), source.row_ids(1, 0, ROWS), other.row_ids(0, 0, ROWS)])
    assert (np.sort(orders) == np.arange(ROWS)).all()
    assert (orders[0] == orders[1:]).mean() < 0.01


@both
def test_without_shuffling_it_is_file_order(tmp_path, table, memory):
    assert column(epoch_of(opened(tmp_path, table, memory=memory, shuffle=False), 77, epoch=3)) == list(range(ROWS))


@pytest.mark.parametrize("memory, first", [(HELD, [12069, 16932, 6221, 6099]), (STREAMED, [15988, 5631, 11243, 1211])])
def test_the_order_is_that_of_runs_already_stored(tmp_path, table, memory, first):
    """Recorded from version 1 of the order. If this must change, raise `orders.VERSION`, so that resuming notices."""
    assert opened(tmp_path, table, memory=memory, seed=5).row_ids(1, 100, 104) == first


@pytest.mark.parametrize("one_row_group", [False, True])
def test_a_table_sorted_by_label_is_mixed_as_well_as_by_a_full_shuffle(tmp_path, table, one_row_group):
    path = write(tmp_path / "t.parquet", id=np.arange(ROWS), label=np.arange(ROWS) // 2000) if one_row_group else table
    labels = np.array(column(epoch_of(opened(tmp_path, path, memory=STREAMED, batch_size=80), 80), "label"))
    shuffled = np.random.default_rng(0).permutation(labels)

    def unevenness(labels):
        return np.mean([np.bincount(batch, minlength=10).std() for batch in labels.reshape(-1, 80)])

    assert unevenness(labels) <= unevenness(shuffled)
    assert min(len(set(quarter)) for quarter in labels.reshape(-1, 20)) >= 4


@both
def test_a_fraction_is_held_out_exactly_and_evenly(tmp_path, table, memory):
    train, sets = opened_with_valid(tmp_path, table, memory=memory, valid=0.1)
    batches = validation_of(sets[None], 300)
    held = column(batches)
    assert held == sorted(held)
    assert Counter(column(batches, "label")) == dict.fromkeys(range(10), 200)
    assert sorted(held + column(epoch_of(train, 500))) == list(range(ROWS))


def test_the_split_depends_on_the_seed_and_not_on_memory(tmp_path, table):
    def held(**options):
        return column(validation_of(opened_with_valid(tmp_path, table, valid=0.5, **options)[1][None], 500))

    assert held(memory=HELD) == held(memory=STREAMED) != held(memory=STREAMED, seed=1)


@settings(deadline=None)
@given(st.integers(2, 400), st.floats(0, 1), st.integers(0, 2**32))
def test_counting_held_out_rows_agrees_with_listing_them(rows, part, seed):
    split = Split(rows, min(rows - 1, max(1, int(rows * part))), seed)
    held = split.ids(np.arange(split.count)).tolist()
    assert held == sorted(set(held)) and held[0] >= 0 and held[-1] < rows
    assert split.before(np.arange(rows + 1)).tolist() == [sum(one < row for one in held) for row in range(rows + 1)]


def test_a_split_of_many_billions_of_rows_does_not_overflow():
    split = Split(9_000_000_007, 2_700_000_002)
    ranks = np.array([0, 10**9, split.count - 1])
    assert (split.before(split.ids(ranks)) == ranks).all() and split.before(np.array([split.rows])) == split.count


@both
def test_rows_are_drawn_in_proportion_to_their_weights_and_stay_mixed(tmp_path, table, memory):
    batches = epoch_of(opened(tmp_path, table, memory=memory, weights="w", columns=["id"], batch_size=100), 100)
    ids = np.array(column(batches))
    assert len(ids) == ROWS and list(batches[0]) == ["id"]
    weights = np.where(np.arange(ROWS) % 5 == 0, 0, np.where(np.arange(ROWS) >= 18_000, 10, 1))
    counts, due = np.bincount(ids, minlength=ROWS), weights / weights.sum() * ROWS
    assert not counts[weights == 0].any() and np.abs(counts - due).max() < 1.1
    heavy = (ids.reshape(-1, 100) >= 18_000).mean(axis=1)
    assert heavy.mean() == pytest.approx(10 / 19, abs=0.001) and heavy.min() > 0.3 and heavy.max() < 0.75


@both
def test_grouping_by_length_removes_most_padding_and_keeps_batches_in_no_order(tmp_path, table, memory):
    batches = epoch_of(opened(tmp_path, table, memory=memory, group_by_length="n", batch_size=32), 32)
    lengths = np.array(column(batches, "n")).reshape(-1, 32)
    assert sorted(column(batches)) == list(range(ROWS))
    assert lengths.sum() / (32 * lengths.max(axis=1).sum()) > 0.8  # 0.52 for a plain shuffle
    assert abs(np.corrcoef(np.arange(len(lengths)), lengths.mean(axis=1))[0, 1]) < 0.1


@pytest.mark.parametrize(
    "values", [["x" * (1 + row % 2 * 9) for row in range(64)], [[1] * (1 + row % 2) for row in range(64)]]
)
def test_text_and_lists_are_grouped_by_their_own_length(tmp_path, values):
    source = opened(tmp_path, write(tmp_path / "t.parquet", id=range(64), x=values), group_by_length="x")
    assert all(len(set((batch["id"] % 2).tolist())) == 1 for batch in epoch_of(source))


@both
@pytest.mark.slow
def test_excluded_rows_are_left_out_and_the_rest_keep_their_indices(tmp_path, table, memory):
    gone = [*range(95, 310), 7, 7, ROWS - 1]
    skips = tmp_path / "skip_batches.json"
    skips.write_text(
        json.dumps([{"step": 3, "epoch": 0, "reason": "spike", "rows": rows} for rows in (gone[:9], gone)])
    )
    train, sets = opened_with_valid(tmp_path, table, memory=memory, exclude=skips, valid=0.1)
    ids, held = column(epoch_of(train, 500)), column(validation_of(sets[None], 500))
    assert ids == train.row_ids(0, 0, train.rows)
    assert sorted(ids) == sorted(set(range(ROWS)) - set(gone) - set(held)) and len(held) == 2000
    assert train.fingerprint != opened(tmp_path, table, memory=memory, valid=0.1).fingerprint


@pytest.mark.parametrize(
    "content, words",
    [
        (None, "cannot be read"),
        ("{", "is not a skip_batches.json"),
        ('[{"rows": [1.5]}]', "is not a skip_batches.json"),
        ('[{"rows": [2]}]', "names row 2, but the data has 2"),
        ('[{"rows": [0, 1]}]', "leaves no row"),
    ],
)
def test_a_bad_exclusion_list_is_refused(tmp_path, content, words):
    if content:
        (tmp_path / "skips.json").write_text(content)
    message = refusal(tmp_path, write(tmp_path / "t.parquet", id=[0, 1]), exclude=tmp_path / "skips.json")
    assert message.startswith("data.exclude: ") and words in message


@pytest.mark.parametrize(
    "options, words",
    [
        ({"weights": "minus"}, "data.weights: minus is -1 at index 1"),
        ({"weights": "nan"}, "data.weights: nan is nan at index 0"),
        ({"weights": "zero"}, "data.weights: zero is 0 for every"),
        ({"weights": "text"}, "must hold a number"),
        ({"weights": "zer"}, "did you mean zero?"),
        ({"group_by_length": "pair"}, "must hold a list, text or a length"),
        ({"valid": 0.9}, "data.valid: holding out 0.9 of 2 rows leaves none"),
        ({"collate": "builtins:len"}, "use data.transform"),
    ],
)
def test_an_order_that_cannot_work_is_refused(tmp_path, options, words):
    columns = {"minus": [1, -1], "nan": [np.nan, 1], "zero": [0, 0], "text": ["a", "b"], "pair": [{"a": 1}] * 2}
    assert words in refusal(tmp_path, write(tmp_path / "t.parquet", **columns), **options)


@pytest.mark.parametrize("options", [{"valid": 1}, {"valid": 0.0}, {"weights": "w", "shuffle": False}, {"columns": []}])
def test_senseless_settings_are_refused_by_key(tmp_path, options):
    with pytest.raises(InputError, match=f"data.{next(iter(options))}"):
        config_for(tmp_path, "t.parquet", **options)
