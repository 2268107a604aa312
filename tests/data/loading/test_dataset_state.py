import datetime
import functools
import itertools
import multiprocessing
import os
import random
import subprocess
import tarfile
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tablekit import (
    cache_of,
    column,
    config_for,
    epoch_of,
    opened,
    opened_with_valid,
    prepared,
    refusal,
    share,
    validation_of,
    write,
)
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from distrain import data
from distrain.data.loading import content
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch
from distrain.seeding import Purpose, derive, seed_globals

pytestmark = pytest.mark.processes  # a Dataset is checked, and loaded, in forks

ROWS = 12
GLOBAL = np.random.default_rng(0)


class Rows(torch.utils.data.Dataset):
    """`value` is given the Dataset and an index. The other arguments become attributes."""

    def __init__(self, value, rows=ROWS, first=0, **held):
        self.value, self.rows, self.first = value, rows, first
        vars(self).update(held)

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return {"id": self.first + index, "v": self.value(self, index)}


def values(source, parts):
    found = {}
    for part, batch in zip(parts, source.read(parts), strict=True):
        found |= {(part.epoch, row): value for row, value in zip(column([batch]), column([batch], "v"), strict=True)}
    return found


def in_two_ways(folder, build, size=None, **settings):
    """Two epochs in one process; and the second one on two workers with loaders, after a restart."""
    whole = values(opened(folder, build, batch_size=4, **settings), share(ROWS, 4, size=size, epochs=2))
    config, resumed = prepared(folder, build, batch_size=4, loaders=2, **settings), {}
    for rank in (0, 1):
        parts = share(ROWS, 4, size=size or 1, rank=rank, workers=2, epochs=2, first=3)
        resumed |= values(data.open_train(config, cache_of(config)), parts)
    return whole, resumed


def lazily(self, index):
    if not hasattr(self, "rng"):
        self.rng = np.random.default_rng(get_worker_info().id)
    return self.rng.random()


def for_each_process(self, index):
    return self.rngs.setdefault(os.getpid(), random.Random(os.getpid())).random()


def late_and_nested(self, index):
    if index < 9:
        return random.random()
    self.noise.rng = self.noise.rng or torch.Generator()
    return torch.rand((), generator=self.noise.rng, dtype=torch.float64).item()


def after_a_lazy_model(self, index):
    if self.model is None:
        self.model = torch.nn.Linear(2, 2)
    return torch.rand((), dtype=torch.float64).item()


class Slotted:
    __slots__ = ("rng",)
    shared = random.Random(1)

    def __init__(self):
        self.rng = np.random.RandomState(1)

    def __call__(self, *_):
        return self.rng.rand() + self.shared.random()


def in_a_closure():
    rng = np.random.default_rng()
    return Rows(lambda self, index: rng.random())


def wrapped():
    parts = [Rows(lambda self, _: self.rng.random(), 6, first, rng=random.Random(0)) for first in (0, 6)]
    return Subset(ConcatDataset(parts), range(ROWS))


RANDOM = {
    "nested": lambda: Rows(lambda self, _: self.steps[0]["noise"](), steps=[{"noise": random.Random(3).random}]),
    "closure": in_a_closure,
    "partial": lambda: Rows(functools.partial(lambda rng, *_: rng.rand(), np.random.RandomState(2))),
    "global": lambda: Rows(lambda *_: GLOBAL.random()),
    "slots and class": lambda: Rows(Slotted()),
    "wrapped": wrapped,
    "lazy": lambda: Rows(lazily),
    "for each process": lambda: Rows(for_each_process, rngs={}),
    "late": lambda: Rows(late_and_nested, noise=SimpleNamespace(rng=None)),
    "lazy model": lambda: Rows(after_a_lazy_model, model=None),
    "unseeded": lambda: Rows(lambda *_: np.random.default_rng().random() + random.Random().random()),
    "seeded anew": lambda: Rows(lambda *_: random.seed() or np.random.seed() or random.random() + np.random.rand()),
    "from the loader's seed": lambda: Rows(lambda _, index: random.Random(get_worker_info().seed + index).random()),
}


@pytest.mark.parametrize("build", RANDOM.values(), ids=RANDOM)
def test_a_rows_own_noise_is_new_in_each_epoch_and_the_same_for_any_workers_loaders_and_restart(tmp_path, build):
    whole, resumed = in_two_ways(tmp_path, build)
    assert len(set(whole.values())) == 2 * ROWS
    assert resumed == {key: value for key, value in whole.items() if key[0] == 1}


class DrawnOnce(Rows):
    @functools.cached_property
    def table(self):
        return self.rng.random(ROWS)


def test_what_a_dataset_draws_once_on_first_use_follows_its_own_seed(tmp_path):
    found = in_two_ways(tmp_path, lambda: DrawnOnce(lambda self, i: self.table[i], rng=np.random.default_rng(4)))
    expected = np.random.default_rng(4).random(ROWS)
    assert all(value == expected[row] for each in found for (_, row), value in each.items())


def test_seeding_anew_is_random_again_once_rows_have_been_read(tmp_path):
    def draws():
        epoch_of(opened(tmp_path, RANDOM["seeded anew"]))
        random.seed()
        return {random.random(), random.Random().random(), np.random.default_rng().random()}

    assert len(draws() | draws()) == 6


def stamped(self, index):
    began = time.perf_counter()
    stamps = {"at": time.time(), "ns": time.time_ns(), "tick": began, "date": datetime.datetime.now().isoformat()}
    return stamps | {"load_time": time.perf_counter() - began, "trace": str(uuid.uuid4()), "x": self.x}


def test_stamps_of_the_reading_are_neither_state_nor_changed_data(tmp_path):
    def fingerprint(x):
        config = prepared(tmp_path, lambda: Rows(stamped, x=x))
        return data.fingerprints(config, cache_of(config))["data.train"]

    before = fingerprint(1)
    assert data.change_in(before, fingerprint(1)) is None and data.change_in(before, fingerprint(2))


def test_batches_that_differ_only_in_the_loader_that_read_them_count_as_the_same(tmp_path):
    def first_batch(x):
        source = opened(tmp_path, lambda: Rows(lambda *_: (os.getpid(), x)), loaders=1)
        return content.sketch(1, lambda _: list(source.read([MicroBatch(0, 0, 0, 0, 4)])), lambda: False)

    before = first_batch(1)
    assert content.changed_rows(before, first_batch(1)) is None and content.changed_rows(before, first_batch(2))


def test_a_dataset_with_a_pool_of_threads_is_read_in_loaders_and_has_a_fingerprint(tmp_path):
    def pooled(factor):
        def build():
            pool = ThreadPoolExecutor(1)
            return Rows(
                lambda self, i: self.pool.submit(int, i * factor).result(), pool.submit(int, ROWS).result(), pool=pool
            )

        return prepared(tmp_path, build, loaders=1, shuffle=False)

    one, other = (data.fingerprints(config, cache_of(config))["data.train"] for config in (pooled(1), pooled(2)))
    assert data.change_in(one, other)
    config = pooled(1)
    assert column(epoch_of(data.open_train(config, cache_of(config))), "v") == list(range(ROWS))


class Jitter:
    rng = None

    def __call__(self, batch):
        self.rng = self.rng or np.random.default_rng(0)
        return batch | {"v": torch.tensor(self.rng.random(len(batch["id"])))}


@pytest.mark.parametrize("kind", ["dataset", "table"])
def test_a_transforms_own_noise_depends_only_on_the_micro_batch(tmp_path, kind):
    train = write(tmp_path / "t.parquet", id=range(ROWS)) if kind == "table" else lambda: Rows(lambda *_: 0)
    whole, resumed = in_two_ways(tmp_path, train, 2, transform=Jitter)
    assert len(set(whole.values())) == 2 * ROWS and len(resumed) == ROWS and resumed.items() <= whole.items()


def test_an_image_and_its_mask_keep_their_common_noise_and_the_global_generators_their_numbers(tmp_path):
    def noises(self, index):
        return torch.tensor([self.image.random(), self.mask.random(), random.random()], dtype=torch.float64)

    source = opened(tmp_path, lambda: Rows(noises, image=random.Random(7), mask=random.Random(7)))
    for (epoch, index), (image, mask, other) in values(source, share(ROWS, 4, epochs=2)).items():
        seed_globals(derive(0, Purpose.ROW, epoch, index))
        assert image == mask != other == random.random()


def test_a_builder_that_draws_from_a_global_generator_gives_one_training_set_and_another_to_validate(tmp_path):
    def build():
        return [{"v": value} for value in GLOBAL.random(4)]

    expected = np.random.default_rng(0).random(4).tolist()
    for _ in range(2):
        train, valid = opened_with_valid(tmp_path, build, valid=build, shuffle=False)
        assert column(epoch_of(train), "v") == expected != column(validation_of(valid[None]), "v")


def from_file(self, index):
    self.file.seek(index * 10_000)
    time.sleep(0.002)  # another loader gets its turn
    return self.file.read(1)[0]


def from_child(self, index):
    self.child.stdin.write(bytes([index]))
    time.sleep(0.002 * (index % 3))
    return self.child.stdout.read(1)[0]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("kind", ["file", "zip", "tar", "pipe"])
def test_loaders_do_not_share_the_position_in_an_open_file_or_a_connection(tmp_path, kind):
    (tmp_path / "file").write_bytes(b"".join(bytes([index]) * 10_000 for index in range(ROWS)))
    with zipfile.ZipFile(tmp_path / "zip", "w") as zipped, tarfile.open(tmp_path / "tar", "w") as tarred:
        zipped.write(tmp_path / "file", "file")
        tarred.add(tmp_path / "file", "file")

    def build():
        if kind == "pipe":
            return Rows(from_child, child=subprocess.Popen("cat", bufsize=0, stdin=-1, stdout=-1))
        if kind == "tar":
            return Rows(from_file, file=tarfile.TarFile(tmp_path / "tar").extractfile("file"))
        path = tmp_path / "file" if kind == "file" else zipfile.Path(tmp_path / "zip", "file")
        return Rows(from_file, file=path.open("rb"))

    found = values(opened(tmp_path, build, loaders=2), share(ROWS, 2, epochs=3))
    assert found == {(epoch, index): index for epoch in range(3) for index in range(ROWS)}


def counting(give):
    def value(self, index):
        self.calls += 1
        return give(self, index)

    return lambda: Rows(value, calls=0, cache={})


def in_place(self, index):
    self.stored[index] += 1
    return self.stored[index]


@pytest.mark.parametrize(
    "build, culprit",
    [
        (counting(lambda self, _: self.calls), "Rows.calls"),
        (counting(lambda self, _: self.calls > 5000), "Rows.calls"),
        (lambda: Rows(lambda self, _: next(self.turns), turns=itertools.cycle([0, 1])), "Rows.turns"),
        (lambda: Rows(lambda self, index: self.cache.setdefault(index, random.random()), cache={}), "Rows.cache"),
        (lambda: Rows(in_place, stored=np.zeros(ROWS)), "Rows.stored"),
        (lambda: Rows(lambda *_: random.SystemRandom().random()), "['v'] of row 0 of Rows"),
    ],
)
def test_rows_that_depend_on_what_was_read_before_are_refused_by_name(tmp_path, build, culprit):
    message = refusal(tmp_path, build)
    assert message.startswith("data.train: ") and culprit in message


class EveryHundredth:
    batches = size = 0

    def __call__(self, batch):
        self.batches += 1
        self.size += self.batches % 100 == 0
        return batch | {"size": self.size}


@pytest.mark.parametrize("kind", ["dataset", "table"])
def test_a_transform_that_counts_its_batches_is_refused_by_name(tmp_path, kind):
    train = write(tmp_path / "t.parquet", id=range(ROWS)) if kind == "table" else lambda: Rows(lambda *_: 0)
    with pytest.raises(InputError, match=r"the batch that .*EveryHundredth made .* EveryHundredth\.batches"):
        prepared(tmp_path, train, transform=EveryHundredth)


def test_a_cache_and_a_tally_are_no_fault_and_the_checks_leave_no_trace_on_them(tmp_path):
    dataset = counting(lambda self, index: self.cache.setdefault(index, index * 2))()
    source = opened(tmp_path, lambda: dataset, shuffle=False)
    assert (dataset.calls, dataset.cache) == (0, {})
    assert column(epoch_of(source), "v") == list(range(0, 2 * ROWS, 2)) and dataset.calls == ROWS


class ByEpoch(Rows):
    def __init__(self, rows=ROWS, first=0):
        super().__init__(lambda self, _: self.told, rows, first, told="")

    def set_epoch(self, epoch):
        self.told += str(epoch)


class Forwarding(Rows):
    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


def inner(self, index):
    return self.inner[index]["v"]


WRAPPED = {
    "alone": ByEpoch,
    "torch's wrappers": lambda: Subset(ConcatDataset([ByEpoch(6), ByEpoch(6, 6)]), range(ROWS)),
    "an attribute": lambda: Rows(inner, inner=ByEpoch()),
    "passed on": lambda: Forwarding(inner, inner=ByEpoch()),
}


@pytest.mark.parametrize("build", WRAPPED.values(), ids=WRAPPED)
def test_set_epoch_is_called_once_for_each_epoch_in_order_also_after_a_restart(tmp_path, build):
    whole, resumed = in_two_ways(tmp_path, build)
    assert whole == {(epoch, row): told for epoch, told in enumerate(["0", "01"]) for row in range(ROWS)}
    assert resumed == {(1, row): "01" for row in range(ROWS)}


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_look_back_at_an_earlier_epoch_and_a_validation_leave_the_training_at_its_own(tmp_path, loaders):
    train, valid = opened_with_valid(tmp_path, ByEpoch, valid=0.25, loaders=loaders)
    feed = train.read(share(9, 3, epochs=3, first=6))
    assert next(feed)["v"] == ["012"] * 3
    assert column(train.read([MicroBatch(5, 0, 1, 6, 9)]), "v") == ["01"] * 3
    assert column(validation_of(valid[None]), "v") == ["0"] * 3
    assert column(feed, "v") == ["012"] * 6


class Shared(Rows):
    def set_epoch(self, epoch):
        self.epoch.value = epoch


def test_an_epoch_in_shared_memory_is_not_moved_under_a_loader(tmp_path):
    def slow(self, index):
        time.sleep(0.02 * (index == ROWS - 1))
        return self.epoch.value

    source = opened(tmp_path, lambda: Shared(slow, epoch=multiprocessing.Value("i")), loaders=2, shuffle=False)
    assert all(value == epoch for (epoch, _), value in values(source, share(ROWS, 2, epochs=3)).items())


def test_training_and_validation_may_share_the_object_that_keeps_the_epoch(tmp_path):
    dataset = Shared(lambda self, _: self.epoch.value, epoch=SimpleNamespace(value=0))
    train, valid = opened_with_valid(tmp_path, lambda: dataset, valid=0.25)
    for epoch in (0, 1, 1, 2):
        assert set(column(epoch_of(train, epoch=epoch), "v")) == {epoch}
        assert set(column(validation_of(valid[None]), "v")) == {0}


class Strength:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, batch):
        return batch | {"v": [self.epoch] * len(batch["id"])}


def test_a_tables_transform_is_told_the_epoch(tmp_path):
    whole, resumed = in_two_ways(tmp_path, write(tmp_path / "t.parquet", id=range(ROWS)), transform=Strength)
    assert all(value == epoch for (epoch, _), value in [*whole.items(), *resumed.items()])


class Growing(Rows):
    def set_epoch(self, epoch):
        self.rows += epoch * self.more
        self.odds = [1 + epoch] + [1] * (ROWS - 1)


def test_a_set_epoch_that_changes_the_length_or_the_weights_is_refused(tmp_path):
    message = refusal(tmp_path, lambda: Growing(lambda *_: 0, more=1))
    assert "set_epoch(1) changed the length of Growing from 12 to 13" in message
    source = opened(tmp_path, lambda: Growing(lambda *_: 0, more=0, odds=[1] * ROWS), weights="odds")
    with pytest.raises(InputError, match=r"data\.weights: set_epoch\(1\) changed odds"):
        epoch_of(source, epoch=1)


def test_a_name_with_a_colon_is_code_unless_it_is_a_url_or_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "colon_rows.py").write_text("def three():\n    return [{'id': row} for row in range(3)]\n")
    write(tmp_path / "day:one" / "t.parquet", id=[7])
    named = {"module": "colon_rows:three", "folder": "day:one"}
    train, valid = opened_with_valid(tmp_path, "colon_rows.py:three", valid=named, shuffle=False)
    assert [column(validation_of(each)) for each in (train, *valid.values())] == [[0, 1, 2], [0, 1, 2], [7]]
    for path in ("s3://bucket/a:b", "file:///rows.py:three", "logs:day.csv", "at 12:30", "data/a:b"):
        assert config_for(tmp_path, path).data.train.endswith(path)
