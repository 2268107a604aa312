"""Every private part of torch that distrain uses. Each has a test that fails if torch changes it.

Run those tests before raising the ceiling on torch's version.
"""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data._utils import worker as _loader_worker

# One kernel for a list of tensors. torch's own optimizers are built on these.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

# The precision of fp32 arithmetic, by backend and operator. The public attributes do not reach every one of them.
get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of all kinds, SyncBatchNorm and the lazy ones included

# A module's own tables, which can be written to and, unlike `named_buffers`, show the entries that are None.
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

write_count: Callable[[torch.Tensor], int] = attrgetter("_version")  # it grows with each change in place
operator_schema: Callable[[Any], Any] = attrgetter("_schema")  # of what a dispatch mode is given


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The live tables of the hooks that Python code has put on its gradient. DDP's own are elsewhere."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def tensor_hooks(tensor: torch.Tensor) -> list[Any]:
    """Those of `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: torch.Tensor) -> list[Any]:
    """Those of `register_post_accumulate_grad_hook`."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_of_a_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is one, or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def is_newest(tensor: torch.Tensor) -> bool:
    """Whether autograd has recorded nothing since. A backward pass goes from the newest operation to the oldest."""
    node: Any = tensor.grad_fn
    return node is not None and bool(node._sequence_nr() == torch.autograd._get_sequence_nr() - 1)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """From a hook in a backward pass. Callbacks run in the order in which they were given."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def all_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def reset_group_names() -> None:
    """A group's keys in the store begin with a count of the groups so far, which one that failed to form has raised."""
    torch.distributed.distributed_c10d._world.group_count = 0


def backends_of_all_groups() -> set[Any]:
    return {group._get_backend(device) for group in all_groups() for device in group._device_types}


def collectives_begun() -> int:
    """A count that grows as soon as this process calls one, in any group."""
    return sum(backend._get_sequence_number_for_group() for backend in backends_of_all_groups())


def set_collective_timeout(timeout: timedelta) -> None:
    """Of the default group. The one that it was made with also limits how long its forming may take."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout)


@contextlib.contextmanager
def noting_group_use(note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` whenever the default group is used within: for a collective, a new group, a rank or a size."""
    module: Any = torch.distributed.distributed_c10d
    find = module._get_default_group

    def find_and_note() -> Any:
        note()
        return find()

    module._get_default_group = find_and_note
    try:
        yield
    finally:
        module._get_default_group = find


def remove_ddp_hooks(ddp: Any) -> None:
    """Lets go of its parameters now, and not when it is collected."""
    ddp._remove_autograd_hooks()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def change_adams_operands(adam: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Has an Adam or AdamW compute on `change` of each parameter, gradient and moment. Its state stays as it is."""
    collect = adam._init_group

    def collect_changed(group: dict[str, Any], *operands: list[torch.Tensor]) -> Any:
        has_complex = collect(group, *operands)
        for tensors in operands:
            tensors[:] = map(change, tensors)
        return has_complex

    adam._init_group = collect_changed


def step_unless_vetoed(optimizer: Any, divisor: torch.Tensor, veto: torch.Tensor) -> None:
    """A fused optimizer's step on gradients / `divisor`, which does nothing if `veto` is 1. GradScaler does this."""
    optimizer.grad_scale, optimizer.found_inf = divisor, veto
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def scheduler_steps(state: dict[str, Any]) -> int:
    """How often the scheduler with this state_dict has stepped. A ChainedScheduler leaves the count to its parts."""
    return int(state["last_epoch"]) if "last_epoch" in state else scheduler_steps(state["_schedulers"][0])


@contextlib.contextmanager
def as_loader_worker(info: Any) -> Iterator[None]:
    """Within, `torch.utils.data.get_worker_info()` returns `info`."""
    before, _loader_worker._worker_info = _loader_worker._worker_info, info
    try:
        yield
    finally:
        _loader_worker._worker_info = before


def loader_pids(batches: Any) -> list[int]:
    """The processes behind a DataLoader's iterator."""
    return [process.pid for process in batches._workers]


def shut_down_loaders(batches: Any) -> None:
    """Ends the processes behind a DataLoader's iterator, which torch otherwise does only when that is collected."""
    batches._shutdown_workers()


def prepare_ddp_backward(ddp: Any) -> None:
    """All that DDP's forward does once its buckets are settled, if it has no buffers and no unused parameters.

    The Python around these two calls takes a twentieth of a small model's step.
    """
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])


def ddp_has_reduced(ddp: Any) -> bool:
    """After a backward pass: False if a parameter got no gradient, which DDP itself notices only a step later."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def forget_ddp_buckets(ddp: Any) -> None:
    """Makes DDP lay its buckets out once more, in the order of the next backward pass."""
    ddp.reducer._reset_state()


def reset_fsdp(root: Any) -> None:
    """After a pass with no end to its backward pass. torch has this from 2.13 on."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    top = root._get_fsdp_state()
    idle = type(top._training_state).IDLE
    for state in top._state_ctx.all_states:
        state._training_state = idle
        if group := state._fsdp_param_group:
            group.finalize_backward()  # waits for its collectives
            group._training_state = idle
            group.reshard()
    top._comm_ctx.post_forward_order.clear()
    top._state_ctx.iter_forward_root, top._state_ctx.post_backward_final_callback_queued = None, False


def scatter_unused_as_zeros(unit: Any) -> None:
    """Has an FSDP unit send zeros for a parameter that got no gradient. torch has this from 2.13 on."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    if not (group := unit._get_fsdp_state()._fsdp_param_group):
        return
    post_backward = group.post_backward

    def with_zeros(*unused: Any) -> None:
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad and gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
        post_backward(*unused)

    group.post_backward = with_zeros


def show_fsdp_all_tensors(
    unit: Any, tensors_in: Callable[[Any], list[torch.Tensor]], change_tensors: Callable[[Any, Any], Any]
) -> None:
    """Has an FSDP unit find its inputs and outputs with these two. Before torch 2.12 it looks into no dataclass."""
    state = unit._get_fsdp_state()
    if torch.__version__ >= "2.12" or not (group := state._fsdp_param_group):
        return
    hook_inputs, hook_outputs = group._register_post_backward_hook, state._register_pre_backward_hook

    def with_inputs_hooked(*given: Any) -> Any:
        hooked = iter(hook_inputs(tuple(tensors_in(given)), {})[0])
        return change_tensors(given, lambda _: next(hooked))

    def with_outputs_hooked(output: Any) -> Any:
        hook_outputs(tensors_in(output))
        return output

    group._register_post_backward_hook, state._register_pre_backward_hook = with_inputs_hooked, with_outputs_hooked
