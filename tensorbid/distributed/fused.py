"""Has the miners take the steps of a fused AdamW, which `transformers.Trainer` makes by default.

`Trainer` never asks the model for an optimiser, and its own would move every weight at each step.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from node.poster.stages.model.rules import rule_of
from tensorbid.distributed.optimizer import DistributedOptimizer, ParamGroup


def take_fused_steps(model: nn.Module) -> Callable[[], None]:
    """Watch for such an optimiser of this `DistributedModel`, until the result is called."""
    handle = register_optimizer_step_pre_hook(partial(_take_over, weakref.ref(model)))
    return weakref.finalize(model, handle.remove)


def _take_over(reference: Callable[[], Any], optimizer: Optimizer, *_: object) -> None:
    if type(optimizer) is not AdamW or not optimizer.defaults.get("fused"):
        return
    model, groups = reference(), optimizer.param_groups
    if model is None or hasattr(optimizer, "_on_miners"):
        return
    owners = {getattr(each, "owner", None) for group in groups for each in group["params"]}
    if owners == {model._remote} and all(rule_of(AdamW, group) for group in groups):
        optimizer._on_miners = _OnMiners(model, optimizer)  # type: ignore[attr-defined]


class _OnMiners:
    """These hooks pass an optimiser's steps and state to a `DistributedOptimizer`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        groups = [dict(group) for group in optimizer.param_groups]
        self._twin = DistributedOptimizer(model, AdamW, groups)
        self._twin.load_state_dict(optimizer.state_dict())
        optimizer.state.clear()
        optimizer.register_step_pre_hook(self._step)
        optimizer.register_step_post_hook(self._show_groups)
        optimizer.register_state_dict_post_hook(self._state_dict)
        optimizer.register_load_state_dict_pre_hook(self._load)

    def _step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """The optimiser's own step follows, and is left no group to work on."""
        self._twin.param_groups = optimizer.param_groups
        loss = self._twin.step(*args[1:], **kwargs)
        optimizer.param_groups = list[ParamGroup]()
        return (optimizer, lambda: loss), {}

    def _show_groups(self, optimizer: Optimizer, *_: object) -> None:
        optimizer.param_groups = self._twin.param_groups

    def _state_dict(self, optimizer: Optimizer, _own: object) -> dict[str, Any]:
        self._twin.param_groups = optimizer.param_groups
        return self._twin.state_dict()

    def _load(self, _optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._twin.load_state_dict(state_dict)
        return state_dict | {"state": {}}
