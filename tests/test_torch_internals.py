"""Each private part of torch that distrain uses does what distrain expects of it."""

import ast
import gc
from dataclasses import dataclass
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from kit import ROOT
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distrain import torch_internals as internals
from distrain.engine.parallel.block_arguments import change_tensors, tensors_in


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()
    dist.destroy_process_group()


def test_no_other_file_names_a_private_part_of_torch():
    for file in set((ROOT / "distrain").rglob("*.py")) - {ROOT / "distrain/torch_internals.py"}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute | ast.ImportFrom):
                name = node.module if isinstance(node, ast.ImportFrom) else ast.unparse(node)
                first, *rest = name.partition("(")[0].split(".")
                private = [part for part in rest if part.startswith("_") and not part.startswith("__")]
                assert not (first in ("torch", "nn", "dist") and private), f"{file}: {name}"


def test_the_count_of_collectives_grows_in_any_group(group):
    second, before = dist.new_group(), internals.collectives_begun()
    dist.all_reduce(torch.ones(1), group=second)
    dist.all_reduce(torch.ones(1))
    assert internals.collectives_begun() == before + 2


def test_groups_and_their_backends_are_listed_and_their_names_can_start_over(group):
    other = dist.new_group()
    assert internals.all_groups() == [dist.group.WORLD, other]
    assert [type(each) for each in internals.backends_of_all_groups()] == [dist.ProcessGroupGloo] * 2
    dist.destroy_process_group(other)
    dist.destroy_process_group(dist.new_group())
    internals.reset_group_names()
    assert dist.distributed_c10d._process_group_name([0], use_hashed_name=False) == "0"


def test_the_default_groups_timeout_can_be_changed(group):
    internals.set_collective_timeout(timedelta(days=3))
    assert [each.options._timeout for each in internals.backends_of_all_groups()] == [timedelta(days=3)]


@pytest.mark.parametrize("use", [dist.get_rank, dist.get_world_size, dist.barrier, dist.new_group, dist.is_initialized])
def test_any_use_of_the_group_is_noted_but_not_the_question_whether_there_is_one(group, use):
    notes = []
    with internals.noting_group_use(lambda: notes.append(1)):
        use()
    assert bool(notes) == (use is not dist.is_initialized)


def test_ddp_lets_go_of_its_parameters(group):
    net, reduced = nn.Linear(2, 1), []
    ddp = DistributedDataParallel(net)
    ddp.register_comm_hook(None, lambda state, bucket: reduced.append(bucket))
    loss = ddp(torch.ones(2)).sum()
    internals.remove_ddp_hooks(ddp)
    loss.backward()
    assert not reduced and net.bias.grad == 1


def test_a_tensors_hooks_and_whether_it_is_a_view_can_be_read():
    tensor = torch.zeros(2, requires_grad=True)
    assert internals.tensor_hooks(tensor) == internals.accumulation_hooks(tensor) == []
    tensor.register_hook(abs)
    tensor.register_post_accumulate_grad_hook(print)
    assert (internals.tensor_hooks(tensor), internals.accumulation_hooks(tensor)) == ([abs], [print])
    assert internals.is_view(tensor[:1]) and not internals.is_view(tensor.clone())


def test_the_newest_operation_is_known_and_callbacks_end_a_backward_pass_in_order():
    weight, heard = nn.Parameter(torch.ones(2)), []
    assert internals.is_of_a_parameter(weight) and internals.is_of_a_parameter(weight[:1])
    first = weight * 2
    assert internals.is_newest(first) and not internals.is_newest(weight) and not internals.is_of_a_parameter(first)
    last = first.sum()
    assert not internals.is_newest(first)
    for tensor, name in ((last, "last"), (first, "first")):
        tensor.register_hook(lambda _, name=name: internals.at_end_of_backward(lambda: heard.append(name)))
    weight.register_hook(lambda _: heard.append("weight"))
    last.backward()
    assert heard == ["weight", "last", "first"]


def test_the_foreach_kernels_do_what_a_loop_does():
    values, others = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])], [torch.zeros(2), torch.tensor([8.0])]
    assert [each.item() for each in internals.foreach_norm(values, 2)] == [5, 2]
    internals.foreach_mul_(values, 2)
    internals.foreach_lerp_(values, others, 0.25)
    internals.foreach_copy_(others, values)
    assert [each.tolist() for each in others] == [[4.5, 6], [5]]


def test_every_kind_of_batch_norm_is_known_and_no_other_norm():
    kinds = (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm2d, nn.InstanceNorm1d, nn.LayerNorm)
    assert [issubclass(kind, internals.BatchNorm) for kind in kinds] == [True] * 4 + [False] * 2


def test_a_modules_tables_are_live_and_show_what_is_none():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("later", None)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(internals.parameter_table(module)) == ["weight", "bias"]
    assert list(internals.buffer_table(module)) == ["later", "cache"]
    assert internals.non_persistent_buffers(module) == {"cache"}
    internals.buffer_table(module)["later"] = torch.tensor(7)
    assert module.state_dict()["later"] == 7


def test_a_write_in_place_is_counted():
    tensor = torch.zeros(2)
    before = internals.write_count(tensor)
    tensor[0] = 1
    assert internals.write_count(tensor) > before


def test_a_dispatch_mode_sees_which_argument_an_operator_writes_to():
    written = []

    class Watch(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if (schema := internals.operator_schema(func)).is_mutable:
                written.extend(each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write)
            return func(*args, **kwargs or {})

    tensor = torch.zeros(1)
    with Watch():
        tensor.add(1).mul_(2)
    assert written == ["self"]


def test_gradient_hooks_can_be_taken_off_through_their_tables():
    parameter, calls = nn.Parameter(torch.ones(1)), []
    parameter.register_hook(lambda _: calls.append("before"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    parameter.sum().backward()
    for hooks in internals.gradient_hooks(parameter):
        hooks.clear()
    parameter.sum().backward()
    assert calls == ["before", "after"]


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_an_optimizers_hooks_are_seen(register):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert not internals.has_step_hooks(optimizer)
    getattr(optimizer, register)(print)
    assert internals.has_step_hooks(optimizer)


def test_adam_computes_on_the_operands_that_it_is_given():
    parameter = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([parameter], lr=0.5, betas=(0.5, 0.9))
    internals.change_adams_operands(optimizer, lambda tensor: tensor[:1] if tensor.dim() else tensor)
    parameter.grad = torch.tensor([8.0, 8.0])
    optimizer.step()
    assert parameter.tolist() == pytest.approx([0.5, 1]) and optimizer.state[parameter]["exp_avg"].tolist() == [4, 0]


def test_fused_adam_divides_the_gradient_and_obeys_a_veto():
    parameter = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([parameter], lr=0.5, betas=(0.0, 0.9), fused=True)
    parameter.grad = torch.tensor([8.0])
    internals.step_unless_vetoed(optimizer, torch.tensor(4.0), torch.tensor(1.0))
    assert (parameter.item(), optimizer.state[parameter]["step"]) == (1, 0)
    internals.step_unless_vetoed(optimizer, torch.tensor(4.0), torch.tensor(0.0))
    assert (parameter.item(), optimizer.state[parameter]["exp_avg"]) == (pytest.approx(0.5), 2)


def test_the_steps_of_plain_and_chained_schedulers_are_counted():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    plain = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    chained = torch.optim.lr_scheduler.ChainedScheduler([plain])
    for _ in range(3):
        optimizer.step()
        chained.step()
    assert [internals.scheduler_steps(each.state_dict()) for each in (plain, chained)] == [3, 3]


def test_get_worker_info_can_be_set_for_a_while():
    with internals.as_loader_worker("a loader"):
        assert torch.utils.data.get_worker_info() == "a loader"
    assert torch.utils.data.get_worker_info() is None


def test_a_loaders_processes_can_be_listed_and_ended():
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    [pid] = internals.loader_pids(batches)
    assert pid in [child.pid for child in psutil.Process().children()]
    internals.shut_down_loaders(batches)
    assert not psutil.pid_exists(pid)


def test_each_fp32_precision_can_be_read_and_set():
    before = internals.get_fp32_precision("cuda", "matmul")
    try:
        internals.set_fp32_precision("cuda", "matmul", "tf32")
        assert torch.backends.cuda.matmul.fp32_precision == internals.get_fp32_precision("cuda", "matmul") == "tf32"
    finally:
        internals.set_fp32_precision("cuda", "matmul", before)


class Recorded:
    """Notes the methods that are called on DDP's reducer."""

    def __init__(self, reducer):
        self.reducer, self.calls = reducer, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self.reducer, name)


def test_going_around_ddps_forward_skips_none_of_its_duties(group):
    ddp = DistributedDataParallel(nn.Linear(2, 1), gradient_as_bucket_view=True)
    for _ in range(2):
        ddp(torch.ones(2)).backward()
    ddp.reducer = recorded = Recorded(ddp.reducer)
    ddp(torch.ones(2)).backward()
    by_ddp, recorded.calls = recorded.calls, []
    internals.prepare_ddp_backward(ddp)
    ddp.module(torch.ones(2)).backward()
    assert [name for name in by_ddp if name != "_rebuild_buckets"] == recorded.calls  # that one acts only once


@pytest.mark.parametrize("uses_bias", [True, False])
def test_a_parameter_without_a_gradient_is_noticed_at_once(group, uses_bias):
    layer = nn.Linear(2, 1)
    ddp = DistributedDataParallel(layer)
    internals.prepare_ddp_backward(ddp)
    (layer.weight.sum() + (layer.bias.sum() if uses_bias else 0)).backward()
    assert internals.ddp_has_reduced(ddp) == uses_bias


def test_ddp_can_be_made_to_lay_its_buckets_out_again(group):
    class InOrder(nn.Module):
        def forward(self, order):
            return sum(self.weights[number].sum() for number in order)

    module = InOrder()
    module.weights = nn.ParameterList([torch.ones(1), torch.ones(1)])
    ddp = DistributedDataParallel(module, gradient_as_bucket_view=True)

    def offsets(order):
        for _ in range(2):
            ddp(order).backward()
        return [each.grad.storage_offset() for each in module.weights]

    first = offsets([0, 1])
    assert offsets([1, 0]) == first
    internals.forget_ddp_buckets(ddp)
    assert offsets([1, 0]) == first[::-1]


def under_fsdp(*blocks):
    root, mesh = nn.Sequential(*blocks), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for unit in (*blocks, root):
        fully_shard(unit, mesh=mesh)
    return root


def test_fsdp_trains_on_after_a_forward_pass_that_raised(group):
    root = under_fsdp(layer := nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        root(torch.ones(1, 3))
    assert not isinstance(layer.weight, DTensor)
    internals.reset_fsdp(root)
    assert isinstance(layer.weight, DTensor)
    root(torch.tensor([[3.0, 4.0]])).sum().backward()
    assert layer.weight.grad.to_local().tolist() == [[3, 4]]


def test_fsdp_sends_zeros_for_a_parameter_without_a_gradient(group):
    layer = nn.Linear(2, 1)
    layer.unused, layer.frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
    root = under_fsdp(layer)
    internals.scatter_unused_as_zeros(layer)
    root(torch.ones(1, 2)).sum().backward()
    assert layer.unused.grad.to_local().tolist() == [0, 0] and layer.frozen.grad is None


@dataclass
class Box:
    value: torch.Tensor


def test_fsdp_finds_the_inputs_and_outputs_that_lie_in_a_dataclass(group):
    class Boxed(nn.Linear):
        def forward(self, box):
            return Box(super().forward(box.value).clone())

    root, scattered = under_fsdp(Boxed(1, 1), last := Boxed(1, 1)), []
    for block in root:
        internals.show_fsdp_all_tensors(block, tensors_in, change_tensors)
    weight, x = last.weight, torch.ones(1, 1, requires_grad=True)
    x.register_hook(lambda _: scattered.append(weight.grad is not None))
    root(Box(x)).value.sum().backward()
    assert scattered == [True] and x.grad == root[0].weight.to_local() * weight.to_local()


def test_torchmetrics_has_the_private_attributes_that_merging_uses():
    assert {"_to_sync", "_reductions", "_update_count", "_computed"} <= vars(torchmetrics.MeanMetric()).keys()
