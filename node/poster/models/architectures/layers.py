"""These layers fit a general model to the shape and the range of its data."""

import math

import torch
from torch import Tensor, nn


class Rescale(nn.Module):
    """Brings outputs near zero to the range of a regression's labels."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(outputs))
        self.std = nn.Buffer(torch.ones(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean


class AsImage(nn.Module):
    """Puts images in (batch, channels, height, width) order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
        if len(shape) == 1:
            shape = (math.isqrt(shape[0]),) * 2
        self.shape = (shape[2], *shape[:2]) if self.channels_last else (1, *shape)[-3:]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.channels_last else x.reshape(-1, *self.shape)
