"""`chat`: a function for `data.map` that applies a model's chat template, and masks all but the assistant's replies."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from distrain.config.paths import NameOrPath
from distrain.errors import InputError, suggest
from distrain.hf.columns import IGNORED
from distrain.hf.loading import require_tokenizer
from distrain.hf.map_columns import Columns, kept_columns, limited, read_column

Conversation = list[dict[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def chat(
    batch: Mapping[str, list[Any]],
    model: NameOrPath,
    messages: str = "messages",
    prompt: str | None = None,
    reply: str | None = None,
    learn: str = "all",
    max_length: int | None = None,
    keep: Sequence[str] | None = None,
    template: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    training: bool = False,
) -> Columns:
    """A function for `data.map` that applies a model's chat template, and gives `input_ids` and `labels`.

    Only the assistant's replies are learned.

    - `messages`: the column with each conversation, as a list of `{role, content}`.
    - `prompt`, `reply`: two columns of text to use in place of `messages`.
    - `learn`: `all` the replies, or only the `last`.
    - `template`: arguments for `apply_chat_template`. A column called `tools` is passed to it too.

    The other arguments are as for `tokenize`. A conversation that does not end with a reply gets the template's cue for
    one, so that `predict` can continue it.
    """
    if learn not in ("all", "last"):
        raise InputError(f"data.map.learn: it is {learn}; the choices are all and last")
    if training and reply:  # without it, the run would take its steps and learn nothing
        read_column(batch, reply, "reply")
    tokenizer, template = require_tokenizer(str(model), options), dict(template or {})
    if not (tokenizer.chat_template or template.get("chat_template")):
        raise InputError(
            f"data.map.model: {model} has no chat template; name its instruction-tuned version, "
            "or use distrain.hf:tokenize with `text` and `target`"
        )
    fixed = {"tokenize": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    columns: Columns = {"input_ids": [], "labels": []}
    for row, conversation in enumerate(_conversations(batch, messages, prompt, reply)):
        tools = batch["tools"][row] if "tools" in batch else None
        own = {"tools": json.loads(tools) if isinstance(tools, str) else _without_nulls(tools)} if tools else {}
        encode = partial(tokenizer.apply_chat_template, **template | own | fixed)
        tokens = encode(conversation, add_generation_prompt=conversation[-1]["role"] != "assistant")
        labels = [IGNORED] * len(tokens)
        turns = [index for index, message in enumerate(conversation) if index and message["role"] == "assistant"]
        for turn in turns if learn == "all" else turns[-1:]:
            if (span := _span_of_reply(tokens, conversation[: turn + 1], encode, special)) is None:
                raise InputError(
                    f"data.map: the chat template of {model} writes a conversation otherwise once it goes on, so "
                    f"message {turn + 1} cannot be told from its prompt; try `learn: last`, or a map of your own"
                )
            labels[span] = tokens[span]
        columns["input_ids"].append(tokens)
        columns["labels"].append(labels)
    return kept_columns(batch, keep) | limited(columns, max_length, tokenizer)


def _conversations(
    batch: Mapping[str, list[Any]], messages: str, prompt: str | None, reply: str | None
) -> list[Conversation]:
    if reply and not prompt:
        raise InputError("data.map.prompt: `reply` needs this too: the column with the user's text")
    if not prompt:
        return [_checked(each, messages) for each in read_column(batch, messages, "messages")]
    columns = {"user": read_column(batch, prompt, "prompt")}
    if reply and reply in batch:
        columns["assistant"] = read_column(batch, reply, "reply")

    def as_messages(role: str, value: Any) -> Conversation:
        return value if isinstance(value, list) else [{"role": role, "content": str(value)}]

    rows = (map(as_messages, columns, values) for values in zip(*columns.values(), strict=True))
    return [_checked([message for part in parts for message in part], prompt) for parts in rows]


def _checked(conversation: Any, column: str) -> Conversation:
    is_list = isinstance(conversation, list) and conversation
    if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in conversation):
        raise InputError(
            f"data.map.messages: each row of {column} must be a list of {{role, content}}, and one is "
            f"{conversation!r:.100}; for columns of text, give `prompt` and `reply`"
        )
    for message in conversation:
        if (role := message["role"]) not in _ROLES:  # or replies under another name would be masked in silence
            raise InputError(f"data.map.messages: {column} has the role {role!r}; {suggest(role, _ROLES)}")
    return list(map(_without_nulls, conversation))


def _without_nulls(value: Any) -> Any:
    """A table gives every tool call the arguments of all the others too, as nulls."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _span_of_reply(
    tokens: list[int], so_far: Conversation, encode: Callable[..., list[int]], special: set[int]
) -> slice | None:
    """Where the last message of `so_far` is in the whole conversation's `tokens`: after its cue, to its turn's end.

    The last token of a shorter conversation may differ, as it can merge with what follows, or mark the end of the text.
    """
    prompt, through = encode(so_far[:-1], add_generation_prompt=True), encode(so_far)
    start, stop = _shared(tokens, prompt), _shared(tokens, through)
    if start < len(prompt) - 1:
        return None
    if stop >= len(through) - 1:
        return slice(start, stop)
    # Some templates drop the reasoning from earlier replies. Those still end with the token that ends a turn.
    end_of_turn = next((token for token in reversed(through) if token in special), None)
    return slice(start, tokens.index(end_of_turn, start) + 1) if end_of_turn in tokens[start:] else None


def _shared(one: list[int], other: list[int]) -> int:
    """How many tokens both begin with."""
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))
