"""Makes an optimizer's step on shards the one that it takes on whole tensors, or refuses it."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from distrain.checkpoint.shards import held_rows, is_sharded, local_part
from distrain.engine.parallel.sharding.refusals import refuse
from distrain.engine.parallel.world import World, all_gather_flat, is_lost_peer
from distrain.torch_internals import change_adams_operands

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
_TENSOR_BY_TENSOR = (optim.Muon, optim.Adafactor)


def sharded_like(like: Any, own: torch.Tensor) -> DTensor:
    """`own` is this worker's rows."""
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _cut_like(like: Any, whole: torch.Tensor) -> DTensor:
    rows = held_rows(like)
    return sharded_like(like, whole.detach()[rows.start : rows.stop].clone())


def _gathered(value: Any) -> Any:
    """A collective. DTensor's own `full_tensor` kills the process where workers share a GPU, and so use gloo."""
    if not is_sharded(value):
        return value
    own, workers = local_part(value).detach(), value.device_mesh.size()
    padded = own.new_zeros(math.ceil(len(value) / workers), *value.shape[1:])
    padded[: len(own)] = own
    whole = padded.new_empty(workers * len(padded), *value.shape[1:])
    all_gather_flat(whole, padded)
    return whole[: len(value)]


def adapt_to_shards(optimizer: optim.Optimizer, world: World, exact: bool) -> None:
    """A collective."""
    shards = [each for group in optimizer.param_groups for each in group["params"] if is_sharded(each)]
    if not shards:
        return
    if exact and any(group.get("fused") for group in optimizer.param_groups):
        refuse("a fused optimizer rounds a shard otherwise than the whole tensor; with `exact`, leave `fused` out")
    if type(optimizer) not in (*_ELEMENTWISE, *_TENSOR_BY_TENSOR):
        _try_on_shards(optimizer, shards[0], world, exact)
    if type(optimizer) in (optim.Adam, optim.AdamW):  # DTensor's dispatch would take most of the time of their step
        change_adams_operands(optimizer, local_part)
    step = optimizer.step

    @functools.wraps(step)  # a scheduler looks for its mark
    def on_shards() -> None:
        if type(optimizer) in _TENSOR_BY_TENSOR:
            _step_on_whole_tensors(optimizer, step)
        else:
            with implicit_replication():  # a group may hold parameters of no dimensions too
                step()

    optimizer.step = on_shards  # type: ignore[method-assign, assignment]


@torch.no_grad()
def _step_on_whole_tensors(optimizer: optim.Optimizer, step: Callable[[], Any]) -> None:
    """Gathers one parameter at a time, with its gradient and state. Every worker updates it, and keeps its rows."""
    groups = optimizer.param_groups
    try:
        for group, parameter in [(own, each) for own in groups for each in own["params"]]:
            if parameter.grad is None:
                continue
            whole = nn.Parameter(_gathered(parameter.detach()))
            whole.grad, optimizer.param_groups = _gathered(parameter.grad), [group | {"params": [whole]}]
            optimizer.state[whole] = {key: _gathered(value) for key, value in optimizer.state[parameter].items()}
            step()
            optimizer.state[parameter] = state = optimizer.state.pop(whole)
            if is_sharded(parameter):
                local_part(parameter).copy_(local_part(_cut_like(parameter, whole)))
                alike = [key for key, value in state.items() if torch.is_tensor(value) and value.shape == whole.shape]
                state.update({key: _cut_like(parameter, state[key]) for key in alike})
    finally:
        optimizer.param_groups = groups


def _try_on_shards(optimizer: optim.Optimizer, like: Any, world: World, exact: bool) -> None:
    """Takes a few steps on a small matrix, whole and sharded, with each group's options."""
    name, generator = type(optimizer).__name__, torch.Generator().manual_seed(0)
    first, *gradients = torch.randn(4, 2 * world.size + 1, 19, generator=generator).to(world.device, like.dtype)
    layout = DTensor.from_local(first, like.device_mesh).redistribute(placements=like.placements)
    for group in optimizer.param_groups:
        try:
            wanted = _trained(optimizer, group, first.clone(), [each.clone() for each in gradients])
            cut = [_cut_like(layout, each) for each in (first, *gradients)]
            with implicit_replication():
                found = _gathered(_trained(optimizer, group, cut[0], cut[1:]))
        except Exception as error:
            if is_lost_peer(error):
                raise
            refuse(f"{name} could not take a step on a sharded tensor ({error}); use an optimizer of torch's")
        tolerance = 0 if exact else 1e-3 * float((wanted - first).abs().max()) + 1e-6
        if not float((found - wanted).abs().max()) <= tolerance:
            refuse(f"{name} takes another step on a sharded tensor than on the whole; use an optimizer of torch's")


def _trained(like: optim.Optimizer, group: dict[str, Any], first: Any, gradients: list[Any]) -> Any:
    parameter, accepted = nn.Parameter(first), inspect.signature(type(like)).parameters
    arguments = {name: value for name, value in like.defaults.items() if name in accepted}
    twin: Any = type(like)([group | {"params": [parameter], "lr": group.get("lr") or 0.01}], **arguments)
    if callable(getattr(twin, "train", None)):
        twin.train()
    for parameter.grad in gradients:
        twin.step()
    return parameter.detach()
