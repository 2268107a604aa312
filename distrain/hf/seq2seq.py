"""The task for a model with an encoder and a decoder, such as T5 or BART."""

from typing import Any

import torch
import torch.nn.functional as F

from distrain.hf.columns import IGNORED, other_columns, token_column
from distrain.hf.generation import GeneratingTask
from distrain.hf.token_loss import token_loss
from distrain.task import Context


class Seq2Seq(GeneratingTask):
    """An encoder and a decoder, such as T5 or BART, that learn to generate `labels` from `input_ids`.

    It logs `loss`, `accuracy` and `tokens`.
    """

    AUTO_CLASS, PEFT_TASK_TYPE = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"

    def loss(self, batch: Any, ctx: Context) -> dict[str, Any]:
        tokens, is_real = token_column(batch, "input_ids")
        labels, is_label = token_column(batch, "labels")
        self._check_tokens(tokens, max(tokens.shape[1], labels.shape[1]))
        targets = labels.where(is_label, IGNORED)
        inputs = {"input_ids": tokens, "attention_mask": is_real.long(), "decoder_input_ids": self._shifted(targets)}
        return token_loss(self.model, inputs, targets)

    def _shifted(self, targets: torch.Tensor) -> torch.Tensor:
        """What the decoder reads. Some models have their own rule, as mBART does, which begins with the language."""
        if own_rule := getattr(self.model, "prepare_decoder_input_ids_from_labels", None):
            return torch.as_tensor(own_rule(labels=targets))
        config = self.model.config
        shifted = F.pad(targets[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return shifted.where(shifted != IGNORED, config.pad_token_id)

    def predict(self, batch: Any, ctx: Context) -> dict[str, Any]:
        """Generate each row's answer, and return its text as `output` and its tokens as `output_ids`."""
        tokens, is_real = token_column(batch, "input_ids")
        self._check_tokens(tokens, tokens.shape[1])
        return other_columns(batch) | self._generate(tokens, is_real)
