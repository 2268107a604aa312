"""The task for a language model that predicts each next token."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from distrain.errors import InputError
from distrain.hf.attention_probe import probe_attention, uses_flash_attention
from distrain.hf.columns import IGNORED, other_columns, token_column
from distrain.hf.generation import GeneratingTask
from distrain.hf.token_loss import token_loss
from distrain.task import Context


class CausalLM(GeneratingTask):
    """A language model that learns to predict each next token.

    It reads the column `input_ids` and, if there is one, `labels`, where -100 marks a token that is not learned. Packed
    documents do not see each other. It logs `loss`, `accuracy` and `tokens`.
    """

    AUTO_CLASS, PEFT_TASK_TYPE = "AutoModelForCausalLM", "CAUSAL_LM"

    def _examine_model(self) -> None:
        # Now, and not at the first packed batch: once the model is sharded, no worker can run it alone.
        looks_ahead, self._packing_obstacle = probe_attention(self.model, self._vocabulary)
        if looks_ahead:
            raise InputError(
                f"task.model: {self._name} lets a token see those after it, so it would learn to copy them; "
                "choose a causal model or, for an encoder such as BERT, give task.options: {is_decoder: true}"
            )

    def loss(self, batch: Any, ctx: Context) -> dict[str, Any]:
        tokens, is_real = token_column(batch, "input_ids")
        is_target = is_real & F.pad(is_real[:, :-1], (1, 0))  # nothing predicts a row's first token
        inputs = {"input_ids": tokens}
        positions = batch.get("input_ids_position", batch.get("position_ids"))
        self._check_tokens(tokens, tokens.shape[1] if positions is None else int(positions.max()) + 1)
        if positions is not None:
            self._check_packing(batch, is_real)
            is_target &= positions > 0
            inputs["position_ids"] = positions
        elif "attention_mask" in batch:  # a table's own padding comes last, where no real token sees it
            inputs["attention_mask"] = is_real.long()

        targets = F.pad(_labels(batch, tokens).where(is_target, IGNORED)[:, 1:], (0, 1), value=IGNORED)
        if positions is not None and uses_flash_attention(self.model):  # it looks for documents only in a lone row
            inputs, targets = {name: each.reshape(1, -1) for name, each in inputs.items()}, targets.reshape(1, -1)
        return token_loss(self.model, inputs, targets)

    def _check_packing(self, batch: Mapping[str, Any], is_real: torch.Tensor) -> None:
        if self._packing_obstacle:
            raise InputError(
                f"data.pack: {self._name} ({self.model.config.model_type}) cannot keep packed documents apart, as "
                f"{self._packing_obstacle}. In place of data.pack, use batch_size: {{total: TOKENS, of: input_ids}}"
            )
        if "attention_mask" in batch and bool((is_real[:, 1:] & ~is_real[:, :-1]).any()):
            raise InputError("data.pack: attention_mask shows padding in the documents; tokenize them without padding")

    def predict(self, batch: Any, ctx: Context) -> dict[str, Any]:
        """Continue each row, and return the new text as `output` and its tokens as `output_ids`.

        If `labels` show that a row ends with an answer, that answer is left out of the prompt.
        """
        tokens, is_real = token_column(batch, "input_ids")
        labels, tokenizer = _labels(batch, tokens), self.tokenizer
        end = None if tokenizer is None else tokenizer.eos_token_id
        prompts = [_prompt(tokens[row, real], labels[row, real], end) for row, real in enumerate(is_real)]
        tokens = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence(list(map(torch.ones_like, prompts)), batch_first=True, padding_side="left")
        self._check_tokens(tokens, tokens.shape[1] + self._generation["max_new_tokens"])
        return other_columns(batch) | self._generate(tokens, mask)


def _labels(batch: Mapping[str, Any], tokens: torch.Tensor) -> torch.Tensor:
    if "labels" not in batch:
        return tokens
    labels, _ = token_column(batch, "labels")
    lengths = [batch[name] for name in ("input_ids_length", "labels_length") if name in batch]
    if labels.shape != tokens.shape or (len(lengths) == 2 and not torch.equal(*lengths)):
        raise InputError("labels must be as long as input_ids in each row, with -100 where a token is not learned")
    return labels


def _prompt(tokens: torch.Tensor, labels: torch.Tensor, end: int | None) -> torch.Tensor:
    """Up to the last token that is not learned. If all are, it is the whole text without its end token."""
    if len(given := (labels == IGNORED).nonzero()):
        return tokens[: int(given[-1]) + 1]
    return tokens[:-1] if len(tokens) > 1 and int(tokens[-1]) == end else tokens
