"""`tokenize` and `chat`, against tokens written out by hand."""

import pyarrow as pa
import pytest
from hfkit import END, TEMPLATE, WORDS, ids, save_model, save_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import distrain
from distrain import hf


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


def talk(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def learned(columns):
    return [" ".join(WORDS[label] for label in row if label != -100) for row in columns["labels"]]


def test_documents_get_an_end_and_are_cut_only_on_request(model):
    batch = {"text": ["a b c", "", "d " * 40], "id": [7, 8, 9], "other": [0, 0, 0]}
    assert hf.tokenize(batch, model) == {
        "id": [7, 8, 9],
        "input_ids": [ids("a b c <end>"), [END], [*ids("d") * 40, END]],
    }
    cut = hf.tokenize(batch, model, max_length=3, keep=["other"])
    assert cut == {"other": [0, 0, 0], "input_ids": [ids("a b c"), [END], ids("d d d")]}


def test_a_target_follows_its_masked_prompt_and_may_be_missing(model):
    found = hf.tokenize({"q": ["a b"], "a": ["c"]}, model, text="q", target="a")
    assert found == {"input_ids": [ids("a b c <end>")], "labels": [[-100, -100, *ids("c <end>")]]}
    assert hf.tokenize({"q": ["a b"]}, model, text="q", target="a") == {
        "input_ids": [ids("a b")],
        "labels": [[-100] * 2],
    }


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=2).map(" ".join), min_size=1, max_size=6))
def test_each_reply_and_its_end_are_learned_and_nothing_else(model, texts):
    tokens, labels = [], []
    for message in talk(*texts):
        said = ids(f"{message['content']} <end>")
        tokens += [*ids(f"<{message['role']}>"), *said]
        labels += [-100, *(said if message["role"] == "assistant" else [-100] * len(said))]
    if len(texts) % 2:
        tokens, labels = [*tokens, *ids("<assistant>")], [*labels, -100]
    assert hf.chat({"messages": [talk(*texts)]}, model) == {"input_ids": [tokens], "labels": [labels]}


def test_a_chat_may_be_two_columns_or_teach_only_its_last_reply(model):
    assert hf.chat({"q": ["a"], "a": ["b"]}, model, prompt="q", reply="a") == hf.chat(
        {"messages": [talk(*"ab")]}, model
    )
    assert learned(hf.chat({"messages": [talk(*"abcd")]}, model, learn="last")) == ["d <end>"]


def test_a_tool_call_does_not_learn_the_arguments_of_other_rows(tmp_path):
    names = TEMPLATE.replace("{{ m.content }}", "{{ m.content }} {{ m.call | join(' ') }}")
    rows = [[*talk("a"), {"role": "assistant", "content": "", "call": {name: 1}}] for name in "xy"]
    batch = pa.table({"messages": rows}).to_pydict()
    assert learned(hf.chat(batch, save_tokenizer(tmp_path, names))) == ["x <end>", "y <end>"]


def test_templates_that_write_the_last_turn_otherwise_are_masked_or_refused(tmp_path):
    batch = {"messages": [talk(*"abcd")]}
    thinking = TEMPLATE.replace(
        "{{ m.content }}", "{% if loop.last and loop.index is even %}think {% endif %}{{ m.content }}"
    )
    assert learned(hf.chat(batch, save_tokenizer(tmp_path / "thinking", thinking))) == ["b <end> think d <end>"]

    before_last_prompt = "{% if loop.index is odd and loop.revindex < 3 %}<system> z z {% endif %}<{{ m.role }}>"
    moving = save_tokenizer(tmp_path / "moving", TEMPLATE.replace("<{{ m.role }}>", before_last_prompt))
    with pytest.raises(distrain.InputError, match=r"message 2 cannot be told from its prompt; try `learn: last`"):
        hf.chat(batch, moving)
    assert learned(hf.chat(batch, moving, learn="last")) == ["d <end>"]


def test_mistakes_are_refused_with_their_remedy(model, tmp_path):
    pairs = {"q": ["a"], "answer": ["b"]}
    mistakes = {
        "did you mean texts": lambda: hf.tokenize({"texts": ["a"]}, model),
        "a row has no text": lambda: hf.tokenize({"text": ["a", None]}, model),
        "use distrain.hf:chat": lambda: hf.tokenize({"text": [talk("a")]}, model),
        "target: .* did you mean answer": lambda: hf.tokenize(pairs, model, "q", target="anwser", training=True),
        "label: .* did you mean answer": lambda: hf.tokenize(pairs, model, "q", label="anwser", training=True),
        "reply: .* did you mean answer": lambda: hf.chat(pairs, model, prompt="q", reply="anwser", training=True),
        "has no tokenizer": lambda: hf.tokenize({"text": ["a"]}, tmp_path),
        "max_length: a row has 40 tokens": lambda: hf.tokenize({"text": ["a " * 40], "y": [0]}, model, label="y"),
        "the role 'gpt'": lambda: hf.chat({"messages": [[{"role": "gpt", "content": "a"}]]}, model),
        "give `prompt` and `reply`": lambda: hf.chat({"messages": ["a"]}, model),
        "no chat template": lambda: hf.chat({"messages": [talk("a")]}, save_tokenizer(tmp_path / "plain", None)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(distrain.InputError, match=message):
            mistake()
