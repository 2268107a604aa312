"""Tiny models of transformers in folders, with a tokenizer of a few words."""

import tokenizers
import torch
import transformers
from kit import Project

SPECIAL = ["<pad>", "<unk>", "<end>", "<user>", "<assistant>", "<system>"]
WORDS = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyz", "think"]
END = WORDS.index("<end>")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)

_TOKENS = {"vocab_size": len(WORDS), "bos_token_id": END, "eos_token_id": END}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_BERT = {"intermediate_size": 32, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_HYBRID = {"layer_types": ["conv", "full_attention"], "intermediate_size": 32, "num_key_value_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", {**_SIZES, "intermediate_size": 32, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {**_SIZES, **_NO_DROPOUT, "n_positions": 32}),
    "bloom": ("BloomForCausalLM", _SIZES),
    "lfm2": ("Lfm2ForCausalLM", {**_SIZES, **_HYBRID}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "dropout_rate": 0.0}),
    "bert": ("BertForMaskedLM", {**_SIZES, **_BERT}),
}


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def save_tokenizer(folder, template=TEMPLATE):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: ids(word)[0] for word in WORDS}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<pad>", "extra_special_tokens": SPECIAL[3:]}
    options = {"chat_template": template, "model_max_length": 32}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options).save_pretrained(folder)
    return str(folder)


def save_model(folder, kind, **changes):
    name, shape = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**_TOKENS | shape | changes)).save_pretrained(folder)
    return save_tokenizer(folder)


def project(folder, kind, task, **config):
    """Its model is the folder `base`, named as a user would: from the config's own folder."""
    save_model(folder / "base", kind)
    settings = {"epochs": 2, "batch_size": 4, "optimizer": {"use": "torch.optim:SGD", "lr": 0.1}}
    data = {"train": "t.parquet", "valid": "t.parquet"} | config.pop("data", {})
    return Project(folder, task={"model": "base"} | task, data=data, **settings | config)
