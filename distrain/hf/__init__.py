"""Ready-made tasks for Hugging Face models, and functions for `data.map` that make their rows. It is the `hf` extra."""

from distrain import extras

extras.require("hf", "distrain.hf")

from distrain.hf.causal_lm import CausalLM  # noqa: E402
from distrain.hf.chats import chat  # noqa: E402
from distrain.hf.classifier import TextClassifier  # noqa: E402
from distrain.hf.seq2seq import Seq2Seq  # noqa: E402
from distrain.hf.texts import tokenize  # noqa: E402

__all__ = ["CausalLM", "Seq2Seq", "TextClassifier", "chat", "tokenize"]
