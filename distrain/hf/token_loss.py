"""Cross entropy in which each learned token weighs the same, whichever row, micro-batch or worker it is in."""

from typing import Any

import torch
import torch.nn.functional as F

from distrain.hf.columns import IGNORED
from distrain.task import Mean, Sum


def token_loss(model: Any, inputs: dict[str, Any], targets: torch.Tensor) -> dict[str, Any]:
    """`targets` has, at each of the model's output positions, the token that it should give there, or IGNORED."""
    places = (targets.flatten() != IGNORED).nonzero().squeeze(1)
    logits, wanted = _logits_at(places, targets.shape, model, inputs), targets.flatten()[places]
    return {
        "loss": Mean(F.cross_entropy(logits.float(), wanted, reduction="sum"), len(places)),
        "accuracy": Mean((logits.detach().max(1).indices == wanted).sum(), len(places)),
        "tokens": Sum(len(places)),
    }


@torch.compiler.disable(recursive=False)
def _logits_at(places: torch.Tensor, shape: torch.Size, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Only these places go through the output layer: logits for prompts and padding would be most of a step's memory.

    It is a hook, since few models' `logits_to_keep` takes a mask, and many scale or cap what that layer gives.
    """
    selected = False

    def select(_: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal selected
        if not arguments or arguments[0].shape[:-1] != shape:
            return None
        selected = True
        return (arguments[0].flatten(0, 1).index_select(0, places)[None], *arguments[1:])

    head = model.get_output_embeddings()
    hook = None if head is None else head.register_forward_pre_hook(select)
    try:
        logits: torch.Tensor = model(**inputs, use_cache=False).logits.flatten(0, 1)
    finally:
        if hook:
            hook.remove()
    return logits if selected else logits[places]
