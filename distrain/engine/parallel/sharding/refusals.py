"""What a sharded model cannot have, found before it could be trained wrongly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

from torch import nn

from distrain.checkpoint.weights import plain_name
from distrain.errors import InputError
from distrain.objects import attributes, reachable
from distrain.torch_internals import accumulation_hooks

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


def refuse_inner_backward() -> NoReturn:
    refuse(
        "the loss differentiates through a block by itself, as a gradient penalty does, or a Whole's function calls "
        "one. FSDP cannot do that; name blocks that it does not go through"
    )


def refuse_weights_outside() -> NoReturn:
    refuse(_WEIGHTS_OUTSIDE)


@contextlib.contextmanager
def explaining_shards() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if "DTensor" not in str(error) and "sharding strategy" not in str(error):
            raise
        raise InputError(f"shard: {_WEIGHTS_OUTSIDE}. torch said: {str(error).splitlines()[0]}") from error
