"""What a step waits for: the other workers once, and the device once."""

from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from forks import finish
from splitkit import ragged

import distrain
from distrain.engine.metrics.loss_outputs import LossOutputs


class CountCollectives(distrain.Callback):
    """By the process group's own count, which includes those that DDP starts from C++."""

    def __init__(self):
        self.counts = []

    def on_step(self, state, loss, applied):
        self.counts.append(dist.group.WORLD._get_sequence_number_for_group())

    def on_end(self, state):
        state.write("counts", bytes(count - self.counts[0] for count in self.counts))


@pytest.mark.processes
def test_a_step_with_its_report_is_one_collective_and_a_snapshot_is_three(tmp_path):
    """The workers that share a snapshot agree that they have the same tensors, which takes two, and room for them."""
    busy = {"log": {"every": 1}, "spike": {"warmup": 2, "snapshot_every": 2}}
    project, _, _ = ragged(tmp_path, 96, epochs=1, accumulate=3, callbacks=["test_waiting:CountCollectives"], **busy)
    assert finish(project, ranks=2).step == 8
    counts = (project.dir / "outputs" / "counts").read_bytes()
    assert [after - before for before, after in pairwise(counts)] == [1, 1 + 3, 1, 1 + 3, 1, 1 + 3, 1]


class Far(torch.Tensor):
    """Stands in for a tensor on a GPU, and counts how often one is brought to the host."""

    is_cpu, waits = False, 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.waits += func in (torch.Tensor.tolist, torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__bool__)
        return super().__torch_function__(func, types, args, kwargs)


def test_metrics_on_a_device_come_to_the_host_with_the_steps_own_numbers():
    def far(value, dtype=None):
        return torch.tensor(value, dtype=dtype).as_subclass(Far)

    results, reused, before = LossOutputs("Task"), far(1.0), Far.waits
    results.take({"loss": reused, "hits": distrain.Mean(far(3), far(4)), "plain": 0.5}, rows=2)
    results.take({"loss": reused.add_(3), "hits": distrain.Mean(far([1.0], torch.bfloat16), 4)}, rows=1)
    assert Far.waits == before
    assert results.fetch_with(far([0.25, 7.0])) == [0.25, 7.0]
    assert results.drain().means() == {"loss": (1 * 2 + 4) / 3, "hits": (3 + 1) / 8, "plain": 0.5}
    assert Far.waits == before + 1
