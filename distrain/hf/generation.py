"""What the tasks that generate text share."""

from collections.abc import Mapping
from typing import Any

import torch

from distrain.config.paths import NameOrPath
from distrain.hf.pretrained import PretrainedTask

_DEFAULTS = {"max_new_tokens": 128, "do_sample": False}  # sampling would follow the split into micro-batches


class GeneratingTask(PretrainedTask):
    """A task whose `predict` calls the model's `generate`, with the arguments in `generate`."""

    def __init__(
        self,
        model: NameOrPath,
        lora: Mapping[str, Any] | None = None,
        dtype: str = "float32",
        tokenizer: NameOrPath | None = None,
        options: Mapping[str, Any] | None = None,
        generate: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, lora, dtype, tokenizer, options)
        self._generation = _DEFAULTS | dict(generate or {})
        self._examine_model()

    def _examine_model(self) -> None:
        """Find out what the loaded model can do, and refuse one that the task cannot train."""

    def _generate(self, tokens: torch.Tensor, mask: torch.Tensor) -> dict[str, list[Any]]:
        """`output_ids` ends before the end token. `output` is its text, if there is a tokenizer."""
        model, tokenizer = self.model, self.tokenizer
        given = self._generation.get("eos_token_id", model.generation_config.eos_token_id)
        ends = [given] if isinstance(given, int) else list(given or ())
        if tokenizer is not None and tokenizer.eos_token_id not in (None, *ends):  # the one that `tokenize` teaches
            ends.append(tokenizer.eos_token_id)
        # Rows that end early are filled with an end token, so that they can be cut there.
        fixed = {"eos_token_id": ends or None, "pad_token_id": ends[0] if ends else 0, "num_return_sequences": 1}
        generated = model.generate(input_ids=tokens, attention_mask=mask.long(), **{**self._generation, **fixed})
        rows = generated[:, 1 if model.config.is_encoder_decoder else tokens.shape[1] :].tolist()
        rows = [row[: next((place for place, token in enumerate(row) if token in ends), len(row))] for row in rows]
        if tokenizer is None:
            return {"output_ids": rows}
        return {"output": [tokenizer.decode(row, skip_special_tokens=True) for row in rows], "output_ids": rows}
