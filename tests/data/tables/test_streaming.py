import errno
import gc
import itertools
import threading
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tablekit import cache_of, column, epoch_of, opened, prepared, share, write

from distrain import data
from distrain.data import retries
from distrain.data.formats.parquet import ParquetTable
from distrain.errors import RunFailed
from distrain.schedule.plan import MicroBatch
from distrain.storage import Location

ROWS, GROUP, MEMORY = 40_000, 100, "2MB"
GROUPS = ROWS // GROUP


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Five times `MEMORY`, in parts that can be streamed as they are."""
    x = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(ROWS * 60, np.float32), 60)
    folder = tmp_path_factory.mktemp("table")
    for at in range(0, ROWS, GROUP):
        write(folder / f"part-{at}.parquet", id=np.arange(at, at + GROUP), x=x[at : at + GROUP])
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The row groups that are fetched."""
    fetched, read = [], ParquetTable.read
    monkeypatch.setattr(ParquetTable, "read", lambda self, block, *a: fetched.append(block) or read(self, block, *a))
    return fetched


def test_each_of_four_workers_reads_little_more_than_a_quarter(tmp_path, table, reads):
    config, seen = prepared(tmp_path, table, memory=MEMORY, batch_size=128), []
    for rank in range(4):
        reads.clear()
        parts = share(ROWS, 128, rank=rank, workers=4, accumulate={0: 2})
        seen += column(data.open_train(config, cache_of(config)).read(parts))
        assert 0.24 * GROUPS <= len(reads) <= 0.3 * GROUPS
    assert sorted(seen) == list(range(ROWS))
    assert not list(tmp_path.glob("run/prepared/*/*.blocks"))


def test_resuming_late_reads_no_more_than_starting(tmp_path, table, reads):
    def fetched(epoch, place):
        source = opened(tmp_path, table, memory=MEMORY, batch_size=64)
        assert not reads
        assert len(column(source.read([MicroBatch(0, 0, epoch, place, place + 64)]))) == 64
        return len([reads.pop() for _ in list(reads)])

    assert fetched(0, 0) == 16  # a row group for each lane
    assert fetched(1000, 36_032) == 16


def test_a_pass_holds_no_more_than_the_budget(tmp_path, table):
    source = opened(tmp_path, table, memory=MEMORY, batch_size=64)
    gc.collect()
    before = pa.total_allocated_bytes()
    assert 500_000 < max(pa.total_allocated_bytes() - before for _ in source.read(share(ROWS, 64))) < 2_000_000


def test_a_footer_too_large_for_the_budget_is_not_held_by_workers(tmp_path, reads):
    source = opened(tmp_path, write(tmp_path / "t.parquet", 200, id=np.arange(160_000)), memory=MEMORY)
    reads.clear()
    assert sorted(column(epoch_of(source, 1000))) == list(range(160_000)) and not reads


def test_lists_whose_length_changes_from_block_to_block_are_padded_like_any_others(tmp_path):
    lists = [[row] * (1 + row // 500 if row < 3000 else row % 3) for row in range(4000)]
    source = opened(tmp_path, write(tmp_path / "t.parquet", 50, id=range(4000), x=lists), memory="100kB")
    batches = epoch_of(source, 32)
    for row, padded, length in zip(*(column(batches, name) for name in ("id", "x", "x_length")), strict=True):
        assert padded == lists[row] + [0] * (len(padded) - length)


def test_repeated_text_counts_at_its_decoded_size(tmp_path):
    path = write(tmp_path / "t.parquet", 20, text=["a" * 1000, "b" * 1000] * 5000)
    source = opened(tmp_path, path, memory=MEMORY, batch_size=64)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in source.read(share(10_000, 64))) < 2_000_000


def test_a_second_reading_leaves_the_first_undisturbed_and_closing_ends_its_threads(tmp_path, table):
    source, threads = opened(tmp_path, table, memory=MEMORY, batch_size=64), set(threading.enumerate())
    endless = (MicroBatch(0, 0, epoch, at, at + 64) for epoch in itertools.count() for at in range(0, ROWS, 64))
    main = source.read(endless)
    early = column(itertools.islice(main, 100))
    assert column(source.read([MicroBatch(0, 0, 0, 64, 128)])) == early[64:128]
    assert early + column(itertools.islice(main, 100)) == source.row_ids(0, 0, 200 * 64)
    assert set(threading.enumerate()) - threads
    main.close()
    assert not set(threading.enumerate()) - threads


@pytest.mark.parametrize("memory", ["2GB", MEMORY])
def test_a_dropped_source_frees_its_rows_at_once(tmp_path, table, memory):
    config = prepared(tmp_path, table, memory=memory)
    gc.collect()
    gc.disable()
    try:
        before, source = pa.total_allocated_bytes(), data.open_train(config, cache_of(config))
        reading, alive = source.read(share(ROWS, 8)), weakref.ref(source)
        next(reading)
        reading.close()
        del source
        assert alive() is None and pa.total_allocated_bytes() - before < 100_000
    finally:
        gc.enable()


class Flaky:
    """A file system on which opening a file fails whenever `fails` says so."""

    def __init__(self, real, fails):
        self.real, self.fails = real, fails

    def __getattr__(self, name):
        return getattr(self.real, name)

    def open_input_file(self, path):
        if error := next(self.fails):
            raise error
        return self.real.open_input_file(path)


@pytest.fixture
def failing(monkeypatch):
    def install(errors):
        real = Location.filesystem.fget
        monkeypatch.setattr(retries, "PAUSES", (0.0,) * 5)
        monkeypatch.setattr(Location, "filesystem", property(lambda self: Flaky(real(self), errors)))

    return install


@pytest.mark.parametrize("kind", ["streamed", "one row group", "text"])
@pytest.mark.slow
def test_passing_storage_errors_change_nothing(tmp_path, table, failing, caplog, kind):
    path = table if kind == "streamed" else write(tmp_path / "t.parquet", id=np.arange(ROWS * 4))
    if kind == "text":
        (path := tmp_path / "t.csv").write_text("\n".join(map(str, ["id", *range(ROWS * 5)])))
    calm = column(epoch_of(opened(tmp_path / "calm", path, memory=MEMORY), 1000))
    slow_down = OSError("When reading: AWS Error SLOW_DOWN during GetObject operation")
    failing(itertools.cycle([OSError(errno.EIO, "Input/output error"), None, None, None, slow_down, *[None] * 20]))
    assert column(epoch_of(opened(tmp_path / "rough", path, memory=MEMORY), 1000)) == calm
    assert "trying again" in caplog.text


def test_an_error_in_the_middle_of_a_huge_row_group_repeats_and_drops_no_row(tmp_path, failing, monkeypatch):
    class Breaking:
        armed = True

        def __init__(self, **options):
            self.real = pq.ParquetReader(**options)

        def __getattr__(self, name):
            return getattr(self.real, name)

        def iter_batches(self, *args, **options):
            for number, batch in enumerate(self.real.iter_batches(*args, **options)):
                if number == 3 and Breaking.armed:
                    Breaking.armed = False
                    raise ConnectionResetError
                yield batch

    path = write(tmp_path / "t.parquet", id=np.arange(200_000))
    failing(itertools.repeat(None))
    monkeypatch.setattr(pq.core, "ParquetReader", Breaking)
    assert column(epoch_of(opened(tmp_path, path, memory="1MB", shuffle=False), 5000)) == list(range(200_000))
    assert not Breaking.armed


def test_a_lasting_error_ends_the_run_with_the_files_name(tmp_path, table, failing):
    source = opened(tmp_path, table, memory=MEMORY)
    failing(itertools.repeat(OSError(errno.EIO, "Input/output error")))
    with pytest.raises(RunFailed, match=r"part-\d+\.parquet could not be read in 6 tries"):
        epoch_of(source)


@pytest.mark.processes
def test_tables_and_their_converted_copies_may_lie_on_an_object_store(tmp_path, s3):
    for part in range(3):
        path = write(tmp_path / f"t/fold={part}/part.parquet", id=np.arange(part * 4000, (part + 1) * 4000))
        (Location(s3) / f"t/fold={part}/part.parquet").write(path.read_bytes())
    (Location(s3) / "t/_SUCCESS").write(b"")
    (Location(s3) / "v.csv.gz").write(pa.compress(b"id;v\n1;0,5\n", "gzip", asbytes=True))
    local = opened(tmp_path, tmp_path / "t", memory="500kB", batch_size=64)
    config = prepared(s3, f"{s3}/t/*/*.parquet", memory="500kB", batch_size=64, valid=f"{s3}/v.csv.gz")
    remote = data.open_train(config, cache_of(config))
    assert remote.fingerprint == local.fingerprint and cache_of(config).names()
    batches = epoch_of(remote, 1000)
    assert column(batches) == column(epoch_of(local, 1000))
    assert column(batches, "fold") == [row // 4000 for row in column(batches)]
    assert column(epoch_of(data.open_valid(config, cache_of(config))[None], epoch=-1), "v") == [0.5]
