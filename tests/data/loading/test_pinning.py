"""Batches are pinned whatever their strides."""

import pytest
import torch

from distrain.data.loading import loaders


def pin_as_torch_does(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def batch(job):
    pictures = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    return {"positions": torch.arange(4).expand(2, 4), "pictures": pictures}


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("processes", [0, 1])
def test_an_expanded_tensor_can_be_pinned_and_others_keep_their_layout(monkeypatch, processes):
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_as_torch_does)
    [loaded] = loaders.load(batch, [0], processes, pin=True)
    assert pin_as_torch_does(loaded["positions"]).tolist() == [[0, 1, 2, 3]] * 2
    assert loaded["pictures"].is_contiguous(memory_format=torch.channels_last)
