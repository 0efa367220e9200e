"""Hugging Face model folders that are small enough to train in a test."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

END, START = "<end>", "<start>"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LAYER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
CONFIGS = {
    "openai-gpt": ("CausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}),
    "t5": (
        "Seq2SeqLM",
        {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "gemma3": (
        "ImageTextToText",
        {
            "text_config": _LAYER
            | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
            | {"sliding_window": 12, "vocab_size": 300, "initializer_range": 0.2},
            "vision_config": _LAYER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
        },
    ),
    "llava": (
        "ImageTextToText",
        {
            "text_config": _LAYER
            | {"num_attention_heads": 2, "vocab_size": 300, "initializer_range": 0.2},
            "vision_config": _LAYER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
            "image_token_index": 299,
        },
    ),
    "gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}),
    "distilbert": ("MaskedLM", {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}),
    "roberta": (
        "MaskedLM",
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "pad_token_id": 0},
    ),
    "llama": (
        "CausalLM",
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "initializer_range": 0.2, "tie_word_embeddings": True},
    ),
    "vit": (
        "ImageClassification",
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
    ),
}


def save_pretrained(kind, folder, classes=None, chat_template=None, **changes):
    """With `classes`, the model has a head for them. `changes` are to its config."""
    task, sizes = CONFIGS[kind]
    if classes:
        task = task if kind == "vit" else "SequenceClassification"
        sizes = sizes | {"id2label": dict(enumerate(classes))}
    if kind == "vit":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        padding = None if kind == "gpt2" else END
        tokenizer = llama_tokenizer() if kind == "llama" else byte_tokenizer(pad_token=padding)
        if chat_template:
            tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
            tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(folder)
        sizes = sizes | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    getattr(transformers, f"AutoModelFor{task}").from_config(config).save_pretrained(folder)
    return str(folder)


def byte_tokenizer(**special):
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=END, **special)


def llama_tokenizer():
    """It starts every text with a token, pads on the left and has no token to pad with."""
    tokenizer = byte_tokenizer(bos_token=START, padding_side="left")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, tokenizer.bos_token_id)]
    )
    return tokenizer
