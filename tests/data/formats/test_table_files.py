import gzip
import os
import re
import resource
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc
from tablekit import (
    cache_of,
    column,
    config_for,
    epoch_of,
    opened,
    opened_with_valid,
    plain,
    prepared,
    refusal,
    whole,
    write,
)

from distrain import data
from distrain.errors import InputError


@pytest.fixture
def few_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_thousands_of_parts_are_read_once_each_with_few_files_open(tmp_path, few_open_files, monkeypatch):
    parts = tmp_path / "parts"
    for part in range(2000):
        write(parts / f"part-{part}.snappy.parquet", id=range(5 * part, 5 * part + 5))
    write(parts / "empty.parquet", other=pa.array([], pa.string()))
    write(parts / "part-0.snappy.parquet.bak", id=[-1])
    write(parts / "_temporary" / "part-0.parquet", id=[-1])
    for name, content in {"_SUCCESS": "", "zero.parquet": "", ".part-0.crc": "c", "a.md5": "5", "b.json": "{}"}.items():
        (parts / name).write_text(content)
    parsed, reader = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: parsed.append(k.get("metadata")) or reader(*a, **k))
    config = prepared(tmp_path, parts, shuffle=False)
    assert parsed.count(None) == 2001
    parsed.clear()
    source = data.open_train(config, cache_of(config))
    assert source.rows == 10_000 and not parsed
    assert column(epoch_of(source, 4)) == column(epoch_of(source, 4, epoch=1)) == list(range(10_000))
    assert parsed.count(None) == 2000


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_hive_partitions_are_columns(tmp_path, suffix):
    for folder, row in (("year=2024/city=S%C3%A3o%20Paulo", 1), ("year=2025/city=Oslo", 2)):
        path = write(tmp_path / "t" / folder / f"part.{suffix}", id=[row])
        if suffix != "parquet":
            path.write_text(f"id\n{row}\n" if suffix == "csv" else f'{{"id": {row}}}\n')
    everything = {"id": [1, 2], "year": [2024, 2025], "city": ["São Paulo", "Oslo"]}
    assert plain(whole(tmp_path, tmp_path / "t")) == everything
    assert plain(whole(tmp_path, tmp_path / "t", columns=["year"])) == {"year": [2024, 2025]}
    assert plain(whole(tmp_path, tmp_path / "t", columns=["id"])) == {"id": [1, 2]}


def test_a_null_partition_is_refused_or_filled(tmp_path):
    write(tmp_path / "t/year=__HIVE_DEFAULT_PARTITION__/part.parquet", id=[1])
    assert "column year has a null" in refusal(tmp_path, tmp_path / "t")
    assert plain(whole(tmp_path, tmp_path / "t", fill={"year": 1999})) == {"id": [1], "year": [1999]}


def test_partitions_that_would_become_one_number_are_refused(tmp_path):
    for version in ("1.5", "1.50"):
        write(tmp_path / f"t/version={version}/part.parquet", id=[1])
    assert "data.dtypes" in refusal(tmp_path, tmp_path / "t")
    assert plain(whole(tmp_path, tmp_path / "t", dtypes={"version": "float32"}))["version"] == [1.5, 1.5]


@pytest.mark.parametrize(
    "train, others",
    [
        (
            ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            ["data/test-00000-of-00001.parquet"],
        ),
        (["train.parquet"], ["dev.parquet", "test.parquet"]),
        (["en/train/0000.parquet", "fr/train/0000.parquet"], ["en/validation/0000.parquet"]),
        (["split=train/part-0.parquet"], ["split=val/part-0.parquet"]),
        (["c4-train.00000.parquet"], ["c4-validation.00000.parquet"]),
        (["Digits_Training1.parquet"], ["Digits_Testing1.parquet"]),
        (["train-00000-of-00001.parquet"], ["unsupervised-00000-of-00001.parquet"]),
    ],
)
def test_a_folder_of_several_splits_is_refused_with_globs_that_work(tmp_path, train, others):
    for name in train + others:
        write(tmp_path / "t" / name, id=[int(name in train)])
    message = refusal(tmp_path, tmp_path / "t")
    one, everything = re.findall(r"\S+/\*\*[^ )]*", message)
    assert "several splits" in message and whole(tmp_path, one)["id"].tolist() == [1] * len(train)
    assert len(whole(tmp_path, everything)["id"]) == len(train + others)


@pytest.mark.parametrize(
    "names",
    [
        ("train-0", "train-1"),
        ("latest", "contest"),
        ("vehicle=train/a", "vehicle=car/a"),
        ("dev_train_0", "dev_train_1"),
    ],
)
def test_names_that_only_look_like_splits_are_one_table(tmp_path, names):
    for name in names:
        write(tmp_path / "test" / f"{name}.parquet", id=[1])
    assert whole(tmp_path, tmp_path / "test")["id"].tolist() == [1, 1]


def test_the_glob_for_one_of_several_formats_works(tmp_path):
    write(tmp_path / "t/a.parquet", id=[1])
    (tmp_path / "t/b.csv").write_text("id\n2\n")
    assert plain(whole(tmp_path, refusal(tmp_path, tmp_path / "t").split()[-1])) == {"id": [1]}


def _ipc(new):
    def save(table, path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table, max_chunksize=7000)

    return save


@pytest.mark.parametrize("rows", [3, 30_000])
@pytest.mark.parametrize(
    "name, save",
    [
        ("t.arrow", _ipc(pa.ipc.new_stream)),
        ("t.arrow", _ipc(pa.ipc.new_file)),
        ("t.feather", _ipc(pa.ipc.new_file)),
        ("t.orc", orc.write_table),
        ("000000_0", orc.write_table),
    ],
)
def test_arrow_and_orc_files_are_read(tmp_path, name, save, rows):
    stored = {"id": list(range(rows)), "note": [f"w{row}" if row % 3 else None for row in range(rows)]}
    save(pa.table(stored | {"unread": [None, 1.5, 1e39] * (rows // 3)}), str(tmp_path / name))
    source = opened(tmp_path, tmp_path / name, shuffle=False, memory="500kB", columns=["id", "note"])
    assert {key: column(epoch_of(source, 1000), key) for key in stored} == stored


def test_a_folder_saved_by_hugging_face_is_read_without_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": {"id": [1, 2, 3]}, "test": {"id": [4]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path / "t", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "t")["train"].map(lambda row: {"id": -1}, new_fingerprint="0123456789abcdef")
    assert list(tmp_path.glob("t/train/cache-*.arrow"))
    assert f"{tmp_path}/t/**/train " in refusal(tmp_path, tmp_path / "t")
    assert (
        plain(whole(tmp_path, f"{tmp_path}/t/**/train"))
        == plain(whole(tmp_path, tmp_path / "t/train"))
        == splits["train"]
    )


@pytest.mark.parametrize("index", [{}, {"__index_level_0__": ["a"]}])
def test_a_writers_index_is_left_out_where_parts_differ_in_it(tmp_path, index):
    write(tmp_path / "t/1.parquet", id=[1], __index_level_0__=[7])
    write(tmp_path / "t/2.parquet", id=[2], **index)
    write(tmp_path / "t/3.parquet", id=[3], __index_level_0__=[9])
    assert plain(whole(tmp_path, tmp_path / "t")) == {"id": [1, 2, 3]}


def test_times_in_other_units_come_in_the_finest(tmp_path):
    write(tmp_path / "t/1.parquet", at=pa.array([2], pa.timestamp("ms", "UTC")), took=pa.array([5], pa.duration("ns")))
    write(tmp_path / "t/2.parquet", at=pa.array([3], pa.timestamp("us", "CET")), took=pa.array([1], pa.duration("us")))
    assert plain(whole(tmp_path, tmp_path / "t")) == {"at": [2000, 3], "took": [5, 1000]}


def test_a_footer_that_counts_no_rows_does_not_hide_those_of_its_row_groups(tmp_path):
    path = write(tmp_path / "t.parquet", id=range(6))
    count, none = b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c"  # in Thrift: the count, and then a list of one row group
    path.write_bytes(path.read_bytes().replace(count, none))
    assert pq.read_metadata(path).num_rows == 0
    assert plain(whole(tmp_path, path)) == {"id": list(range(6))}


@pytest.mark.parametrize(
    "pattern, ids",
    [
        ("*.parquet", [1, 2]),
        ("**/train-*.parquet", [1, 3]),
        ("de?p", [3]),
        ("[tv]*-0.parquet", [1, 2]),
        ("a[1]", [4]),
        ("hive", [5]),
    ],
)
def test_globs_pick_files_and_folders(tmp_path, pattern, ids):
    names = ["train-0.parquet", "valid-0.parquet", "deep/train-1.parquet", "a[1]/x.parquet", "hive/000000_0"]
    for row, name in enumerate(names, 1):
        write(tmp_path / "t" / name, id=[row])
    assert sorted(whole(tmp_path, f"{tmp_path}/t/{pattern}")["id"].tolist()) == ids


def test_parts_may_differ_in_width_and_in_the_order_of_their_columns(tmp_path):
    write(tmp_path / "t/1.parquet", id=pa.array([1], pa.int8()), x=pa.array([[0.5]], pa.list_(pa.float32(), 1)), y=[[]])
    write(tmp_path / "t/2.parquet", y=[[7]], x=[[1.5, 2.5]], id=[2**40])
    batch = plain(whole(tmp_path, tmp_path / "t"))
    assert (batch["id"], batch["x"], batch["y"]) == ([1, 2**40], [[0.5, 0], [1.5, 2.5]], [[0], [7]])


@pytest.mark.parametrize("other", [{"v": ["x"]}, {"v": [1.5]}, {"v": [[1]]}, {"w": [1]}])
def test_conflicting_parts_are_named_with_the_column(tmp_path, other):
    write(tmp_path / "t/a.parquet", id=[1], v=[1])
    write(tmp_path / "t/b.parquet", id=[2], **other)
    message = refusal(tmp_path, tmp_path / "t")
    assert "a.parquet" in message and "b.parquet" in message and "column v" in message
    assert plain(whole(tmp_path, tmp_path / "t", columns=["id"])) == {"id": [1, 2]}


def _spoil(path, start, stop):
    content = bytearray(path.read_bytes())
    content[start:stop] = b"\xff" * (stop - start)
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(path.read_bytes()[:-20]), lambda path: _spoil(path, 4, 60)]
)
def test_a_corrupt_part_is_named(tmp_path, damage):
    write(tmp_path / "t/a.parquet", id=range(100))
    damage(write(tmp_path / "t/b.parquet", id=range(100)))
    assert "b.parquet cannot be read" in refusal(tmp_path, tmp_path / "t")


@pytest.mark.parametrize(
    "files, train, words",
    [
        ({"train.parquet": b"x"}, "trian.parquet", "did you mean train.parquet?"),
        ({"t.parquet": b""}, "t.parquet", "is empty"),
        ({"t/_SUCCESS": b""}, "t", "holds no Parquet"),
        ({"t/a.csv": b"v\n1"}, "t/*.parquet", "holds no Parquet"),
        ({"t.xlsx": b"PK\x03\x04"}, "t.xlsx", "is not Parquet, CSV"),
        ({"t.csv": b"PK\x03\x04\x14"}, "t.csv", "spreadsheet"),
        ({"t.csv": gzip.compress(b"v\n1")}, "t.csv", "must end with .gz"),
        ({"t/a.csv": b"v\n1", "t/b.parquet": b"PAR1"}, "t", "mixes formats"),
        ({"t/_delta_log/0.json": b"{}", "t/a.parquet": b"PAR1"}, "t", "Delta table"),
        ({"t/a.csv": b"v\n1", "t/b.csv.zip": b"PK"}, "t", "b.csv.zip may hold rows"),
        ({"t/part-0.csv": b"v\n1", "t/part-1.txt": b"v\n2"}, "t", "part-1.txt may hold rows"),
        ({"t/000000_0": b"PAR1", "t/000001_0": bytes(4)}, "t", "000001_0 may hold rows"),
        ({"t/a.jsonl": b'{"v":1}', "t/b.json": b'{"v":2}\n{"v":3}'}, "t", "b.json may hold rows"),
        ({"t/data-0.arrow": b"A", "t/dataset_info.json": b"{}"}, "t", "data-0.arrow cannot be read"),
        ({"t/a.csv": b"v\n1", "t/b.orc": b"ORC"}, "t", "b.orc may hold rows"),
        ({"t.arrow": b"version https://git-lfs.github.com/spec/v1"}, "t.arrow", "git lfs pull"),
    ],
)
def test_what_is_no_table_is_refused_with_the_reason(tmp_path, files, train, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path, tmp_path / train)
    assert message.startswith("data.train: ") and words in message


def test_what_only_accompanies_the_parts_is_passed_over(tmp_path):
    beside = ["part-0.zip", "part-0.json", "part-0.jsonl.dvc", "part-1.jsonl.md5", "info.json", "README.md", "a.txt"]
    (tmp_path / "t").mkdir()
    for name in ["part-0.jsonl", *beside]:
        (tmp_path / "t" / name).write_text('{"v": 1}\n')
    assert plain(whole(tmp_path, tmp_path / "t")) == {"v": [1]}


@pytest.mark.parametrize(
    "key, value, words", [("valid", "10%", "0.1"), ("valid", "0,1", "0.1"), ("memory", 512, "2GB")]
)
def test_a_share_or_size_written_another_way_is_refused_with_an_example(tmp_path, key, value, words):
    with pytest.raises(InputError, match=f"data.{key}: .*{words}"):
        config_for(tmp_path, "t.csv", **{key: value})


def test_a_table_without_rows_is_refused(tmp_path):
    assert "has no rows" in refusal(tmp_path, write(tmp_path / "t.parquet", v=pa.array([], pa.int64())))


def test_a_broken_link_is_not_passed_over(tmp_path):
    write(tmp_path / "t/a.parquet", id=[1])
    (tmp_path / "t/b.parquet").symlink_to(tmp_path / "gone")
    assert "b.parquet" in refusal(tmp_path, tmp_path / "t")


def test_named_validation_sets_are_checked_and_kept_in_stored_order(tmp_path):
    train, a = write(tmp_path / "t.parquet", id=range(9)), write(tmp_path / "a.parquet", id=range(20))
    assert refusal(tmp_path, train, valid={"near": a, "far": tmp_path / "gone.csv"}).startswith("data.valid.far: ")
    _, sets = opened_with_valid(tmp_path, train, valid={"near": a, "far": train})
    assert {name: column(epoch_of(source, epoch=-1)) for name, source in sets.items()} == {
        "near": list(range(20)),
        "far": list(range(9)),
    }
    assert list(opened_with_valid(tmp_path, train, valid=a)[1]) == [None]
    assert opened_with_valid(tmp_path, train)[1] == {}


def test_small_data_leaves_nothing_in_the_cache(tmp_path):
    (tmp_path / "v.csv").write_text("id\n1\n")
    assert not cache_of(prepared(tmp_path, write(tmp_path / "t.parquet", id=[1]), valid=tmp_path / "v.csv")).exists()


@pytest.mark.parametrize("memory", ["2GB", "20kB"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, suffix, memory):
    def fingerprint(folder, ids):
        path = write(tmp_path / folder / f"t.{suffix}", id=ids)
        if suffix == "csv":
            path.write_text("\n".join(map(str, ["id", *ids])))
        return opened(tmp_path, path, memory=memory).fingerprint

    ids = list(range(3000))
    original = fingerprint("a", ids)
    assert fingerprint("elsewhere", ids) == original
    assert fingerprint("a", [*ids[:5], 6, 5, *ids[7:]]) != original


def test_a_file_that_changes_under_a_run_is_named(tmp_path):
    source = opened(tmp_path, write(tmp_path / "t.parquet", id=range(10)))
    write(tmp_path / "t.parquet", id=range(20))
    with pytest.raises(InputError, match=r"t\.parquet has changed"):
        epoch_of(source)


def _stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_huge_row_group_is_converted_once_and_again_if_that_was_cut_short(tmp_path):
    path, cache = write(tmp_path / "t.parquet", id=np.arange(50_000)), tmp_path / "run/prepared"
    order = column(epoch_of(opened(tmp_path, path, memory="200kB"), 500))
    assert sorted(order) == list(range(50_000))
    first = _stamps(cache)
    prepared(tmp_path, path, memory="200kB", seed=1, batch_size=3)
    assert _stamps(cache) == first != {}

    [manifest], [part] = cache.glob("*/table.json"), cache.glob("*/*.blocks")
    manifest.unlink()
    os.truncate(part, 100)
    assert column(epoch_of(opened(tmp_path, path, memory="200kB"), 500)) == order


def test_a_damaged_or_missing_copy_is_reported(tmp_path):
    config = prepared(tmp_path, write(tmp_path / "t.parquet", id=np.arange(50_000)), memory="200kB")
    _spoil(next(tmp_path.glob("run/prepared/*/*.blocks")), 5000, 5004)
    with pytest.raises(InputError, match="is damaged; delete"):
        epoch_of(data.open_train(config, cache_of(config)), 500)
    shutil.rmtree(tmp_path / "run/prepared")
    with pytest.raises(InputError, match="converted copy is not in"):
        data.open_train(config, cache_of(config))


def test_a_row_too_large_to_stream_is_refused_with_the_memory_it_needs(tmp_path):
    path = write(tmp_path / "t.parquet", blob=[b"x" * 1_500_000, b"y"])
    with pytest.raises(InputError, match=r"raise data\.memory to at least 73MB"):
        opened(tmp_path, path, memory="1MB")
