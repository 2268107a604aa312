"""`data.pack`, against the documents laid end to end."""

import tempfile
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stagekit import documents, joined, steps_of, unpadded, validation_batches, values
from tablekit import prepared, write

from distrain.errors import InputError


def pack(length):
    return {"column": "tokens", "length": length}


@settings(max_examples=25)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=30).filter(any), st.integers(1, 20), st.integers(1, 7))
def test_every_token_is_kept_and_positions_restart_with_each_document_or_piece(lengths, length, group):
    texts = [[100 * number + place for place in range(size)] for number, size in enumerate(lengths, 1)]
    with tempfile.TemporaryDirectory() as name:
        table = write(
            Path(name) / "t.parquet", group, tokens=texts, labels=[[-t for t in text] for text in texts], id=lengths
        )
        batches = joined(steps_of(prepared(name, str(table), pack=pack(length), shuffle=False)))
    assert set(batches[0]) == {"tokens", "tokens_length", "tokens_position", "labels", "labels_length"}
    rows = unpadded(batches)
    assert joined(rows) == joined(texts) == [-label for label in joined(unpadded(batches, "labels"))]
    assert set(joined(values(batches, "labels"))[sum(lengths) :]) <= {-100}
    assert {len(row) for row in values(batches, "tokens")} == {length} and len(rows) == -(-sum(lengths) // length)
    for row, positions in zip(values(batches, "tokens"), values(batches, "tokens_position"), strict=True):
        pieces = [list(piece) for _, piece in groupby(row, lambda token: token // 100)]  # padding is one more
        assert positions == joined(range(len(piece)) for piece in pieces)


@pytest.mark.parametrize("memory", ["2GB", "200kB"])
def test_documents_are_held_out_whole_before_they_are_packed(tmp_path, memory):
    texts = documents(2000)
    config = prepared(
        tmp_path, str(write(tmp_path / "t.parquet", 50, tokens=texts)), pack=pack(32), valid=0.1, memory=memory
    )
    train, valid = joined(unpadded(joined(steps_of(config, workers=2)))), joined(unpadded(validation_batches(config)))
    assert sorted(train + valid) == joined(texts)
    held_out = {token // 100 for token in valid}
    assert len(held_out) == 200 and not held_out & {token // 100 for token in train}


def test_a_changed_table_is_packed_again(tmp_path):
    for tokens in ([[1, 2], [3]], [[4, 5], [6]]):
        config = prepared(tmp_path, str(write(tmp_path / "t.parquet", tokens=tokens)), pack=pack(4))
        assert unpadded(joined(steps_of(config))) == [joined(tokens)]


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"tokens": ["a b"]}, {}, "tokens of data.train is text.*use data.map"),
        ({"token": [[1]]}, {}, "no column called tokens; did you mean token"),
        (
            {"tokens": [[1], [2]], "labels": [[1], [2, 3]]},
            {},
            "in row 1, labels is not as long as tokens.*data.columns",
        ),
        ({"tokens": [[1]], "w": [1]}, {"weights": "w"}, "data.weights: a packed row holds several documents"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, columns, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, str(write(tmp_path / "t.parquet", **columns)), pack=pack(4), **settings)


def test_a_list_of_another_length_can_be_left_out(tmp_path):
    table = write(tmp_path / "t.parquet", tokens=[[1], [2]], labels=[[1], [2, 3]])
    assert unpadded(joined(steps_of(prepared(tmp_path, str(table), pack=pack(4), columns=["tokens"])))) == [[1, 2]]
