"""A loss in fp16 is scaled in fp32: the first loss scale, 65,536, is past fp16's largest number."""

import pytest
import torch
from kit import Project

TASK = """
import torch, distrain
class Half(distrain.Task):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
    def loss(self, batch, ctx):
        return (self.w * batch["v"]).mean().half()
"""


@pytest.mark.parametrize("exact", [False, True])
def test_an_fp16_loss_trains_where_filling_past_its_range_raises(tmp_path, monkeypatch, exact):
    def fill_as_cuda_does(like, value, **options):
        assert not like.is_floating_point() or abs(value) <= torch.finfo(like.dtype).max
        return full_like(like, value, **options)

    full_like = torch.full_like
    monkeypatch.setattr(torch, "full_like", fill_as_cuda_does)
    (tmp_path / "half.py").write_text(TASK)
    settings = {
        "task": "half.py:Half",
        "data": {"train": "t.parquet"},
        "optimizer": {"use": "torch.optim:SGD", "lr": 1},
    }
    project = Project(tmp_path, steps=6, batch_size=1, micro_batch_size=1, precision="fp16", exact=exact, **settings)
    run = project.table(v=[0.5] * 6).train()
    assert run.updates and run.weights("latest")["w"] == -0.5 * run.updates
