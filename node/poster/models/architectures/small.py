"""These small general-purpose models are sized from the shape of one example."""

import math

from torch import nn

from node.poster.models.architectures.layers import AsImage, Rescale


def mlp(shape: tuple[int, ...], outputs: int, rescale: bool) -> nn.Module:
    dropout = 0.0 if rescale else 0.1  # It would bias a regression's outputs.
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 256),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(256, outputs),
        Rescale(outputs) if rescale else nn.Identity(),
    )


def cnn(shape: tuple[int, ...], outputs: int, rescale: bool) -> nn.Module:
    as_image = AsImage(shape)
    channels, height, width = as_image.shape
    blocks: list[nn.Module] = []
    while len(blocks) < 2 or max(height, width) > 8:
        wider = min(16 << len(blocks), 128)
        convolution = nn.Conv2d(channels, wider, 3, padding=1, bias=False)
        pool = nn.MaxPool2d(2, ceil_mode=True)
        blocks.append(nn.Sequential(convolution, nn.BatchNorm2d(wider), pool, nn.ReLU()))
        channels, height, width = wider, -(-height // 2), -(-width // 2)
    return nn.Sequential(
        as_image,
        *blocks,
        nn.Flatten(),
        nn.Linear(channels * height * width, 128),
        nn.ReLU(),
        nn.Linear(128, outputs),
        Rescale(outputs) if rescale else nn.Identity(),
    )
