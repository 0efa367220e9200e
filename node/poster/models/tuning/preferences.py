"""Direct preference optimisation: make chosen answers likelier than they were at the start."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from node.poster.models.model import Model

DEFAULT_BETA = 0.1
FULL_LR, LORA_LR = 1e-6, 5e-5


class WithReference(nn.Module):
    """This holds the model and a frozen copy of its start, which shares its frozen weights."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        frozen = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
        self.policy = policy
        self.reference = copy.deepcopy(policy, dict[int, Any](frozen)).requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Leave dropout off, since its noise would swamp the difference between the two."""
        return super().train(False)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs: dict[str, Any] = {"input_ids": input_ids.flatten(0, -2), "use_cache": False}
        if position_ids is not None:
            inputs["position_ids"] = position_ids
        with torch.no_grad():
            before = self.reference(**inputs).logits
        return self.policy(**inputs).logits, before


class PreferenceLoss:
    def __init__(self, beta: float, most_pairs: int) -> None:
        """A row holds at most `most_pairs`. Its even sequences are chosen, and the odd rejected."""
        self._beta, self._most_pairs = beta, most_pairs

    def __call__(self, output: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
        margins, is_pair = self._margins(output, y)
        return (functional.softplus(-self._beta * margins) * is_pair).sum() / is_pair.sum()

    def hits(self, output: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
        """Count the pairs whose chosen answer has gained on the rejected one, and all pairs."""
        margins, is_pair = self._margins(output, y)
        return torch.stack([((margins > 0) & is_pair).sum(), is_pair.sum()])

    def _margins(self, output: tuple[Tensor, Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        targets, sequences = y[..., 0].flatten(), y[..., 1].flatten(1)
        now, before = (
            functional.cross_entropy(each.flatten(0, 1), targets, reduction="none")
            for each in output
        )
        is_within = (
            sequences[:, None] == torch.arange(2 * self._most_pairs, device=y.device)[:, None]
        )
        gains = ((before - now).reshape(sequences.shape)[:, None] * is_within).sum(-1)
        return gains[:, 0::2] - gains[:, 1::2], is_within[:, 0::2].any(-1)


def for_preferences(model: Model, beta: float | None, most_pairs: int) -> Model:
    return replace(
        model,
        module=WithReference(model.module),
        loss=PreferenceLoss(beta or DEFAULT_BETA, most_pairs),
        saved=lambda _: model.saved(model.module),
        default_lr=LORA_LR if hasattr(model.module, "peft_config") else FULL_LR,
    )
