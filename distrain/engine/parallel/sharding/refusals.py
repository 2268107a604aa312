"""What a sharded model cannot have, found before it could be trained wrongly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn

from distrain.checkpoint.shards import local_part
from distrain.checkpoint.weights import plain_name
from distrain.engine.parallel.sharding.slots import Slot
from distrain.errors import InputError
from distrain.objects import attributes, reachable
from distrain.torch_internals import accumulation_hooks, gradient_hooks

_WEIGHTS_OUTSIDE = (
    "the task uses a block's weights outside that block's forward, where each worker has only its shard. Call the "
    "block itself, or name other blocks, as in `shard: [encoder.layers.*]`. For an L2 penalty, use weight_decay"
)


def refuse(why: str) -> NoReturn:
    raise InputError(f"shard: {why}")


def check_parameters(task: nn.Module) -> None:
    for name, parameter in task.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            refuse(f"{plain_name(name)} is lazy; give its module its sizes")
        if parameter.is_complex():
            refuse(f"{plain_name(name)} is complex; keep it as pairs, and use torch.view_as_complex in forward")
        if not parameter.is_contiguous():
            refuse(f"{plain_name(name)} is not contiguous, as with channels_last; make it so")
        if accumulation_hooks(parameter):
            refuse(f"{plain_name(name)} has a hook on its accumulated gradient, which no worker has whole")
    for path, module in task.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            refuse(f"{plain_name(path)} has max_norm, which writes to a copy of its weights that is thrown away")


def check_one_dtype(unit: str, parameters: Sequence[nn.Parameter]) -> None:
    dtypes = sorted({str(each.dtype).removeprefix("torch.") for each in parameters if each.requires_grad})
    if len(dtypes) > 1:
        refuse(f"{unit} trains weights in {' and '.join(dtypes)}; give them one type, and see `precision`")


def check_none_is_kept(task: nn.Module, replaced: dict[int, str]) -> None:
    """Sharding makes new parameters. `replaced` names the old ones by id, whose gradients would go nowhere."""
    for path, module in task.named_modules():
        for name, value in (attributes(module) or {}).items():
            held = reachable(value, descend=lambda each: not isinstance(each, nn.Module))
            if kept := next((replaced[id(each)] for each in held if id(each) in replaced), None):
                holder = plain_name(f"{path}.{name}".lstrip("."))
                refuse(f"{holder} keeps the parameter {kept}, which sharding replaces; reach it through its module")


def check_left_alone(slot: Slot, expected: nn.Parameter) -> None:
    """After a callback. FSDP would put its own parameter back, and that has no hook of the callback's."""
    if slot.present is not expected:
        refuse(f"a callback replaced {slot.name}, as torch's pruning does; change its values in place")
    if gradient_hooks(expected):
        refuse(f"a callback put a hook on the gradient of {slot.name}; register it in the task's constructor")


def check_reaches_only(objective: torch.Tensor, whole: Sequence[torch.Tensor]) -> None:
    """For the value of a Whole's function, whose gradient can be taken only for the parameters that are `whole`."""
    waiting: list[Any] = [objective.grad_fn]
    seen, allowed = set(), set(whole)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in allowed:
                refuse(
                    "a Whole's function uses a block, or a tensor from one that is not among its parts. Call the "
                    "block in `loss` and pass on its output, or name other blocks"
                )
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


def refuse_inner_backward() -> NoReturn:
    refuse(
        "the loss differentiates through a block by itself, as a gradient penalty does, or a Whole's function calls "
        "one. FSDP cannot do that; name blocks that it does not go through"
    )


def refuse_backward_outside_training(_: torch.Tensor) -> NoReturn:
    refuse("a callback or a validation differentiates through a block, which only a training step can do")


def refuse_weights_outside() -> NoReturn:
    refuse(_WEIGHTS_OUTSIDE)


@contextlib.contextmanager
def guarding_shards(kind: type[torch.Tensor]) -> Iterator[None]:
    """A shard, of this `kind`, would ignore new `.data`, and be pickled as if it were the whole tensor."""
    data: Any = torch.Tensor.data

    def set_data(shard: torch.Tensor, value: torch.Tensor) -> None:
        if not local_part(value).is_set_to(local_part(shard)):  # as it is after `.data *= 2`
            refuse("`.data = ...` does not reach a sharded tensor; change it in place, as with `.data.copy_(...)`")

    def pickle(*_: Any) -> NoReturn:
        refuse("a sharded tensor was to be pickled, with only one worker's rows; use `distrain export`")

    with mock.patch.multiple(kind, data=property(data.__get__, set_data), __reduce_ex__=pickle):
        yield


@contextlib.contextmanager
def explaining_shards() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if "FSDP does not support deepcopy" in str(error):
            refuse("a sharded model cannot be copied. Keep a copy of its state_dict(), or use `ema` for an average")
        if "DTensor" not in str(error) and "sharding strategy" not in str(error):
            raise
        raise InputError(f"shard: {_WEIGHTS_OUTSIDE}. torch said: {str(error).splitlines()[0]}") from error
