"""Fine-tune a Hugging Face language model on paragraphs of uneven length: the help texts that come with Python."""

import zlib
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import distrain

PAD = -100


def paragraphs(model: str, held_out: bool = False, most_tokens: int = 64, most_rows: int | None = None):
    """A list is a map-style Dataset. A tenth of the paragraphs is held out, by their text, so none is in both parts."""
    texts = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    chosen = [text for text in texts if len(text) > 60 and (zlib.crc32(text.encode()) % 10 == 0) == held_out]
    tokens = AutoTokenizer.from_pretrained(model)(chosen[:most_rows], truncation=True, max_length=most_tokens)
    return [torch.tensor(ids) for ids in tokens["input_ids"]]


def pad(rows):
    return pad_sequence(rows, batch_first=True, padding_value=PAD)


class LanguageModel(distrain.Task):
    def __init__(self, model: str):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(model)

    def loss(self, tokens, ctx):
        logits = self.model(tokens.clamp(min=0), attention_mask=tokens != PAD, use_cache=False).logits
        targets = tokens[:, 1:]
        total = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="sum")
        # Each token weighs the same, whichever row, micro-batch or worker it is in.
        return distrain.Mean(sum=total, count=(targets != PAD).sum())
