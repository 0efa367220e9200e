"""Hugging Face model folders that are small enough to train in a test."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<end>"
CONFIGS = {
    "gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}),
    "distilbert": ("MaskedLM", {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}),
    "roberta": (
        "MaskedLM",
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "pad_token_id": 0},
    ),
    "vit": (
        "ImageClassification",
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
    ),
}


def save_pretrained(kind, folder):
    task, sizes = CONFIGS[kind]
    if kind == "vit":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        tokenizer = byte_tokenizer(pad_token=None if kind == "gpt2" else END)
        tokenizer.save_pretrained(folder)
        sizes = sizes | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    getattr(transformers, f"AutoModelFor{task}").from_config(config).save_pretrained(folder)
    return str(folder)


def byte_tokenizer(**special):
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=END, **special)
