"""`tokenize`: a function for `data.map` that turns columns of text into what the tasks read."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import transformers

from distrain.config.paths import NameOrPath
from distrain.errors import InputError
from distrain.hf.columns import IGNORED
from distrain.hf.loading import hub_options, is_adapter, require_tokenizer
from distrain.hf.map_columns import Columns, kept_columns, limited, read_column


def tokenize(
    batch: Mapping[str, list[Any]],
    model: NameOrPath,
    text: str | Sequence[str] = "text",
    target: str | None = None,
    label: str | None = None,
    prefix: str = "",
    max_length: int | None = None,
    keep: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    training: bool = False,
) -> Columns:
    """A function for `data.map` that turns columns of text into `input_ids` and, if asked, `labels`.

    - `model`: the model whose tokenizer is used, as a name on the Hub or a folder.
    - `text`: the column to tokenize, or a pair of columns.
    - `target`: a column with the text to learn. For `CausalLM` it follows `text`, which is masked. For `Seq2Seq` it
      becomes the decoder's `labels`.
    - `label`: a column with the classes, which is kept as `labels` for `TextClassifier`.
    - `prefix`: text to put before each row.
    - `max_length`: cut rows to this many tokens. By default none is cut.
    - `keep`: other columns to keep. The default is `id`, if there is one.
    - `options`: arguments for the tokenizer's `from_pretrained`.

    With neither `target` nor `label`, each row is a document, and gets the tokenizer's end token. Data to predict on
    may lack those two columns. distrain itself passes `batch` and `training`.
    """
    names = [text] if isinstance(text, str) else list(text)
    if len(names) not in (1, 2):
        raise InputError(f"data.map.text: it names {len(names)} columns; give one, or a pair")
    if target and label:
        raise InputError("data.map: give `target`, for text to generate, or `label`, for a class, and not both")
    if training and target:  # without it, the run would take its steps and learn nothing
        read_column(batch, target, "target")
    if training and label:
        read_column(batch, label, "label")
    tokenizer = require_tokenizer(str(model), options)
    texts = [_texts(batch, name, "text") for name in names]
    texts[0] = [prefix + each for each in texts[0]]
    # The tokenizer cuts the text and not its special tokens, and of a pair the longer one.
    cut = {"truncation": max_length is not None, "max_length": max_length, "verbose": False}
    encoded = tokenizer(*texts, return_attention_mask=False, **cut)
    columns = {"input_ids": encoded["input_ids"]}
    kept = kept_columns(batch, keep)

    if label:
        columns |= {"token_type_ids": encoded["token_type_ids"]} if "token_type_ids" in encoded else {}
        kept |= {"labels": read_column(batch, label, "label")} if label in batch else {}
    elif not target:
        columns["input_ids"] = [_ended(row, tokenizer) for row in columns["input_ids"]]
        if max_length is None:  # a document may be of any length, to be packed
            return kept | columns
    elif _has_encoder(str(model), tuple(hub_options(options or {}).items())):
        if target in batch:
            columns["labels"] = tokenizer(text_target=_texts(batch, target, "target"), **cut)["input_ids"]
    else:
        columns = _after_prompts(columns["input_ids"], batch, target, tokenizer)
    return kept | limited(columns, max_length, tokenizer)


def _texts(batch: Mapping[str, list[Any]], name: str, setting: str) -> list[str]:
    values = read_column(batch, name, setting)
    if values and not isinstance(values[0], str):
        remedy = "for conversations, use distrain.hf:chat" if isinstance(values[0], list) else "it must be text"
        raise InputError(f"data.map.{setting}: {name} holds values of type {type(values[0]).__name__}; {remedy}")
    return values


def _ended(tokens: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _after_prompts(prompts: list[list[int]], batch: Mapping[str, list[Any]], target: str, tokenizer: Any) -> Columns:
    """Each is tokenized apart from its answer, as it is when the model is asked."""
    answers: list[list[int]] = [[] for _ in prompts]
    if target in batch:
        encoded = tokenizer(_texts(batch, target, "target"), add_special_tokens=False, verbose=False)
        answers = [_ended(row, tokenizer) for row in encoded["input_ids"]]
    pairs = list(zip(prompts, answers, strict=True))
    return {
        "input_ids": [prompt + answer for prompt, answer in pairs],
        "labels": [[IGNORED] * len(prompt) + answer for prompt, answer in pairs],
    }


@functools.cache
def _has_encoder(model: str, options: tuple[tuple[str, Any], ...]) -> bool:
    if is_adapter(model, dict(options)):
        import peft

        return bool(peft.PeftConfig.from_pretrained(model, **dict(options)).task_type == "SEQ_2_SEQ_LM")
    return bool(transformers.AutoConfig.from_pretrained(model, **dict(options)).is_encoder_decoder)
