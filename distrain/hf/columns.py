"""The token columns of a batch, whether a table padded them or a `collate` did."""

from collections.abc import Mapping
from typing import Any

import torch

from distrain.errors import InputError

IGNORED = -100  # the label of a token that is not learned
_FOR_THE_MODEL = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")


def token_column(batch: Any, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Its tokens, and which of them are not padding."""
    if not isinstance(batch, Mapping) or name not in batch:
        found = f"only {', '.join(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        raise InputError(
            f"the task needs the column {name}, and the batch {'has ' * isinstance(batch, Mapping)}{found}; "
            "data.map can make it, with distrain.hf:tokenize or distrain.hf:chat"
        )
    tokens = batch[name]
    if not isinstance(tokens, torch.Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
        raise InputError(f"{name} must hold a list of token ids in each row, with no nulls")
    places = torch.arange(tokens.shape[1], device=tokens.device)
    lengths = batch.get(f"{name}_length")
    is_real = torch.ones_like(tokens, dtype=torch.bool) if lengths is None else places < lengths[:, None]
    if name == "input_ids" and "attention_mask" in batch:
        is_real = is_real & batch["attention_mask"].bool()
    return tokens.long(), is_real


def other_columns(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Those with one number or text a row, such as an id, for predictions to carry along."""

    def is_carried(name: str, values: Any) -> bool:
        is_length = name.endswith("_length") and name.removesuffix("_length") in batch
        is_flat = isinstance(values, list) or (isinstance(values, torch.Tensor) and values.dim() == 1)
        return is_flat and not is_length and name not in _FOR_THE_MODEL

    return {name: values for name, values in batch.items() if is_carried(name, values)}
