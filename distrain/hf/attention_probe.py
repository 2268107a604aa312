"""Finds out, on a few tokens, what a language model lets each token see. No flag of transformers tells."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_LENGTH = 3  # of each of two documents


class Attention(NamedTuple):
    """`packing_obstacle` says why documents cannot share a row, and is empty if they can."""

    looks_ahead: bool
    packing_obstacle: str


def uses_flash_attention(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def probe_attention(model: Any, vocabulary: int) -> Attention:
    """Runs a document before another, behind it, and packed behind it.

    What a token sees is read from gradients, which are exactly 0 for all else, however coarsely the model rounds.
    """
    tokens = torch.linspace(0.3, 0.7, 2 * _LENGTH).mul(vocabulary).long()  # special tokens are at either end
    rows, positions = torch.stack([tokens.roll(_LENGTH), tokens]), torch.arange(_LENGTH).repeat(1, 2)
    looks_ahead = False
    try:
        with _able_to_run_here(model):
            (before, behind), influence = _run(model, rows, watched=slice(_LENGTH))
            looks_ahead = bool(influence[_LENGTH:].sum() > 1e-3 * influence[:_LENGTH].sum())
            [packed], influence = _run(model, rows[1:], watched=slice(_LENGTH, None), position_ids=positions)
    except Exception as error:  # if it cannot take plain rows either, the first step shows that
        return Attention(looks_ahead, f"a trial on the CPU raised {type(error).__name__}: {error}")

    if influence[:_LENGTH].any():
        return Attention(looks_ahead, "its tokens see the document before them, whatever their position_ids")
    alone = before[:_LENGTH]
    rounding = (behind[_LENGTH:] - alone).norm() * max(0.01, 2 * torch.finfo(model.dtype).eps ** 0.5)
    is_as_alone = (packed[_LENGTH:] - alone).norm() <= rounding
    return Attention(looks_ahead, "" if is_as_alone else "it does not count a document's positions from 0")


@torch.enable_grad()
def _run(model: Any, rows: torch.Tensor, watched: slice, **inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The log probabilities, and how much each token of the first row bears on those at its `watched` places."""
    embedded: list[torch.Tensor] = []

    def tap(module: torch.nn.Module, given: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # which the model may change in place

    inputs = {name: value.to(model.device) for name, value in {"input_ids": rows, **inputs}.items()}
    with model.get_input_embeddings().register_forward_hook(tap):
        found = model(**inputs, use_cache=False).logits.float().log_softmax(-1)
    [gradient] = torch.autograd.grad(found[0, watched, int(rows[0, 0])].sum(), embedded[0])
    return found.detach(), gradient[0].float().norm(dim=-1)


@contextlib.contextmanager
def _able_to_run_here(model: Any) -> Iterator[None]:
    """In eval mode, and without flash attention, which needs a GPU."""
    flash = model.config._attn_implementation if uses_flash_attention(model) else None
    model.eval()
    if flash:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.train()
        if flash:
            model.set_attn_implementation(flash)
