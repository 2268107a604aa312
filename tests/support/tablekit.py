"""Opens data the way the driver and a worker do, without a training loop."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from distrain import data
from distrain.config.loading import load_config
from distrain.errors import InputError
from distrain.schedule.plan import MicroBatch, Plan, deal, whole_set
from distrain.storage import Location


def config_for(folder, train, *, batch_size=8, seed=0, epochs=1, **settings):
    return load_config(
        {
            "task": {"use": "torch.nn:Identity"},
            "optimizer": {"use": "torch.optim:SGD", "lr": 1},
            "data": {"train": train, **settings},
            "dir": f"{folder}/run",
            "epochs": epochs,
            "batch_size": batch_size,
            "seed": seed,
        }
    )


def cache_of(config):
    return Location(config.dir) / "prepared"


def prepared(folder, train, **settings):
    config = config_for(folder, train, **settings)
    data.inspect(config)
    data.prepare(config, cache_of(config))
    return config


def opened(folder, train, **settings):
    config = prepared(folder, train, **settings)
    return data.open_train(config, cache_of(config))


def opened_with_valid(folder, train, **settings):
    config = prepared(folder, train, **settings)
    return data.open_train(config, cache_of(config)), data.open_valid(config, cache_of(config))


def refusal(folder, train, **settings):
    """The message that `inspect` gives."""
    with pytest.raises(InputError) as caught:
        data.inspect(config_for(folder, train, **settings))
    assert not (folder / "run").exists()
    return str(caught.value)


def write(path, group=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


def share(rows, batch_size, *, size=None, rank=0, workers=1, epochs=1, first=0, accumulate=None):
    """One worker's micro-batches, from step `first` on."""
    plan = Plan(rows, batch_size, accumulate or {}, epochs=epochs)
    size = size or -(-batch_size // workers)
    return [part for step in plan.steps_from(first) for part in deal(step, size, rank, workers)]


def epoch_of(source, batch_size=8, epoch=0, first=0):
    starts = range(0, source.rows, batch_size)
    parts = [MicroBatch(step, 0, epoch, at, min(at + batch_size, source.rows)) for step, at in enumerate(starts)]
    return list(source.read(parts[first:]))


def validation_of(source, size=8):
    return list(source.read(deal(whole_set(source.rows), size, 0, 1)))


def plain(batch):
    """A batch as lists, to compare with what was written."""
    if isinstance(batch, dict):
        return {name: plain(item) for name, item in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def column(batches, name="id"):
    return [value for batch in batches for value in plain(batch[name])]


def whole(folder, path, **settings):
    """A small table in stored order, as one batch."""
    source = opened(folder, path, shuffle=False, **settings)
    [batch] = epoch_of(source, source.rows)
    return batch
