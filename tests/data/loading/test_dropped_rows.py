import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tablekit import column, epoch_of, opened, write
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from distrain.data.loading import loaders
from distrain.data.loading.dropped import BatchMaker, RowList
from distrain.data.source import ShortBatch
from distrain.errors import InputError

LOST = {1, 4, 5, 6, 7, 10}  # of batches of four: one row, all, and one


def row(index):
    return {"id": index, "x": torch.full((4,), float(index)), "tokens": torch.arange(1 + index % 5)}


def damaged():
    return [None if index in LOST else {"id": index, "x": torch.ones(4)} for index in range(16)]


def counts(batches, size=4):
    return [batch.rows if isinstance(batch, ShortBatch) else size for batch in batches]


def left(batches):
    return column(filter(None, (batch.batch if isinstance(batch, ShortBatch) else batch for batch in batches)))


def present(rows):
    return [each for each in rows if each is not None]


TOLERANT = {
    "no collate": None,
    "None": lambda rows: default_collate(present(rows)) if present(rows) else None,
    "{}": lambda rows: default_collate(present(rows)) if present(rows) else {},
    "[]": lambda rows: present(rows) and default_collate(present(rows)),
    "raises": lambda rows: default_collate(present(rows)),
    "gives up the batch": lambda rows: None if None in rows else default_collate(rows),
    "knows no None": lambda rows: {"id": torch.tensor([each["id"] for each in rows])},
}


@pytest.mark.parametrize("collate", TOLERANT.values(), ids=TOLERANT)
def test_rows_that_are_none_are_not_counted_whatever_the_collate_does_when_none_is_left(tmp_path, collate):
    batches = epoch_of(opened(tmp_path, damaged, shuffle=False, collate=collate, transform=lambda batch: {**batch}), 4)
    assert counts(batches) == [3, 0, 3, 4] and batches[1].batch is None
    assert left(batches) == sorted(set(range(16)) - LOST)


def without_images(rows):
    rows = [each for each in rows if each[0] is not None]
    if rows:
        images, ids = default_collate(rows)
        return {"id": ids, "image": images}


def by_id(batch):
    keep = torch.tensor([index not in LOST for index in batch["id"].tolist()])
    for name in batch:
        batch[name] = batch[name][keep]
    return batch


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("kind", ["None rows", "collate", "transform", "table", "table, giving None"])
@pytest.mark.processes
def test_dropped_rows_are_counted_through_loaders_and_pinning(tmp_path, kind, processes, monkeypatch):
    table = write(tmp_path / "t.parquet", id=range(16), x=[[1.0] * (1 + index % 3) for index in range(16)])
    train, options = {
        "None rows": (damaged, {}),
        "collate": (
            lambda: [(each and each["x"], at) for at, each in enumerate(damaged())],
            {"collate": without_images},
        ),
        "transform": (lambda: [{"id": index} for index in range(16)], {"transform": by_id}),
        "table": (table, {"transform": by_id}),
        "table, giving None": (table, {"transform": lambda batch: batch if len(by_id(batch)["id"]) else None}),
    }[kind]
    source = opened(tmp_path, train, shuffle=False, loaders=processes, **options)
    wholly_lost = epoch_of(source, 4, first=1)[0]  # before any rows have given a batch
    batches = epoch_of(source, 4)
    assert wholly_lost == (None, 0) and counts(batches) == [3, 0, 3, 4]
    assert left(batches) == sorted(set(range(16)) - LOST)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    pinned = list(loaders.load(lambda batch: batch, batches, 0, pin=True))
    assert counts(pinned) == counts(batches) and left(pinned) == left(batches)


def tokens(rows):
    return torch.cat([each["tokens"] for each in rows])


def bins(rows):
    filled = [[]]
    for each in rows:
        if len(filled[-1]) + len(each["tokens"]) > 5:
            filled.append([])
        filled[-1] += each["tokens"].tolist()
    return pad_sequence(list(map(torch.tensor, filled)), batch_first=True)


def graph(rows):
    return {"x": tokens(rows)[:, None], "edges": torch.zeros(2, 3 * len(rows))}


LAYOUTS = {
    "stacked": lambda rows: {"x": torch.stack([each["x"] for each in rows])},
    "one packed row": lambda rows: tokens(rows)[None],
    "blocks": lambda rows: tokens(rows)[: len(tokens(rows)) // 4 * 4].view(-1, 4),
    "bins": bins,
    "graph": graph,
    "time first": lambda rows: pad_sequence([each["tokens"] for each in rows]),
    "two crops": lambda rows: torch.stack([each["x"] for each in rows] * 2),
    "a list of crops": lambda rows: [torch.stack([each["x"] for each in rows])] * 2,
    "lists": lambda rows: ([each["x"] for each in rows], [each["id"] for each in rows]),
    "takes the label out": lambda rows: {"id": torch.tensor([each.pop("id") for each in rows])[None]},
}


def counted(collate, rows):
    made = BatchMaker("data.train", [("collate", collate)]).make(RowList(rows), lambda: None, list)
    return made.rows if isinstance(made, ShortBatch) else len(rows)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(ids=st.lists(st.integers(0, 4) | st.none(), min_size=1, max_size=8).filter(present))
def test_no_layout_of_a_batch_is_taken_for_dropped_rows_or_hides_rows_that_are_none(layout, ids):
    rows = [None if index is None else row(index) for index in [*ids, 4]]
    assert counted(layout, present(rows)) == len(present(rows))
    assert counted(lambda rows: layout(present(rows)), rows) == len(present(rows))


@pytest.mark.parametrize("layout", ["stacked", "time first", "two crops", "a list of crops", "lists", "graph"])
def test_a_collates_own_test_and_its_refilling_are_told_in_any_layout(layout):
    rows = [row(index) | {"x": None} if index in (1, 4) else row(index) for index in range(7)]
    assert counted(lambda rows: LAYOUTS[layout]([each for each in rows if each["x"] is not None]), rows) == 5
    for rows in ([row(0), None, None], [None] * 3):
        assert counted(lambda rows: LAYOUTS[layout]([each or row(2) for each in rows]), rows) == 3


@pytest.mark.parametrize("nothing", ["an empty batch", "None"])
def test_rows_too_short_to_fill_a_packed_block_count_for_nothing_whatever_came_before(tmp_path, nothing):
    def pack(rows):
        joined = torch.cat(rows)
        blocks = joined[: len(joined) // 16 * 16].view(-1, 16)
        return blocks if len(blocks) or nothing != "None" else None

    lengths = [2, 2, 8, 8, 3, 3, 15, 15, 3, 3, 9, 9]
    source = opened(tmp_path, lambda: [torch.arange(each) for each in lengths], shuffle=False, collate=pack)
    assert counts(epoch_of(source, 2), 2) == [0, 2, 0, 2, 0, 2]


def returns_only_if_it_padded(rows):
    if len({len(each["tokens"]) for each in rows}) > 1:
        return pad_sequence([each["tokens"] for each in rows], batch_first=True)


@pytest.mark.parametrize("collate", [lambda rows: None, returns_only_if_it_padded])
def test_a_collate_that_forgets_to_return_is_refused(tmp_path, collate):
    source = opened(tmp_path, lambda: [row(index) for index in (0, 1, 2, 2)], shuffle=False, collate=collate)
    with pytest.raises(InputError, match="returned None; it must return the batch"):
        epoch_of(source, 2)


def test_a_collates_error_is_not_taken_for_dropped_rows(tmp_path):
    source = opened(tmp_path, lambda: [1, 2, 0], shuffle=False, collate=lambda rows: [1 / each for each in rows])
    with pytest.raises(ZeroDivisionError):
        epoch_of(source, 1)


def test_a_dataset_that_forgets_to_return_is_refused(tmp_path):
    with pytest.raises(InputError, match="__getitem__ must return the row"):
        epoch_of(opened(tmp_path, lambda: [None] * 20))
