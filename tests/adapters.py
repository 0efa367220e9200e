"""LoRA adapters that already change what a model computes."""

import peft
import torch

from node.poster.models.hub import quietly


def with_adapters(model, **options):
    """Wrap the model, and move all that the wrapper trains away from its first values."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options)
    with quietly():
        adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter.add_(torch.randn(parameter.shape) / 10)
    return adapted
