"""Join a model to its preprocessing and its loss, as the function that a graph is traced from."""

import copy
import inspect
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from market.compute.training.columns import IGNORED_LABEL, INPUT, LABEL, MASK, TOKENS
from node.poster.models.model import Model


def _named_loss(name: str, output: Tensor, y: Tensor) -> Tensor:
    if name == "cross_entropy":
        return functional.cross_entropy(output.reshape(-1, output.shape[-1]), y.reshape(-1))
    loss = functional.mse_loss if name == "mse" else functional.binary_cross_entropy_with_logits
    return loss(output.reshape(y.shape), y.float())


def logits(output: Any) -> Any:
    """Unwrap the logits of a Hugging Face model. Any other output is returned as it is."""
    return getattr(output, "logits", output)


def parameters_of(module: nn.Module) -> dict[str, Parameter]:
    """Return the parameters of `forward`. A PEFT wrapper passes them all to the model inside it."""
    inner = module.get_base_model() if hasattr(module, "peft_config") else module  # type: ignore[operator]
    return dict(inspect.signature(inner.forward).parameters)


def _kept_in_eval(module: nn.Module) -> list[nn.Module]:
    """Return the parts that the user put in evaluation mode, inside a module that is training.

    Evaluation mode says nothing about a whole module, or about a Hugging Face model with weights
    to train, since `from_pretrained` leaves every model so.
    """
    if module.training:
        return [part for child in module.children() for part in _kept_in_eval(child)]
    return [] if _is_fine_tuned(module) else [m for m in module.modules() if not m.training]


def _is_fine_tuned(module: nn.Module) -> bool:
    """Whether a module is a Hugging Face model with weights to train."""
    return hasattr(module, "from_pretrained") and any(w.requires_grad for w in module.parameters())


def _backbones_in_eval(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Name the fine-tuned models in evaluation mode, inside the user's own training module."""
    if _is_fine_tuned(module):
        return {prefix[:-1]: module} if prefix and not module.training else {}
    children = module.named_children() if module.training else ()
    found = (_backbones_in_eval(child, f"{prefix}{name}.") for name, child in children)
    return {name: backbone for each in found for name, backbone in each.items()}


class Objective(nn.Module):
    def __init__(self, model: Model, columns: Sequence[str]) -> None:
        super().__init__()
        self.model = model.module
        self.loss = model.loss
        self.counts_hits = False
        self.ignored_label = IGNORED_LABEL
        self._in_eval = [
            part for whole in self.children() if whole.training for part in _kept_in_eval(whole)
        ]
        self.backbones_in_eval = _backbones_in_eval(model.module)
        self._columns = tuple(columns)
        self._floats = {getattr(torch, name) for name in model.floats}
        self._scaling = model.scaling and tuple(torch.tensor(array) for array in model.scaling)
        self._takes = parameters_of(model.module)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._in_eval:
            part.training = False
        return self

    def copied_to(self, device: str) -> Self:
        copied = copy.deepcopy(self).to(device)
        copied._scaling = self._scaling and tuple(each.to(device) for each in self._scaling)
        return copied

    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        output, y = self.predict(*columns)
        loss = self.compute_loss(output, y)
        return (loss, self._hits(logits(output), y)) if self.counts_hits else (loss,)

    def predict(self, *columns: Tensor) -> tuple[Any, Any]:
        """Return the model's output, and the labels if the rows have any."""
        row = dict(zip(self._columns, columns, strict=True))
        if TOKENS in row:
            tokens = row.pop(TOKENS).long()
            row = {INPUT: tokens[:, :-1], LABEL: tokens[:, 1:]}
        y = row.pop(LABEL, None)
        arguments, keywords = self._arrange(row)
        if self.loss is None:
            keywords["labels"] = y
        if "use_cache" in self._takes:
            keywords["use_cache"] = False
        return self.model(*arguments, **keywords), y

    def compute_loss(self, output: Any, y: Any) -> Any:
        if self.loss is None:
            return output if isinstance(output, Tensor) else output["loss"]
        if isinstance(self.loss, str):
            return _named_loss(self.loss, logits(output), y)
        return self.loss(output, y)

    def predicts_classes(self, output: Any, y: Any) -> bool:
        scores = logits(output)
        if not (isinstance(scores, Tensor) and isinstance(y, Tensor) and y.dtype == torch.int64):
            return False
        # A model that computes its own loss over a sequence may shift the labels first.
        is_aligned = self.loss is not None or y.ndim == 1
        is_one_of_many = scores.shape[:-1] == y.shape and scores.shape[-1:] > (1,)
        return self.loss == "bce" or (is_aligned and is_one_of_many and self.loss != "mse")

    def _hits(self, scores: Tensor, y: Tensor) -> Tensor:
        found = (scores > 0).reshape(y.shape) if self.loss == "bce" else scores.argmax(-1)
        is_scored = y != self.ignored_label
        return torch.stack([((found == y) & is_scored).sum(), is_scored.sum()])

    def _arrange(self, row: dict[str, Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Spread the inputs over the parameters of `forward`, unless it takes them as one."""
        if MASK in row:
            name = next((n for n in ("attention_mask", MASK) if n in self._takes), None)
            return self._one(row[INPUT].long(), {name: row[MASK]} if name else {})
        if INPUT in row:
            x = row[INPUT]
            if self._scaling:
                return self._one((x.float() - self._scaling[0]) / self._scaling[1], {})
            return self._one(x.float() if x.dtype in self._floats else x, {})
        kinds = [parameter.kind for parameter in self._takes.values()]
        if all(name.startswith(f"{INPUT}.") for name in row):
            named = {name.partition(".")[2]: tensor for name, tensor in row.items()}
            is_spread = named.keys() <= self._takes.keys() or Parameter.VAR_KEYWORD in kinds
            return ([], named) if is_spread else ([named], {})
        is_spread = len(kinds) >= len(row) or Parameter.VAR_POSITIONAL in kinds
        return list(row.values()) if is_spread else [tuple(row.values())], {}

    def _one(self, x: Tensor, keywords: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Pass `x` as the first argument. A PEFT wrapper passes on only named ones."""
        if hasattr(self.model, "peft_config"):
            return [], {next(iter(self._takes)): x, **keywords}
        return [x], keywords
