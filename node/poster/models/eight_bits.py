"""Round a frozen model's linear layers to eight bits, so that a large one fits on its miners."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from market.base.errors import InputError

_LARGEST_CODE = 127
_BLOCK = 1 << 20
"""This many weights are widened at a time, so that the same memory serves again and again."""
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class EightBitLinear(nn.Linear):
    """Each row of the weight is whole numbers of at most 127, times a scale of its own."""

    codes: nn.Parameter
    scales: nn.Parameter

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        codes, scales = torch.empty_like(layer.weight, dtype=torch.int8), []
        for stored, rounded in zip(self._blocks(layer.weight), self._blocks(codes), strict=True):
            weight = stored.detach().float()
            largest = weight.abs().amax(1, keepdim=True)
            scales.append((largest / _LARGEST_CODE).clamp(min=torch.finfo(torch.float32).tiny))
            rounded.copy_((weight / scales[-1]).round_())
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(torch.cat(scales), requires_grad=False)
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """PEFT asks only for its type and shape. A model that computes with it gets NaN."""
        return self.scales.new_full((), torch.nan).expand(self.codes.shape)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            output = _linear(input, self.codes, self.scales)
        else:
            # Autograd would hold every layer's float32 weight until the backward pass.
            blocks = zip(self._blocks(self.codes), self._blocks(self.scales), strict=True)
            output = torch.cat([_recomputed(_linear, input, *block) for block in blocks], -1)
        return output if self.bias is None else output + self.bias

    def _blocks(self, rows: Tensor) -> Sequence[Tensor]:
        blocks: Sequence[Tensor] = rows.split(max(_BLOCK // self.in_features, 1))  # type: ignore[no-untyped-call]
        return blocks


def _linear(input: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return nn.functional.linear(input, codes.float() * scales)


def round_to_eight_bits(body: nn.Module, fresh: set[int]) -> None:
    """Replace the linear layers in `body`, but for those with a weight whose `id` is `fresh`."""
    places = [
        (parent, name)
        for parent in body.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and id(layer.weight) not in fresh
    ]
    if not places:
        raise InputError("The model has no linear layer to round. Remove [model] base_bits.")
    for parent, name in places:
        setattr(parent, name, EightBitLinear(getattr(parent, name)))
