"""Join a model to its preprocessing and its loss, as the function that a graph is traced from."""

import copy
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from market.compute.training.columns import INPUT, LABEL, MASK, TOKENS
from node.poster.models.measuring import Measures, logits
from node.poster.models.model import Model


def _named_loss(name: str, output: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    if name == "cross_entropy":
        scores = output.reshape(-1, output.shape[-1])
        return functional.cross_entropy(scores, y.reshape(-1), weights)
    if name == "mse":
        return functional.mse_loss(output.reshape(y.shape), y.float())
    positive = None if weights is None else weights[1] / weights[0]
    return functional.binary_cross_entropy_with_logits(
        output.reshape(y.shape), y.float(), pos_weight=positive
    )


def _takes_labels(loss: Callable[..., Tensor]) -> bool:
    """Whether a loss needs a second argument."""
    try:
        inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind(None)
    except (TypeError, ValueError):
        return True
    return False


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
        self.measures = Measures(None, {})
        """`forward` gives these after the loss. They are set once the training step is traced."""
        self._in_eval = [
            part for whole in self.children() if whole.training for part in _kept_in_eval(whole)
        ]
        self.backbones_in_eval = _backbones_in_eval(model.module)
        self._columns = tuple(columns)
        self._floats = {getattr(torch, name) for name in model.floats}
        self._scaling = model.scaling and tuple(torch.tensor(array) for array in model.scaling)
        self._takes = parameters_of(model.module)
        # With a cache, packed chats would attend to each other. Some models take it in **kwargs.
        self._drops_cache = "use_cache" in self._takes or model.task == "chat"
        weights, has_labels = model.class_weights, not {LABEL, TOKENS}.isdisjoint(columns)
        self._class_weights = None if weights is None else torch.tensor(weights)
        self._gives_labels = has_labels or not callable(self.loss) or _takes_labels(self.loss)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._in_eval:
            part.training = False
        return self

    def copied_to(self, device: str) -> Self:
        copied = copy.deepcopy(self).to(device)
        copied._scaling = self._scaling and tuple(each.to(device) for each in self._scaling)
        if self._class_weights is not None:
            copied._class_weights = self._class_weights.to(device)
        return copied

    def forward(self, *columns: Tensor) -> tuple[Tensor, ...]:
        output, y = self.predict(*columns)
        measured = (measure(output, y) for measure in self.measures.functions.values())
        return self.compute_loss(output, y), *measured

    def predict(self, *columns: Tensor) -> tuple[Any, Any]:
        """Return the model's output and the labels. A lone input with no label is its own."""
        row = dict(zip(self._columns, columns, strict=True))
        if TOKENS in row:
            tokens = row.pop(TOKENS).long()
            row = {INPUT: tokens[:, :-1], LABEL: tokens[:, 1:]}
        y = row.pop(LABEL, None)
        arguments, keywords = self._arrange(row)
        if y is None and row.keys() == {INPUT}:
            y = arguments[0] if arguments else next(iter(keywords.values()))
        if self.loss is None and "labels" in self._takes:
            keywords["labels"] = y
        if self._drops_cache:
            keywords["use_cache"] = False
        return self.model(*arguments, **keywords), y

    def compute_loss(self, output: Any, y: Any) -> Any:
        if self.loss is None:
            return output if isinstance(output, Tensor) else output["loss"]
        if isinstance(self.loss, str):
            return _named_loss(self.loss, logits(output), y, self._class_weights)
        return self.loss(output, y) if self._gives_labels else self.loss(output)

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
