"""The task for a model that gives each text a class, several classes or a number."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from distrain.config.paths import NameOrPath
from distrain.errors import InputError, suggest
from distrain.hf.columns import other_columns, token_column
from distrain.hf.pretrained import PretrainedTask
from distrain.task import Context

_SINGLE, _MULTIPLE, _REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class TextClassifier(PretrainedTask):
    """A model that gives each text a class, several classes or a number.

    It reads the columns `input_ids` and `labels` (or `label`), which holds the classes' indices or names. It logs
    `loss` and, unless it is a regression, `accuracy`.

    - `classes`: the number of classes, or their names. The default is those of the model's head, and 1 is a regression.
    - `multi_label`: each row's label is a list of 0s and 1s, one for each class.
    """

    AUTO_CLASS, PEFT_TASK_TYPE = "AutoModelForSequenceClassification", "SEQ_CLS"

    def __init__(
        self,
        model: NameOrPath,
        classes: int | Sequence[str] | None = None,
        multi_label: bool = False,
        lora: Mapping[str, Any] | None = None,
        dtype: str = "float32",
        tokenizer: NameOrPath | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, lora, dtype, tokenizer, _head_options(classes, multi_label) | dict(options or {}))
        config = self.model.config
        config.problem_type = config.problem_type or (_REGRESSION if config.num_labels == 1 else _SINGLE)
        self._kind, self._classes = (
            config.problem_type,
            [str(config.id2label[index]) for index in range(config.num_labels)],
        )
        are_numbers = all(name.removeprefix("-").isdecimal() for name in self._classes)  # such as 1 to 5 stars
        self._is_named_by_numbers = are_numbers and self._classes != list(map(str, range(config.num_labels)))
        text_config = config.get_text_config()
        if getattr(text_config, "pad_token_id", None) is None:  # a decoder finds a row's last token by it
            end = getattr(text_config, "eos_token_id", None)
            text_config.pad_token_id = end[0] if isinstance(end, list) else end
        self._padding = text_config.pad_token_id or 0

    def _logits(self, batch: Any) -> torch.Tensor:
        tokens, is_real = token_column(batch, "input_ids")
        self._check_tokens(tokens, tokens.shape[1])
        inputs = {"input_ids": tokens.where(is_real, self._padding), "attention_mask": is_real.long()}
        if "token_type_ids" in batch and getattr(self.model.config, "type_vocab_size", None):
            inputs["token_type_ids"] = batch["token_type_ids"]
        if getattr(self.model.config, "use_cache", False):
            inputs["use_cache"] = False  # type: ignore[assignment]
        return torch.as_tensor(self.model(**inputs).logits).float()

    def loss(self, batch: Any, ctx: Context) -> dict[str, Any]:
        logits = self._logits(batch)
        labels = batch.get("labels", batch.get("label"))
        if labels is None:
            raise InputError("the batch has no column called labels; name the one with the classes, as data.map.label")
        if self._kind == _SINGLE:
            classes = self._class_indices(labels).to(logits.device)
            return {"loss": F.cross_entropy(logits, classes), "accuracy": (logits.argmax(1) == classes).float().mean()}
        if not isinstance(labels, torch.Tensor) or labels.numel() != logits.numel():
            raise InputError(f"labels: each row must have {logits.shape[1]} number(s), one for each of task.classes")
        wanted = labels.reshape(logits.shape).float()
        if self._kind == _REGRESSION:
            return {"loss": F.mse_loss(logits, wanted)}
        is_right = (logits > 0) == (wanted > 0.5)
        return {"loss": F.binary_cross_entropy_with_logits(logits, wanted), "accuracy": is_right.float().mean()}

    def _class_indices(self, labels: Any) -> torch.Tensor:
        if isinstance(labels, torch.Tensor) and labels.dim() == 1 and self._is_named_by_numbers:
            labels = [f"{number:.15g}" for number in labels.tolist()]
        if not isinstance(labels, torch.Tensor):
            for name in labels:
                if name not in self._classes:
                    raise InputError(f"labels: {name!r} is not one of task.classes; {suggest(name, self._classes)}")
            return torch.tensor([self._classes.index(name) for name in labels])
        if labels.dim() != 1:
            raise InputError("labels: each row has a list; if it may have several classes, set task.multi_label: true")
        indices = labels.long()
        if len(wrong := labels[(indices != labels) | (indices < 0) | (indices >= len(self._classes))]):
            raise InputError(
                f"labels: a row has {wrong[0].item():g}, and the classes are 0 to {len(self._classes) - 1}; "
                "set task.classes to their number, or to 1 for a regression"
            )
        return indices

    def predict(self, batch: Any, ctx: Context) -> dict[str, Any]:
        """Return `prediction`: the class's name, a list of names, or the number. Classes also get `probabilities`."""
        logits = self._logits(batch)
        if self._kind == _REGRESSION:
            return other_columns(batch) | {"prediction": logits.squeeze(1)}
        if self._kind == _SINGLE:
            names = [self._classes[index] for index in logits.argmax(1).tolist()]
            return other_columns(batch) | {"prediction": names, "probabilities": logits.softmax(1)}
        chosen = [[self._classes[index] for index in row.nonzero().flatten().tolist()] for row in logits > 0]
        return other_columns(batch) | {"prediction": chosen, "probabilities": logits.sigmoid()}


def _head_options(classes: int | Sequence[str] | None, multi_label: bool) -> dict[str, Any]:
    """For `from_pretrained`. A head for another number of classes is replaced by a new one."""
    if classes is None:
        return {"problem_type": _MULTIPLE} if multi_label else {}
    names = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]
    if isinstance(classes, str | bool) or not names or len(set(names)) < len(names):
        raise InputError(f"task.classes: it is {classes!r}; give their number, or a list of different names")
    kind = _REGRESSION if len(names) == 1 else _SINGLE
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": _MULTIPLE if multi_label else kind,
        "ignore_mismatched_sizes": True,
    }
