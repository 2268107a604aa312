"""A tree that any number of workers wrote comes back as it was, a block at a time."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from distrain import InputError
from distrain.checkpoint import export, lazy, parts, safetensors_file, writer
from distrain.checkpoint.lazy import read_all
from distrain.checkpoint.manifest import Saved
from distrain.checkpoint.parts import Division
from distrain.checkpoint.reader import PartReader
from distrain.checkpoint.serialization import pack, unpack
from distrain.checkpoint.shards import chunk, deal_rows
from distrain.checkpoint.weights import load_into
from distrain.storage import Location


@pytest.fixture(autouse=True)
def small_blocks_and_files(monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 24)
    monkeypatch.setattr(parts, "MIN_SHARE_BYTES", 1)
    monkeypatch.setattr(writer, "FILE_BYTES", 100)


def written(top, tree, workers):
    """The folder, and the names of its files."""
    words = []
    for rank in range(workers):
        saved = Saved(0, "step-1", {}, rank, tuple(range(workers)))
        part = Division(tree, common=tree).part(rank, workers)
        writer.CheckpointWriter(top, rank, 1, lambda: None, words.append).save(saved, {"weights": part}, False)
    assert not any(word.failure for word in words)
    return top / "checkpoints/step-1", [name for word in words for name in word.files]


def opened(folder, names):
    return PartReader(folder, "weights", names).tree()


@given(st.integers(1, 40), st.integers(1, 9))
def test_a_workers_rows_are_those_that_torch_chunk_gives_it(rows, workers):
    wanted = [each.tolist() for each in torch.arange(rows).chunk(workers)]
    assert [list(chunk(rows, worker, workers)) for worker in range(workers)] == wanted + [[]] * (workers - len(wanted))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 50)), min_size=1, max_size=8), st.integers(1, 7))
def test_every_row_is_dealt_once_and_no_worker_gets_a_row_more_than_its_share(tensors, workers):
    loads, dealt = [0] * workers, deal_rows(tensors, workers, least=1)
    for (rows, size), cuts in zip(tensors, dealt, strict=True):
        stops = [0, *(stop for _, stop in cuts)]
        assert stops == sorted(set(stops)) and stops[-1] == rows
        for start, (worker, stop) in zip(stops, cuts, strict=False):
            loads[worker] += (stop - start) * size
    assert max(loads) < math.ceil(sum(loads) / workers) + max(size for _, size in tensors)
    assert sum(map(len, dealt)) < len(tensors) + workers


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]))
    tensor = (torch.arange(math.prod(shape)).reshape(shape) + draw(st.integers(0, 9))).to(dtype)
    return tensor.permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(tensors(), max_size=5), st.integers(1, 4))
@settings(max_examples=30, deadline=None)
def test_tensors_come_back_from_any_number_of_workers(tmp_path_factory, given_tensors, workers):
    tree = {str(number): each for number, each in enumerate(given_tensors)}
    found = opened(*written(Location(str(tmp_path_factory.mktemp("parts"))), tree, workers))
    torch.testing.assert_close(read_all(found), tree, rtol=0, atol=0)
    for name, tensor in tree.items():
        if tensor.dim() and not tensor.is_complex():
            assert torch.equal(found[name].read_rows(range(len(tensor) // 2, len(tensor))), tensor[len(tensor) // 2 :])


@pytest.mark.filterwarnings("ignore")  # torch's, about sparse and quantized tensors
def test_awkward_values_come_back_from_strict_json_and_ordinary_safetensors(tmp_path):
    tied, image = torch.arange(6.0), torch.randn(5, 3, 2, 2).to(memory_format=torch.channels_last)
    odd = {
        "image": image,
        "coo": torch.eye(3).to_sparse(),
        "csc": torch.ones(2, 3).triu().to_sparse_csc(),
        "bsr": torch.eye(4).to_sparse_bsr(2),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "every other": torch.arange(8.0)[1::2],
        "expanded": torch.ones(1).expand(3, 2),
        "quantized": torch.quantize_per_tensor(torch.tensor([0.3, -1.0]), 0.1, 2, torch.qint8),
    }
    plain = {"limits": [math.inf, -math.inf, 0.1, -0.0], "nan": math.nan, "huge": 1 << 80, "tensor": "a word"}
    plain |= {(1, "a"): Counter("aab"), "bytes": [b"\0", bytes(5000)], "type": torch.int8, "array": np.arange(1000)}
    tree = {"odd": odd, "plain": plain, "tied": (tied, tied), 1: torch.zeros(2), "1": torch.ones(2)}
    tree["unknown type"] = torch.ones(3).to(torch.float8_e5m2fnuz)
    folder, names = written(Location(str(tmp_path)), pack(tree, ""), workers=3)
    found = unpack(read_all(opened(folder, names)))
    torch.testing.assert_close(found["odd"], odd, rtol=0, atol=0)
    assert repr(found["plain"]) == repr(plain) and found["odd"]["image"].stride() == image.stride()
    assert found["tied"][0] is found["tied"][1] and (found[1].tolist(), found["1"].tolist()) == ([0, 0], [1, 1])
    assert found["unknown type"].dtype == torch.float8_e5m2fnuz and found["unknown type"].float().tolist() == [1] * 3
    json.loads((folder / "weights.outline.json").read(), parse_constant=pytest.fail)
    assert all(load_file((folder / name).path) for name in names if name.endswith("safetensors"))


def test_a_tensor_that_has_no_values_of_its_own_is_refused_by_name():
    with pytest.raises(InputError, match=r"net/cache is a kind of tensor that safetensors cannot hold"):
        Division({"net": {"cache": torch.ones(2, device="meta")}})


def test_rows_that_no_file_has_are_never_made_up(tmp_path):
    folder, names = written(Location(str(tmp_path)), {"w": torch.ones(6, 2)}, workers=3)
    with pytest.raises(InputError, match="lacks worker 1's rows of w"):
        read_all(opened(folder, [name for name in names if "worker-1" not in name]))
    shutil.copy((folder / "weights.outline.json").path, (folder / "weights.worker-2.safetensors").path)
    with pytest.raises(InputError, match=r"worker-2\.safetensors is damaged"):
        opened(folder, names)


def test_exporting_and_loading_read_no_more_than_a_block_at_once(tmp_path, monkeypatch):
    sizes, read_into = [], safetensors_file.SafetensorsFile.read_into
    monkeypatch.setattr(
        safetensors_file.SafetensorsFile,
        "read_into",
        lambda file, target, offset: (sizes.append(len(target)), read_into(file, target, offset)),
    )
    monkeypatch.setattr(lazy.LazyTensor, "read", lambda *_: pytest.fail("a whole tensor was read"))
    net, other = torch.nn.Linear(9, 7), torch.nn.Linear(9, 7)
    export.write_safetensors(
        opened(*written(Location(str(tmp_path)), net.state_dict(), 3)), Location(str(tmp_path)) / "w", 1
    )
    load_into(other, export.open_safetensors(Location(str(tmp_path)) / "w"), "w")
    for found in (load_file(tmp_path / "w"), other.state_dict()):
        torch.testing.assert_close(dict(found), dict(net.state_dict()), rtol=0, atol=0)
    assert max(sizes) == 24 and sum(sizes) == 2 * 70 * 4


def test_the_librarys_own_files_are_read_and_one_cut_short_is_refused(tmp_path):
    tree = {name: torch.arange(1, 6).to(dtype) for name, dtype in safetensors_file.DTYPES.items()}
    save_file(tree, file := tmp_path / "w")
    found = read_all(export.open_safetensors(Location(str(file))))
    assert {name: (each.dtype, each.view(torch.uint8).tolist()) for name, each in found.items()} == {
        name: (each.dtype, each.view(torch.uint8).tolist()) for name, each in tree.items()
    }
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="is cut short"):
        export.open_safetensors(Location(str(file)))


@pytest.mark.processes
def test_pieces_are_read_from_an_object_store(s3, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_READ_AHEAD", 64)  # so that some reads are longer, and some shorter
    tree = {"w": torch.randn(9, 5), "b": torch.randn(3), "n": torch.tensor(7)}
    torch.testing.assert_close(read_all(opened(*written(Location(s3), tree, 2))), tree, rtol=0, atol=0)
