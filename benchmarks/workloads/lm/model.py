"""A transformer over bytes: 2 layers of width 64, with a context of 64."""

from torch import nn

from node.poster.models.architectures.gpt import GPT


def build() -> nn.Module:
    return GPT(vocabulary=256, context=64, width=64, depth=2, heads=4)
