"""Adapt a Hugging Face model's tokenizer or image processor for the readers of data."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from PIL import Image

from market.compute.program.tensors import Array

NO_TOKEN_LIMIT = 1 << 30
"""A tokenizer that knows of no limit states one above this."""
_WHITE = 255
_PROBE_SIDE = 64


class PretrainedTokenizer:
    def __init__(self, inner: Any, limit: int | None) -> None:
        self.inner, self.limit = inner, limit
        self.size, self.padding = len(inner), int(inner.pad_token_id or 0)
        self.separator: Sequence[int] = () if inner.eos_token_id is None else (inner.eos_token_id,)

    @property
    def start(self) -> Sequence[int]:
        encoded = self.inner("a", return_special_tokens_mask=True)
        added = list(takewhile(bool, encoded["special_tokens_mask"]))
        return tuple(encoded["input_ids"][: len(added)])

    def encode(self, texts: list[str], limit: int | None) -> Sequence[Sequence[int]]:
        is_whole = limit is not None
        encoded = self.inner(
            texts, add_special_tokens=is_whole, truncation=is_whole, max_length=limit, verbose=False
        )
        tokens: Sequence[Sequence[int]] = encoded["input_ids"]
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self.inner.decode(tokens))


class PretrainedImages:
    """This splits an image processor into a resize to bytes, and a scaling that the job runs.

    Processors scale in many ways, so the scaling is measured on a black and a white image.
    """

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        black, white = self._middle_pixel(0), self._middle_pixel(_WHITE)
        std = _WHITE / (white - black)
        self.scaling = (-black * std).astype(np.float32), std.astype(np.float32)
        """This mean and standard deviation turn a resized image into the model's input."""

    def resize(self, image: Image.Image) -> Array:
        mean, std = self.scaling
        pixels: Array = np.rint(self._process(image) * std + mean)
        return pixels.clip(0, _WHITE).astype(np.uint8)

    def _middle_pixel(self, shade: int) -> Array:
        pixels = self._process(Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE), (shade,) * 3))
        _, height, width = pixels.shape
        return pixels[:, height // 2, width // 2].astype(np.float64).reshape(-1, 1, 1)

    def _process(self, image: Image.Image) -> Array:
        return np.asarray(self._processor(image, return_tensors="np")["pixel_values"][0])
