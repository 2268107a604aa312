import multiprocessing
import os
import random
import threading
from collections import Counter, UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tablekit import column, epoch_of, opened, opened_with_valid, plain, refusal, share, validation_of, write

from distrain.data.loading.moving import to_device, unshared
from distrain.errors import InputError


def noise():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows: int = 24):
        self.built = noise()
        self.odds = [row % 2 for row in range(rows)]

    def __len__(self):
        return len(self.odds)

    def __getitem__(self, row):
        assert threading.current_thread() is threading.main_thread()
        return {"id": row, "noise": noise(), "built": self.built}


def jitter(batch, scale: float = 1.0, training: bool = True):
    assert threading.current_thread() is threading.main_thread()
    large = torch.rand(200_000).sum() if batch["id"][0] % 8 == 0 else torch.zeros(())  # torch would use threads
    return batch | {"jitter": scale * noise() * training, "large": large}


def noisy_collate(rows):
    return torch.utils.data.default_collate(rows) | {"collated": noise()}


def test_a_rows_noise_depends_on_its_epoch_and_not_on_its_micro_batch(tmp_path):
    def by_row(epoch, **split):
        found = {}
        for rank in range(split.get("workers", 1)):
            parts = [part for part in share(24, 8, rank=rank, epochs=2, **split) if part.epoch == epoch]
            batches = list(opened(tmp_path, {"use": Noisy}).read(parts))
            found |= zip(column(batches), map(tuple, column(batches, "noise")), strict=True)
        return found

    assert by_row(0) == by_row(0, workers=3, size=2)
    assert len({number for epoch in (0, 1) for row in by_row(epoch).values() for number in row}) == 2 * 24 * 3


def test_resuming_in_a_later_epoch_goes_on_with_that_epochs_order(tmp_path):
    def ids(first):
        parts = [share(24, 4, rank=rank, workers=2, epochs=3, first=first) for rank in (0, 1)]
        steps = zip(*(opened(tmp_path, {"use": Noisy}, batch_size=4).read(own) for own in parts), strict=True)
        return column(batch for step in steps for batch in step)

    unbroken = ids(0)
    assert ids(8) == unbroken[32:]
    epochs = [unbroken[start : start + 24] for start in (0, 24, 48)]
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("kind", ["dataset", "table", "streamed table"])
@pytest.mark.processes
def test_loaders_never_change_a_batch(tmp_path, kind):
    train, options = {"use": Noisy, "rows": 200}, {"collate": noisy_collate}
    if kind != "dataset":
        train = write(tmp_path / "t.parquet", id=range(200), x=[[1.0] * (row % 3) for row in range(200)], t=["a"] * 200)
        options = {"memory": "2GB" if kind == "table" else "4kB"}

    def batches(loaders):
        source = opened(tmp_path, train, loaders=loaders, transform=jitter, **options)
        return [plain(batch) for batch in source.read(iter(share(200, 16, size=8, epochs=2)))]

    alone = batches(0)
    assert batches(2) == alone
    assert len({tuple(batch["jitter"]) for batch in alone}) == len(alone) == 50


def test_loaders_leave_the_global_generator_alone_and_end_with_the_reading(tmp_path):
    source, state = opened(tmp_path, {"use": Noisy}, loaders=2), torch.get_rng_state()
    before = set(multiprocessing.active_children())
    reading = source.read(share(24, 2, epochs=100))
    next(reading)
    assert torch.equal(torch.get_rng_state(), state) and len(set(multiprocessing.active_children()) - before) == 2
    reading.close()
    assert set(multiprocessing.active_children()) <= before


def test_loaders_can_start_for_a_validation_while_a_streamed_reading_is_open(tmp_path):
    path = write(tmp_path / "t.parquet", 50, id=range(5000))
    train, sets = opened_with_valid(tmp_path, path, valid=0.1, memory="20kB", loaders=1, transform=jitter)
    reading = train.read(share(4500, 100))
    first = next(reading)
    held = column(validation_of(sets[None], 100))
    assert sorted(column([first, *reading]) + held) == list(range(5000))


def test_building_is_seeded_and_validation_draws_the_same_numbers_each_time(tmp_path):
    def built(seed):
        noise()
        return epoch_of(opened(tmp_path, {"use": Noisy}, seed=seed))[0]["built"][0].tolist()

    assert built(0) == built(0) != built(1)
    valid = opened_with_valid(tmp_path, {"use": Noisy}, valid={"use": Noisy})[1][None]
    assert column(validation_of(valid), "noise") == column(validation_of(valid), "noise")


class Shift:
    def __init__(self, by: Path):
        self.by = int(by.read_text())

    def __call__(self, batch, training):
        return {"id": batch["id"] + self.by * training}


def test_a_transform_takes_arguments_and_learns_whether_it_is_training(tmp_path):
    path = write(tmp_path / "t.parquet", id=[1, 2])
    (tmp_path / "by").write_text("10")
    train, sets = opened_with_valid(tmp_path, path, valid=path, transform={"use": Shift, "by": str(tmp_path / "by")})
    assert (sorted(column(epoch_of(train))), column(validation_of(sets[None]))) == ([11, 12], [1, 2])
    once, twice = (epoch_of(opened(tmp_path, path, transform={"use": jitter, "scale": scale}))[0] for scale in (1, 2))
    assert torch.equal(2 * once["jitter"], twice["jitter"])
    assert "did you mean scale?" in refusal(tmp_path, path, transform={"use": jitter, "scael": 2})


def test_a_dataset_has_the_same_orders_as_a_table(tmp_path):
    train, sets = opened_with_valid(tmp_path, {"use": Noisy}, valid=0.25)
    held = column(validation_of(sets[None]))
    assert len(held) == 6 and sorted(held + column(epoch_of(train))) == list(range(24))
    drawn = column(epoch_of(opened(tmp_path, {"use": Noisy}, weights="odds")))
    assert Counter(drawn) == dict.fromkeys(range(1, 24, 2), 2)
    grouped = epoch_of(opened(tmp_path, {"use": Noisy}, group_by_length="odds", batch_size=4), 4)
    assert all(len(set((batch["id"] % 2).tolist())) == 1 for batch in grouped)
    assert "did you mean odds?" in refusal(tmp_path, {"use": Noisy}, weights="odd")
    assert "one number for each of its 24 rows" in refusal(tmp_path, {"use": Noisy}, weights="built")


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    "use, words",
    [
        (Endless, "__len__ and __getitem__, the path of a table"),
        (lambda: iter([1]), "IterableDataset or iterator"),
        (lambda: torch.utils.data.DataLoader([1]), "return its Dataset"),
        (lambda: {"train": [1], "test": [2]}, "a mapping of train, test"),
        (list, "empty data set"),
        (lambda: None, "gives a NoneType"),
        (lambda: Path("/no/such/file").read_text(), "raised FileNotFoundError"),
    ],
)
def test_what_is_no_map_style_dataset_gets_a_message_that_says_what_to_use(tmp_path, use, words):
    message = refusal(tmp_path, {"use": use})
    assert message.startswith("data.train: ") and words in message


@pytest.mark.parametrize("loaders", [0, 1])
def test_rows_that_do_not_stack_point_to_collate(tmp_path, loaders):
    source = opened(tmp_path, {"use": lambda: [torch.ones(1), torch.ones(2)]}, loaders=loaders)
    with pytest.raises(InputError, match=r"^data\.collate: .* pads or joins"):
        epoch_of(source)


def test_hugging_face_datasets_are_map_style_data(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(6), "x": [[row, 0.5] for row in range(6)], "w": [0, 0, 0, 1, 1, 1]})
    [batch] = epoch_of(opened(tmp_path, {"use": lambda: rows}, columns=["id", "x"], weights="w"))
    assert batch["x"].dtype == torch.float32 and sorted(batch["id"].tolist()) == [3, 3, 4, 4, 5, 5]
    assert plain(batch) == {"id": batch["id"].tolist(), "x": [[row, 0.5] for row in batch["id"].tolist()]}

    augmented = rows.with_transform(lambda some: {"noise": [random.random() for _ in some["id"]]})
    source = opened(tmp_path, {"use": lambda: augmented})
    assert column(epoch_of(source, 2), "noise") == column(epoch_of(source, 3), "noise")
    assert "IterableDataset" in refusal(tmp_path, {"use": lambda: rows.to_iterable_dataset()})
    assert "a mapping of train" in refusal(tmp_path, {"use": lambda: datasets.DatasetDict(train=rows)})


def test_a_hugging_face_fingerprint_follows_text_and_integers_but_not_rounding(tmp_path):
    datasets = pytest.importorskip("datasets")

    def fingerprint(**changed):
        rows = datasets.Dataset.from_dict({"text": ["a", "b"], "tokens": [[1], [2, 3]], "x": [0.1, 0.2]} | changed)
        return opened(tmp_path, {"use": lambda: rows}).fingerprint

    assert fingerprint(x=[0.1, 0.2000001]) == fingerprint()
    assert len({fingerprint(), fingerprint(text=["b", "a"]), fingerprint(tokens=[[1], [2, 4]])}) == 3


def test_a_transform_that_returns_nothing_is_told_so(tmp_path):
    source = opened(tmp_path, write(tmp_path / "t.parquet", id=[1]), transform={"use": lambda batch: None})
    with pytest.raises(InputError, match="returned None; it must return the batch"):
        epoch_of(source)


def _count(batch):
    return {"characters": sum(map(len, batch["text"])), "process": os.getpid()}


@pytest.mark.skipif(not hasattr(psutil.Process(), "memory_maps"), reason="needs proportional memory")
@pytest.mark.processes
def test_loaders_do_not_come_to_hold_their_own_copies_of_a_text_table(tmp_path):
    rows, size = 100_000, 100_000 * 2000
    path = write(tmp_path / "t.parquet", 5000, text=[f"{row:02000}" for row in range(rows)])
    source, used, processes = opened(tmp_path, path, loaders=4, transform=_count, batch_size=1000), [], {os.getpid()}
    for step, batch in enumerate(source.read(share(rows, 1000, epochs=3))):
        assert batch["characters"] == 2_000_000
        processes.add(batch["process"])
        if step in (20, 295):
            used.append(sum(psutil.Process(pid).memory_full_info().pss for pid in processes))
    assert len(processes) == 5 and used[1] - used[0] < size


Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class Encoding(UserDict):
    def to(self, device):
        return Encoding({name: item.to(device) for name, item in self.items()}, moved=True)


def test_batches_of_any_shape_move_to_the_device_and_keep_their_types():
    one = torch.ones(1)
    batch = {"pair": Pair(one, [one, "text"]), "sample": Sample(one, "n"), "coded": (Encoding(ids=one), None, b"b", 3)}
    moved = to_device(batch, torch.device("meta"))
    tensors = [moved["pair"].a, moved["pair"].b[0], moved["sample"].x, moved["coded"][0]["ids"]]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 4
    assert (moved["pair"].b[1], moved["sample"].name, moved["coded"][1:]) == ("text", "n", (None, b"b", 3))
    assert moved["coded"][0]["moved"] and batch["sample"].x is one


def test_a_batch_for_another_turn_is_copied_only_where_moving_it_might_not():
    batch = {"x": torch.ones(1), "coded": Encoding(ids=torch.ones(1))}
    here, away = (unshared(batch, torch.device(name)) for name in ("cpu", "meta"))
    for tensor in (here["x"], here["coded"]["ids"], away["coded"]["ids"]):
        tensor.zero_()
    assert batch["x"] == batch["coded"]["ids"] == 1 and away["x"] is batch["x"]
