"""Transformers over bytes, of 4 layers, with a context of 128."""

from torch import nn

from node.poster.models.architectures.gpt import GPT


def of_768() -> nn.Module:
    return GPT(vocabulary=256, context=128, width=768, depth=4, heads=12)


def of_512() -> nn.Module:
    return GPT(vocabulary=256, context=128, width=512, depth=4, heads=8)
