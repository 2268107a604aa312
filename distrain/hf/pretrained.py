"""What the tasks share: a pretrained model, perhaps with LoRA, its tokenizer, and their export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from distrain.config.paths import NameOrPath
from distrain.errors import InputError, suggest
from distrain.hf.loading import find_tokenizer, hub_options, load_model, no_progress_bars
from distrain.task import Task

_DTYPES = ("float32", "bfloat16", "float16", "auto")


class PretrainedTask(Task):
    """`self.model` is the model of transformers, or a `PeftModel` around it.

    `model` and `tokenizer` are names on the Hub, or folders. `lora` holds arguments for peft's `LoraConfig`, and
    `options` for `from_pretrained`.
    """

    AUTO_CLASS: ClassVar[str]
    PEFT_TASK_TYPE: ClassVar[str]

    def __init__(
        self,
        model: NameOrPath,
        lora: Mapping[str, Any] | None = None,
        dtype: str = "float32",
        tokenizer: NameOrPath | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise InputError(f"task.dtype: it is {dtype}; {suggest(dtype, _DTYPES)}")
        options = {"dtype": dtype, **(options or {})}
        self._name = str(model)
        shared = hub_options(options) | {name: options[name] for name in options.keys() & {"trust_remote_code"}}
        self._tokenizer_source = (str(tokenizer), {}) if tokenizer else (self._name, shared)
        self.model = load_model(getattr(transformers, self.AUTO_CLASS), self._name, options, lora, self.PEFT_TASK_TYPE)
        self.model.train()

        config = self.model.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            raise InputError(
                f"{model} asks for a loss that balances its experts over a whole batch, which this task does not "
                "compute; train without it, with task.options: {output_router_logits: false}, or write your own task"
            )
        self._vocabulary = self.model.get_input_embeddings().weight.shape[0]
        has_rotary_positions = getattr(config, "rope_parameters", None) is not None  # they go on beyond any length
        self._max_length = None if has_rotary_positions else getattr(config, "max_position_embeddings", None)

    @property
    def tokenizer(self) -> Any:
        """None if the model has none."""
        return find_tokenizer(*self._tokenizer_source)

    def export(self, folder: Path) -> None:
        """The whole model for `from_pretrained`, or with LoRA the adapter for peft, and the tokenizer."""
        with no_progress_bars():
            self.model.save_pretrained(str(folder))
        if (tokenizer := self.tokenizer) is not None:
            tokenizer.save_pretrained(str(folder))

    @torch.compiler.disable
    def _check_tokens(self, tokens: torch.Tensor, length: int) -> None:
        """The model itself would fail with a bare IndexError or, on a GPU, take the process down."""
        if self._max_length and length > self._max_length:
            raise InputError(
                f"a row needs {length} positions, and {self._name} has {self._max_length}; "
                "shorten the rows, with data.map.max_length or data.pack"
            )
        if tokens.numel() and (largest := int(tokens.max())) >= self._vocabulary:
            raise InputError(
                f"a row has token {largest}, and {self._name} knows only {self._vocabulary} tokens; "
                "tokenize the data with this model's own tokenizer"
            )
