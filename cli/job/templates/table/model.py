"""This file runs on your machine only. Miners get the graph of the module that it builds."""

from torch import nn

FEATURES, CLASSES = 64, 10


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
