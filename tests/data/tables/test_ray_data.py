import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from kit import SUPPORT
from tablekit import cache_of, column, config_for, epoch_of, plain

from distrain import data
from distrain.errors import InputError, RunFailed

PROBE = """
import sys
sys.path.insert(0, {folder!r})
from tablekit import config_for
from distrain import data

def rows():
    import ray.data
    import ray._private.node

    def refuse(*args, **options):  # so that a failure of this test starts nothing
        raise SystemExit("Ray was started")

    ray._private.node.Node.__init__ = refuse
    return ray.data.from_items([1, 2])

for _ in range(2):  # before Ray is imported, and after
    config = config_for("unused", {{"use": rows}})
    data.inspect(config)
    assert data.needs_ray(config)
import ray
assert not ray.is_initialized() and ray.init.__name__ == "init"
assert not data.needs_ray(config_for("unused", {{"use": lambda: [1]}}))
"""


@pytest.mark.ray
def test_asking_whether_data_needs_ray_does_not_start_it(tmp_path):
    script = PROBE.format(folder=str(SUPPORT))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.ray
def test_a_ray_dataset_is_written_once_in_its_own_order_and_read_as_a_table(tmp_path):
    import ray

    from distrain.ray.datasets import write_dataset

    built = []

    def rows(fail: bool = False):
        def expand(batch):
            if fail:
                raise ZeroDivisionError
            time.sleep(int(batch["id"][0] == 0))  # the first block ends last
            ids = batch["id"]
            ragged = np.array([np.full((1 + row % 2, 2), row) for row in ids], dtype=object)
            return {"id": ids, "image": np.ones((len(ids), 2, 3), np.uint8) * ids[:, None, None], "boxes": ragged}

        built.append(fail)
        return ray.data.range(40, override_num_blocks=4).map_batches(expand, batch_size=None)

    def lines(path: Path):
        return ray.data.from_items([{"id": int(path.read_text())}])

    def table_from(text):
        (tmp_path / "input").write_text(text) if text else (tmp_path / "input").unlink()
        config = config_for(tmp_path, {"use": lines, "path": str(tmp_path / "input")})
        data.prepare(config, cache_of(config), write_dataset)
        return column(epoch_of(data.open_train(config, cache_of(config))))

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
    try:
        config = config_for(tmp_path, {"use": rows}, shuffle=False)
        with pytest.raises(InputError, match="needs Ray"):
            data.prepare(config, cache_of(config))
        data.prepare(config, cache_of(config), write_dataset)
        assert [table_from(text) for text in ("1", "2", "1", None)] == [[1], [2], [1], [1]]
        with pytest.raises(RunFailed, match="ZeroDivisionError"):
            data.prepare(config_for(tmp_path, {"use": rows, "fail": True}), cache_of(config), write_dataset)
    finally:
        ray.shutdown()

    built.clear()
    trial = config_for(tmp_path, {"use": rows}, shuffle=False, seed=3)
    data.prepare(trial, cache_of(trial), write_dataset)
    batches = epoch_of(data.open_train(trial, cache_of(trial)), 2)
    assert not built and column(batches) == list(range(40))
    assert plain(batches[1]["image"]) == [[[2] * 3] * 2, [[3] * 3] * 2]
    assert plain(batches[1]["boxes"]) == [[[2, 2], [0, 0]], [[3, 3], [3, 3]]]
