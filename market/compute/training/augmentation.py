"""Crop and flip images from a seed. Pixels only move, so every machine gets the same images."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from market.base.record import Record
from market.compute.program.tensors import Arrays, TensorSpec
from market.compute.training.batches import random_words
from market.compute.training.columns import INPUT


class Augmentation(Record):
    crop: Annotated[int, Field(ge=0, le=1024)]
    """An image moves by up to this many pixels each way, and zeros fill the gap."""
    flip: bool
    height_axis: Literal[0, 1]
    """This is the axis of one image's height. Its width is the next axis."""

    def fits(self, columns: Sequence[TensorSpec]) -> bool:
        shapes = [column.shape for column in columns if column.name == INPUT]
        return any(self.height_axis + 2 <= len(shape) <= 3 and all(shape) for shape in shapes)

    def apply(self, rows: Arrays, seed: int) -> Arrays:
        axes = (self.height_axis + 1, self.height_axis + 2)
        images = np.moveaxis(rows[INPUT], axes, (1, 2))
        count, height, width = images.shape[:3]
        draws = random_words(3 * count, seed, "augmentation").reshape(3, count, 1)
        down, right = (draws[:2] % (2 * self.crop + 1)).astype(np.int64) - self.crop
        is_mirrored = (draws[2] % 2 == 1) & self.flip
        ys = np.arange(height) + down
        xs = np.where(is_mirrored, np.arange(width)[::-1], np.arange(width)) + right
        ys, xs = ys[:, :, None], xs[:, None, :]
        moved = images[np.arange(count)[:, None, None], ys % height, xs % width]
        moved[(ys < 0) | (ys >= height) | (xs < 0) | (xs >= width)] = 0
        return rows | {INPUT: np.ascontiguousarray(np.moveaxis(moved, (1, 2), axes))}
