"""Lower the operators that make a tensor from numbers."""

import numpy as np
import torch

from market.compute.program.building.tensor import Tensor, constant, full, iota, type_of
from market.compute.program.primitives import FLOAT, Type
from node.poster.models.lowering.rules import Call, Rules

rule = Rules()


def _filled(call: Call, number: float, default: Type = FLOAT) -> Tensor:
    return full(call.builder, call.shape, number, call.type_or(default))


rule("zeros")(lambda call, *_: _filled(call, 0))
rule("ones")(lambda call, *_: _filled(call, 1))
rule("scalar_tensor")(lambda call, number, *_: _filled(call, number))
rule("full")(lambda call, _size, number, *_: _filled(call, number, type_of(type(number))))
rule("new_zeros zeros_like")(lambda call, x, *_: _filled(call, 0, x.type))
rule("new_ones ones_like")(lambda call, x, *_: _filled(call, 1, x.type))
rule("full_like")(lambda call, x, number, *_: _filled(call, number, x.type))
rule("new_full")(lambda call, x, _size, number, *_: _filled(call, number, x.type))


@rule("eye")
def _eye(call: Call, size: int, *_: object) -> Tensor:
    return iota(call.builder, size, 1).equals(iota(call.builder, size)).to(call.type_or(FLOAT))


def _arange(call: Call, start: float, step: float) -> Tensor:
    if not (float(start).is_integer() and float(step).is_integer()):
        return constant(call.builder, start + step * np.arange(call.shape[0]))
    counted = iota(call.builder, call.shape[0])
    return counted if (start, step) == (0, 1) else counted * int(step) + int(start)


rule("arange")(lambda call, *_: _arange(call, 0, 1))
rule("arange.start")(lambda call, start, *_: _arange(call, start, 1))
rule("arange.start_step")(lambda call, start, _end, step, *_: _arange(call, start, step))


@rule("linspace")
def _linspace(call: Call, start: float, end: float, count: int, *_: object) -> Tensor:
    dtype = getattr(torch, call.dtype or FLOAT)
    return constant(call.builder, torch.linspace(start, end, count, dtype=dtype).numpy())
