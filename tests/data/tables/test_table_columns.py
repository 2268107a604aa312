import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tablekit import column, epoch_of, opened, plain, refusal, whole, write

from distrain.data.arrow.batches import cut
from distrain.data.arrow.budget import Budget
from distrain.data.arrow.options import ReadOptions
from distrain.data.tables.cache import TableCache
from distrain.errors import InputError
from distrain.storage import Location


@pytest.mark.parametrize(
    "array, dtype, values",
    [
        (pa.array([1, -2], pa.int8()), torch.int64, [1, -2]),
        (pa.array([1, 2**32 - 1], pa.uint32()), torch.int64, [1, 2**32 - 1]),
        (pa.array([9007199254740993, 1], pa.uint64()), torch.int64, [9007199254740993, 1]),
        (pa.array([0.5, 2.0], pa.float64()), torch.float32, [0.5, 2.0]),
        (pa.array(np.array([0.5, 2.0], np.float16)), torch.float32, [0.5, 2.0]),
        (pa.array([Decimal("1.25"), Decimal("-3.50")]), torch.float32, [1.25, -3.5]),
        (pa.array([True, False]), torch.bool, [True, False]),
        (pa.array([datetime.date(1970, 1, 3), datetime.date(1969, 12, 31)]), torch.int64, [2, -1]),
        (pa.array([5, 7], pa.timestamp("ms", "UTC")), torch.int64, [5, 7]),
        (pa.array(["é", ""]), None, ["é", ""]),
        (pa.array(["a", "b"], pa.string_view()), None, ["a", "b"]),
        (pa.array([b"\x00\xff", b""]), None, [b"\x00\xff", b""]),
        (pa.array([b"ab", b"cd"], pa.binary(2)), None, [b"ab", b"cd"]),
        (pa.array(["cat", "dog"]).dictionary_encode(), None, ["cat", "dog"]),
        (pa.array([7, 9]).dictionary_encode(), torch.int64, [7, 9]),
    ],
    ids=str,
)
def test_each_stored_type_comes_as_the_documented_one(tmp_path, array, dtype, values):
    batch = whole(tmp_path, write(tmp_path / "t.parquet", v=array))
    assert plain(batch) == {"v": values}
    assert getattr(batch["v"], "dtype", None) == dtype


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 2)])
def test_lists_of_one_length_are_a_matrix_in_every_slice(tmp_path, kind):
    rows = [[1, 2], [3, 4], [5, 6], [7, 8], [9, 10], [11, 12]]
    first, second = epoch_of(opened(tmp_path, write(tmp_path / "t.parquet", x=pa.array(rows, kind)), shuffle=False), 3)
    assert second["x"].dtype == torch.float32
    assert plain(first) == {"x": rows[:3], "x_length": [2, 2, 2]}
    assert plain(second) == {"x": rows[3:], "x_length": [2, 2, 2]}


def test_lists_are_padded_to_the_longest_of_their_own_micro_batch(tmp_path):
    path = write(tmp_path / "t.parquet", x=[[1, 2], [3, 4, 5], [6], [], [7], [], []])
    assert [plain(batch) for batch in epoch_of(opened(tmp_path, path, shuffle=False), 3)] == [
        {"x": [[1, 2, 0], [3, 4, 5], [6, 0, 0]], "x_length": [2, 3, 1]},
        {"x": [[0], [7], [0]], "x_length": [0, 1, 0]},
        {"x": [[]], "x_length": [0]},
    ]


def _padded_by_hand(rows):
    outer = max(map(len, rows))
    inner = max((len(item) for row in rows for item in row), default=0)
    values, lengths = torch.zeros(len(rows), outer, inner).long(), torch.zeros(len(rows), outer).long()
    for i, row in enumerate(rows):
        for j, item in enumerate(row):
            values[i, j, : len(item)], lengths[i, j] = torch.tensor(item), len(item)
    return {"x": values, "x_length": torch.tensor(list(map(len, rows))), "x_length_2": lengths}


ROW = st.lists(st.lists(st.integers(1, 99), max_size=2), max_size=3)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.lists(ROW, min_size=1, max_size=3), min_size=1, max_size=4))
def test_nested_lists_are_padded_at_every_depth(parts):
    kind = pa.large_list(pa.large_list(pa.int64()))
    rows = pa.record_batch({"x": pa.array([[[0]], *(row for part in parts for row in part)], kind)}).slice(1)
    batches = cut(rows, [len(part) for part in parts])
    torch.testing.assert_close(batches, [_padded_by_hand(part) for part in parts])


def test_structs_maps_and_lists_of_them_come_as_dicts(tmp_path):
    path = write(
        tmp_path / "t.parquet",
        point=[{"x": 1.5, "tags": ["a"]}, {"x": 2.5, "tags": ["b", "c"]}],
        objects=[[{"box": 1, "name": "u"}, {"box": 2, "name": "v"}], [{"box": 3, "name": "w"}]],
        counts=pa.array([[("k", 4)], []], pa.map_(pa.string(), pa.int32())),
    )
    assert plain(whole(tmp_path, path)) == {
        "point": {"x": [1.5, 2.5], "tags": [["a"], ["b", "c"]], "tags_length": [1, 2]},
        "objects": {"box": [[1, 2], [3, 0]], "name": [["u", "v"], ["w"]]},
        "objects_length": [2, 1],
        "counts": {"key": [["k"], []], "value": [[4], [0]]},
        "counts_length": [1, 0],
    }


def test_a_tensor_column_keeps_its_shape(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    path = write(tmp_path / "t.parquet", image=pa.FixedShapeTensorArray.from_numpy_ndarray(images))
    assert plain(whole(tmp_path, path)) == {"image": images.tolist(), "image_length": [3, 3]}


def test_a_stored_length_column_is_not_overwritten(tmp_path):
    path = write(tmp_path / "t.parquet", x_length=[1, 2], x=[[5, 0, 0], [6, 7, 0]])
    assert whole(tmp_path, path)["x_length"].tolist() == [1, 2]


def test_only_the_wanted_columns_and_fields_are_looked_at(tmp_path):
    image = [{"bytes": b"png", "path": None}, {"bytes": b"jpg", "path": None}]
    path = write(tmp_path / "t.parquet", holes=[1, None], image=image, label=[3, 4], **{"a.b": [5, 6]})
    batch = whole(tmp_path, path, columns=["label", "image.bytes", "a.b"])
    assert plain(batch) == {"label": [3, 4], "image": {"bytes": [b"png", b"jpg"]}, "a.b": [5, 6]}


def test_fields_of_the_structs_in_a_list_can_be_chosen(tmp_path):
    path = write(tmp_path / "t.parquet", boxes=[[{"x": 1, "y": None}], [{"x": 2, "y": 3}]])
    assert plain(whole(tmp_path, path, columns=["boxes.x"])) == {"boxes": {"x": [[1], [2]]}, "boxes_length": [1, 1]}


def test_an_unknown_column_gets_the_nearest_name(tmp_path):
    message = refusal(tmp_path, write(tmp_path / "t.parquet", label=[1]), columns=["lable"])
    assert "data.train" in message and "t.parquet" in message and "did you mean label?" in message


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    "values, name",
    [
        ([9007199254740993, None], "amount"),
        ([[9007199254740993], [1, None]], "amount"),
        ([[1], None], "amount"),
        ([{"net": 1, "unit": "kg"}, {"net": None, "unit": "kg"}], "amount.net"),
        ([{"net": 1}, None], "amount.net"),
        ([[{"net": 1}], [{"net": None}]], "amount.net"),
    ],
)
def test_a_null_number_is_refused_by_file_and_column_with_a_remedy_that_works(tmp_path, values, name, statistics):
    pq.write_table(pa.table({"v": [1, 2], "amount": values}), tmp_path / "holes.parquet", write_statistics=statistics)
    message = refusal(tmp_path, tmp_path / "holes.parquet")
    assert (
        "holes.parquet" in message and f"column {name} has a null" in message and f"data.fill={{{name}: 0}}" in message
    )
    assert "None" not in str(plain(whole(tmp_path, tmp_path / "holes.parquet", fill={name: 0})))
    assert plain(whole(tmp_path, tmp_path / "holes.parquet", columns=["v"])) == {"v": [1, 2]}


@pytest.mark.parametrize(
    "values, batch",
    [
        (["a", None], {"v": ["a", None]}),
        (pa.array(["a", None]).dictionary_encode(), {"v": ["a", None]}),
        ([None, b"b"], {"v": [None, b"b"]}),
        ([None, None], {"v": [None, None]}),
        ([["a", None], None], {"v": [["a", None], None], "v_length": [2, 0]}),
        ([{"bytes": b"b", "path": None}, None], {"v": {"bytes": [b"b", None], "path": [None, None]}}),
        ([[{"box": 1}], None], {"v": {"box": [[1], [0]]}, "v_length": [1, 0]}),
        (
            [[{"name": "a", "x": [1]}], [{"name": "b"}]],
            {"v": {"name": [["a"], ["b"]], "x": [[[1]], [None]], "x_length": [[1], [0]]}, "v_length": [1, 1]},
        ),
    ],
    ids=range(8),
)
def test_nulls_in_text_and_bytes_arrive_as_none(tmp_path, values, batch):
    assert plain(whole(tmp_path, write(tmp_path / "t.parquet", v=values))) == batch


@pytest.mark.parametrize("first", [0, 1, 2])
def test_only_the_micro_batch_with_a_null_number_in_a_message_gets_lists(tmp_path, first):
    rows = [[{"text": "a", "score": None if row == 3 else row}] for row in range(6)]
    batches = epoch_of(opened(tmp_path, write(tmp_path / "t.parquet", m=rows), shuffle=False), 2, first=first)
    scores = [batch["m"]["score"] for batch in batches]
    assert [isinstance(each, torch.Tensor) for each in scores] == [True, False, True][first:]
    assert list(map(plain, scores)) == [[[0], [1]], [[2], [None]], [[4], [5]]][first:]


@pytest.mark.parametrize(
    "values, fill, batch",
    [
        ([1.5, None], 6, {"v": [1.5, 6]}),
        ([1.5, None], float("-inf"), {"v": [1.5, float("-inf")]}),
        ([None, None], 2.5, {"v": [2.5, 2.5]}),
        (["a", None], "", {"v": ["a", ""]}),
        (pa.array([5, None], pa.timestamp("ms")), 0, {"v": [5, 0]}),
        ([[1, None], None], -1, {"v": [[1, -1], [0, 0]], "v_length": [2, 0]}),
        (pa.array([None, [1, None]], pa.list_(pa.int8(), 2)), 9, {"v": [[9, 9], [1, 9]], "v_length": [2, 2]}),
    ],
    ids=range(7),
)
def test_nulls_are_filled(tmp_path, values, fill, batch):
    assert plain(whole(tmp_path, write(tmp_path / "t.parquet", v=values), fill={"v": fill})) == batch


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"fill": {"amuont": 0}}, "did you mean amount?"),
        ({"dtypes": {"point.xx": "float64"}}, "did you mean point.x?"),
        ({"fill": {"point": 0}}, "name a field, such as point.x"),
        ({"fill": {"amount": "none"}}, "column amount holds int64, which 'none' is not"),
        ({"fill": {"amount": 0.5}}, "data.dtypes={amount: float32}"),
        ({"fill": {"amount": [0]}}, "give one number or text"),
        ({"dtypes": {"name": "int64"}}, "holds text, not numbers"),
        ({"dtypes": {"point.x": "int64"}, "fill": {"amount": 0}}, "column point does not fit"),
    ],
)
def test_a_type_or_fill_that_cannot_be_meant_is_refused(tmp_path, settings, words):
    path = write(tmp_path / "t.parquet", amount=[1, None], point=[{"x": 0.5}] * 2, name=["a", "b"])
    assert words in refusal(tmp_path, path, **settings)


def test_dtypes_give_the_types_of_columns_and_fields(tmp_path):
    path = write(tmp_path / "t.parquet", amount=[1, None], id=[2.0**40 + 1, 3.0], p=[[{"x": 0.1, "y": 0.1}], []])
    dtypes = {"amount": "float32", "id": "int64", "p.x": "float64", "of_another_table": "int64"}
    batch = whole(tmp_path, path, dtypes=dtypes, fill={"amount": 0.5})
    assert (batch["amount"].tolist(), batch["id"].tolist()) == ([1, 0.5], [2**40 + 1, 3])
    assert (batch["p"]["x"].dtype, batch["p"]["y"].dtype) == (torch.float64, torch.float32)
    assert batch["p"]["x"].tolist() == [[0.1], [0]]


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + RANDOM.uniform(0, 3e7, 100),
        np.append(1.7e12 + RANDOM.uniform(0, 1e9, 99), 0),
        2e7 + np.arange(100.0),
        np.append(np.arange(98.0), [2**24 + 3, 2**24 + 4]),
        1000 + RANDOM.uniform(0, 1e-3, 100),
        RANDOM.uniform(0, 1e-50, 100),
        np.append(np.ones(99), -1e39),
    ],
    ids=["seconds", "milliseconds", "ids", "few ids", "narrow", "tiny", "huge"],
)
def test_floats_that_float32_would_spoil_are_refused_until_their_type_is_given(tmp_path, values):
    path = write(tmp_path / "t.parquet", 30, s=[{"v": [value]} for value in values])
    assert "data.dtypes={s.v: float64}" in refusal(tmp_path, path)
    assert whole(tmp_path, path, dtypes={"s.v": "float64"})["s"]["v"][:, 0].tolist() == values.tolist()
    rounded = whole(tmp_path, path, dtypes={"s.v": "float32"})["s"]["v"][:, 0]
    torch.testing.assert_close(rounded, torch.tensor(values).float(), rtol=0, atol=0)


def test_ordinary_floats_need_no_setting_even_if_sorted(tmp_path):
    rows = 100_000
    columns = {
        "feature": RANDOM.normal(size=rows),
        "price": RANDOM.lognormal(16, 1, rows).round(2),
        "population": RANDOM.lognormal(16, 2, rows).round(),
        "latitude": RANDOM.normal(40.7, 0.01, rows),
        "sorted": np.linspace(1000, 1000.2, rows),
        "constant": np.full(rows, 0.1),
        "noise": np.resize([0.3, 0.1 + 0.2], rows),
        "infinite": np.resize([np.inf, np.nan, 0.1], rows),
    }
    batch = whole(tmp_path, write(tmp_path / "t.parquet", **columns))
    torch.testing.assert_close(
        batch, {name: torch.tensor(each).float() for name, each in columns.items()}, equal_nan=True
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_raw_table_keeps_its_nulls_and_its_float64(tmp_path, suffix):
    path = write(tmp_path / f"t.{suffix}", t=[1700000000.5, None], n=[None, 2])
    if suffix != "parquet":
        path.write_text("t,n\n1700000000.5,\n,2\n" if suffix == "csv" else '{"t": 1700000000.5}\n{"n": 2}\n')
    cache = TableCache(Location(str(tmp_path / "prepared")), Budget(10**9), ReadOptions(fill={"n": 0}, raw=True), True)
    assert cache.table(str(path)).read(0).to_pydict() == {"t": [1700000000.5, None], "n": [0, 2]}


def test_a_null_deep_in_a_large_table_is_named_with_its_row_when_read_or_converted(tmp_path):
    rows = [[1, None] if row == 41_234 else [1, 2] for row in range(60_000)]
    for at in range(0, 60_000, 500):
        write(tmp_path / f"t/part-{at}.parquet", x=rows[at : at + 500])
    source = opened(tmp_path, tmp_path / "t", memory="1MB")
    with pytest.raises(InputError, match=r"part-41000\.parquet: column x has a null .* in row 235"):
        epoch_of(source, 1000)
    with pytest.raises(InputError, match=r"t\.parquet: column x has a null .* in row 41235"):
        opened(tmp_path, write(tmp_path / "t.parquet", 20_000, x=rows), memory="1MB")


def test_an_integer_past_int64_is_refused_and_not_wrapped(tmp_path):
    message = refusal(tmp_path, write(tmp_path / "t.parquet", big=pa.array([2**63], pa.uint64())))
    assert "column big does not fit int64" in message


@pytest.mark.parametrize("memory", ["2GB", "100kB"])
def test_changing_a_batch_in_place_leaves_other_batches_and_epochs_alone(tmp_path, memory):
    path = write(tmp_path / "t.parquet", 50, id=np.arange(4000), x=np.ones((4000, 2), np.float32).tolist())
    source = opened(tmp_path, path, shuffle=False, memory=memory)
    first, second, *_ = batches = epoch_of(source, 16)
    weight = torch.ones((), requires_grad=True)
    loss = (first["x"] * weight).sum()
    second["x"].zero_()
    loss.backward()
    assert weight.grad == 32
    for batch in batches:
        batch["id"].zero_()
    assert column(epoch_of(source, 16, epoch=1)) == list(range(4000))


def test_every_tensor_starts_on_a_cache_line_wherever_reading_began(tmp_path):
    path = write(tmp_path / "t.parquet", v=np.ones(50), flag=[True] * 50, x=[[1.0] * (1 + i % 3) for i in range(50)])
    tensors = [tensor for batch in epoch_of(opened(tmp_path, path), 3) for tensor in batch.values()]
    assert {tensor.data_ptr() % 64 for tensor in tensors} == {0}


@pytest.mark.cuda
@pytest.mark.parametrize("memory", ["2GB", "100kB"])
def test_batches_are_pinned_when_asked(tmp_path, memory):
    from tablekit import cache_of, prepared

    from distrain import data

    path = write(tmp_path / "t.parquet", 50, id=np.arange(3000), x=[[1.0] * (1 + i % 3) for i in range(3000)])
    config = prepared(tmp_path, path, memory=memory)
    batches = epoch_of(data.open_train(config, cache_of(config), pin=True), 7)
    assert all(tensor.is_pinned() for batch in batches for tensor in batch.values())
    assert sorted(column(batches)) == list(range(3000))
