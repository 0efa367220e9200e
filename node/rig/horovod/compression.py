"""Compression sends numbers in a narrower type."""

import torch
from torch import Tensor


class Compressor:
    """A compressor sends floating-point numbers as `dtype`, or unchanged if that is None."""

    dtype: torch.dtype | None = None

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        narrow = tensor.to(cls.dtype) if cls.dtype and tensor.is_floating_point() else tensor
        return narrow, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


class FP16Compressor(Compressor):
    dtype = torch.float16


class Compression:
    none = Compressor
    fp16 = FP16Compressor
