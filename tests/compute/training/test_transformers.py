"""Tiny `transformers` models, as shipped, train and score as they do in eager PyTorch.

Set FAMILIES=all to test every architecture.
"""

import os

import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from torch.nn import functional as F

from market.compute.program.tensors import FORMAT_KEY
from market.compute.training.holdout import Holdout
from market.compute.training.optimizers import learning_rate
from tests.poster.models.test_architectures import CLASSES

CAUSAL, TEXT, IMAGE = "CausalLM", "SequenceClassification", "ImageClassification"
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 24, "initializer_range": 0.2}
TOKENS = LAYERS | {"vocab_size": CLASSES, "max_position_embeddings": 8}
TOKENS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
PATCHES = LAYERS | {"image_size": 16, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
SIZES = {
    **dict.fromkeys(("gpt2", "gpt_neox", "phi", "phi3", "bert", "roberta"), TOKENS),
    **dict.fromkeys(("llama", "qwen2", "qwen3", "gemma"), GROUPED),
    **dict.fromkeys(("mistral", "gemma2", "gemma3_text"), GROUPED | {"sliding_window": 4}),
    **dict.fromkeys(("albert", "electra"), TOKENS | {"embedding_size": 8}),
    "opt": TOKENS | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "distilbert": TOKENS | {"hidden_dim": 24},
    "deberta-v2": TOKENS
    | {"pooler_hidden_size": 16, "relative_attention": True, "position_buckets": 4}
    | {"pos_att_type": ["p2c", "c2p"]},
    "modernbert": TOKENS | {"cls_token_id": 1, "sep_token_id": 2},
    "vit": PATCHES,
    "deit": PATCHES | {"architectures": ["DeiTForImageClassification"]},
    "dinov2": PATCHES | {"image_size": 32},  # Its positions are resized to fit the images.
    "swin": {"image_size": 16, "patch_size": 2, "window_size": 4}
    | {"embed_dim": 8, "depths": [2], "num_heads": [2]},
    "resnet": STAGES | {"embedding_size": 4},
    "convnext": STAGES | {"num_stages": 2, "drop_path_rate": 0.2},
    "mobilenet_v2": {"depth_multiplier": 0.1},
}
ALWAYS = {
    CAUSAL: "gpt2 llama+lora",
    TEXT: "distilbert gpt2",
    IMAGE: "resnet",
}
THE_REST = {
    CAUSAL: "gpt2+lora llama qwen2 qwen3 mistral gemma gemma2 gemma3_text gpt_neox opt phi phi3",
    TEXT: "distilbert+lora bert roberta albert electra deberta-v2 modernbert llama",
    IMAGE: "vit deit dinov2 swin convnext mobilenet_v2",
}
GROUPS = (ALWAYS, THE_REST) if os.environ.get("FAMILIES") == "all" else (ALWAYS,)
CASES = [(task, name) for group in GROUPS for task in group for name in group[task].split()]


def build(task, name):
    kind, _, adapters = name.partition("+")
    config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **SIZES[kind])
    module = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if not adapters:
        return module
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM" if task == CAUSAL else "SEQ_CLS",
        target_modules="all-linear",
        lora_dropout=0.1,
        fan_in_fan_out=kind == "gpt2",
    )
    return peft.get_peft_model(module, lora)


def examples(task):
    """Texts to classify differ in length, so a mask that tracing had fixed would show."""
    generator, labels = np.random.default_rng(0), np.arange(40) % CLASSES
    if task == IMAGE:
        return {"pixel_values": generator.standard_normal((40, 3, 16, 16), np.float32)}, labels
    tokens = generator.integers(1, CLASSES, size=(40, 7))
    if task == CAUSAL:
        return {"input_ids": tokens[:, :-1]}, tokens[:, 1:]
    mask = np.arange(6) < generator.integers(2, 7, size=(40, 1))
    return {"input_ids": tokens[:, :6] * mask, "attention_mask": mask}, labels


def eager_loss(module, rows):
    inputs = {name.removeprefix("x."): torch.tensor(column) for name, column in rows.items()}
    labels = inputs.pop("y")
    return F.cross_entropy(module(**inputs).logits.reshape(-1, CLASSES), labels.reshape(-1))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), CASES)
def test_shipped_steps_equal_eager_steps(module_job, request, task, name):
    if task == IMAGE:  # At this size, one ReLU that narrow rounding flips moves every weight.
        request.getfixturevalue("wide_products")
    rtol, atol = (1e-4, 1e-5) if task == IMAGE else (1e-3, 1e-4)
    torch.manual_seed(0)
    module = build(task, name)
    settings = {"optimizer": "sgd", "lr": 0.1, "steps": 3, "round_steps": 2, "clip": 0}
    if name == "mobilenet_v2":  # After a second step, PyTorch's float32 is far from its float64.
        settings |= {"lr": 1e-4, "steps": 1}
    job = module_job(module, *examples(task), shards=1, density=1, **settings)
    before = torch.nn.utils.parameters_to_vector(module.parameters())
    optimizer = torch.optim.SGD(module.train().parameters(), momentum=0.9)
    for step, rows in job.batches():
        optimizer.param_groups[0]["lr"] = learning_rate(job.training, step)
        optimizer.zero_grad()
        with job.drawing(step):
            eager_loss(module, rows).backward()
        optimizer.step()
    checkpoint = job.train()
    state = safetensors.torch.load(job.export(checkpoint)["model.safetensors"])
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=rtol, atol=atol)
    assert (torch.nn.utils.parameters_to_vector(module.parameters()) - before).abs().max() > 1e-3
    (part,) = Holdout.decode(job.blobs[job.prepared.holdout]).parts
    held_out = safetensors.numpy.load(job.blobs[part.chunks[0].digest])
    del held_out[FORMAT_KEY]
    expected = eager_loss(module.eval(), held_out).item()
    assert job.score(checkpoint)["loss"] == pytest.approx(expected, rel=rtol)
