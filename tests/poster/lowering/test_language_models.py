"""Whole language models lower with their masks, rotary embeddings and dropout."""

import pytest
import torch

from tests.poster.lowering.comparing import Calling, compare_module

SIZES = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
SETTINGS = {
    "gpt2": {},
    "llama": {"intermediate_size": 24, "num_key_value_heads": 2, "attention_dropout": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_language_model_equals_pytorch(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **SIZES, **SETTINGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    module = Calling(lambda tokens, inner: inner(tokens, labels=tokens).loss, model)
    compare_module(module.train(), torch.randint(23, (3, 7)))
