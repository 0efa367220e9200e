"""`DistributedOptimizer`: a `torch.optim.Optimizer` for parameters that live on miners."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from market.base.errors import InputError
from market.compute.program.tensors import vector
from market.compute.stages.calls import Rule
from market.compute.stages.stage_tensors import moment_sizes, to_array
from node.poster.stages.model.remote import RemoteParameter
from node.poster.stages.model.rules import LISTED, from_state, rule_of, to_state
from node.poster.stages.model.transfers import Item, fetch_or_recover, store

if TYPE_CHECKING:
    from tensorbid.distributed.model import DistributedModel

log = logging.getLogger(__name__)

Group = dict[str, Any]


class DistributedOptimizer(Optimizer):
    """A listed optimiser steps on the miners. Any other steps here, with fetched gradients.

    Its `state_dict` is that of `kind`, so either can load the other's.
    """

    def __init__(
        self,
        model: "DistributedModel",
        kind: type[Optimizer] | str = torch.optim.AdamW,
        params: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        self._holdings, self._kind = model._holdings, _resolve(kind)
        if not self._holdings.is_training:
            raise InputError("The model was made with training=False. Pass training=True to train.")
        if params is None:
            params = (parameter for parameter in model.parameters() if parameter.requires_grad)
        self._local: Optimizer | None = None
        self._shadows: dict[Tensor, Tensor] = {}
        self._numbers: dict[str, int] = {}
        """How many steps each parameter has taken on its stage."""
        self._unsent: dict[str, dict[Item, Tensor]] = {}
        """Moments that were loaded. There may be no miners yet."""
        self._steps = 0
        super().__init__(params, {})
        if self._kind in LISTED.values():
            defaults = self._kind([nn.Parameter(torch.zeros(1))], **options).defaults
            groups = [defaults | group for group in self.param_groups]
            if all(self._is_remote(group) and rule_of(self._kind, group) for group in groups):
                self.defaults, self.param_groups = defaults, groups
                return
        log.info(
            "%s steps on this machine, so each step moves the whole model.", self._kind.__name__
        )
        self._local = self._kind([self._shadowed(group) for group in self.param_groups], **options)
        self.defaults = self._local.defaults
        self._take_options()

    @property
    def steps_on_miners(self) -> bool:
        return self._local is None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with self._holdings.lock:
            if self._holdings.fleet:
                self._holdings.fleet.raise_new_false_calls()
            if self._local:
                return self._step_here(self._local, closure)
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step_there()
            return loss

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._local:
            self._local.add_param_group(self._shadowed(self.param_groups[-1]))

    def state_dict(self) -> dict[str, Any]:
        with self._holdings.lock:
            if self._local:
                self._holdings.require_audited()
                self._give_options(self._local)
                return self._local.state_dict()
            fetched = self._fetch_state()
            self._holdings.require_audited()
            self.state.update(fetched)
            try:
                return super().state_dict()
            finally:
                self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._holdings.lock:
            if self._local:
                self._local.load_state_dict(state_dict)
                self._take_options()
                return
            super().load_state_dict(state_dict)
            loaded, self.state = self.state, defaultdict(dict)
            self._numbers, self._unsent = {}, {}
            for parameter, rule in self._rules():
                if state := loaded.get(parameter):
                    self._load(parameter.key, rule, state)

    def _step_there(self) -> None:
        holdings, rules = self._holdings, defaultdict(list)
        stepped = [(p.key, rule) for p, rule in self._rules() if p.grad is not None]
        if not stepped:
            return
        for name, rule in stepped:
            self._require_moments(name)
            rules[rule.model_copy(update={"number": self._numbers.get(name, 0) + 1})].append(name)
        for name, _ in stepped:
            moments = self._unsent.get(name, {})
            store(holdings.hired(), list(moments), [to_array(each) for each in moments.values()])
            holdings.steppers[name] = self
            self._unsent.pop(name, None)
        self._steps += 1
        holdings.step(rules, f"step {self._steps}")
        self._numbers |= {name: rule.number for rule, names in rules.items() for name in names}

    def _rules(self) -> Iterator[tuple[RemoteParameter, Rule]]:
        for group in self.param_groups:
            if not (self._is_remote(group) and (rule := rule_of(self._kind, group))):
                raise InputError(
                    f"The miners cannot step {self._kind.__name__} with a group as it now is. Give "
                    "that group's options to create_optimizer, which then steps on this machine."
                )
            yield from ((parameter, rule) for parameter in group["params"])

    def _require_moments(self, name: str) -> None:
        is_there = name in self._numbers and name not in self._unsent
        if is_there and self._holdings.steppers[name] is not self:
            raise InputError(
                f"Another optimiser has since stepped {name}, and a miner keeps the state of one. "
                "Give each parameter to one optimiser."
            )

    def _moment_items(self, name: str, rule: Rule) -> list[Item]:
        sizes = moment_sizes(rule, self._holdings.source.specs[name])
        return [Item(moment, vector(name, size)) for moment, size in sizes.items()]

    def _fetch_state(self) -> dict[Tensor, dict[str, Tensor]]:
        rules = {p: rule for p, rule in self._rules() if p.key in self._numbers}
        items: list[Item] = []
        for parameter, rule in rules.items():
            self._require_moments(parameter.key)
            if parameter.key not in self._unsent:
                items += self._moment_items(parameter.key, rule)
        arrays = fetch_or_recover(self._holdings.hired(), items) if items else []
        found = {item: each for moments in self._unsent.values() for item, each in moments.items()}
        for item, array in zip(items, arrays, strict=True):
            found[item] = torch.zeros(item.spec.size) if array is None else torch.from_numpy(array)
        return {
            p: to_state(
                rule.optimizer,
                p.shape,
                self._numbers[p.key],
                {cast(Any, item.shelf): found[item] for item in self._moment_items(p.key, rule)},
            )
            for p, rule in rules.items()
        }

    def _load(self, name: str, rule: Rule, state: dict[str, Any]) -> None:
        given: dict[str, Tensor] = dict(from_state(rule.optimizer, state).items())
        items = self._moment_items(name, rule)
        if any(
            item.shelf not in given or given[item.shelf].numel() != item.spec.size for item in items
        ):
            raise InputError(
                f"The state of {name} does not fit it. "
                f"Load what {self._kind.__name__} saved for this very model."
            )
        # SGD counts no steps, and only needs to know that the first is over.
        self._numbers[name] = int(state.get("step", 1))
        self._unsent[name] = {item: given[item.shelf].flatten().clone() for item in items}

    def _step_here(self, local: Optimizer, closure: Callable[[], Any] | None) -> Any:
        def refreshed() -> Any:
            assert closure
            loss = closure()
            self._refresh()
            return loss

        self._give_options(local)
        self._refresh()
        loss = local.step(refreshed) if closure else local.step()
        self._take_options()
        for parameter, shadow in self._shadows.items():
            if shadow is not parameter:
                shadow.grad = None
        return loss

    def _refresh(self) -> None:
        holdings = self._holdings
        remote = [
            p for p in self._shadows if isinstance(p, RemoteParameter) and p.holdings is holdings
        ]
        holdings.copy_all("value", (p.key for p in remote))
        holdings.copy_all("gradient", (p.key for p in remote if p.grad is not None))
        for parameter, shadow in self._shadows.items():
            if isinstance(parameter, RemoteParameter):
                shadow.data = parameter.holdings.copy("value", parameter.key, keep=True)
                shadow.grad = (
                    cast(Any, parameter.grad).local() if parameter.grad is not None else None
                )

    def _shadowed(self, group: Group) -> Group:
        for p in group["params"]:
            is_remote = isinstance(p, RemoteParameter)
            self._shadows[p] = (
                nn.Parameter(p.holdings.copy("value", p.key, keep=True)) if is_remote else p
            )
        return group | {"params": [self._shadows[parameter] for parameter in group["params"]]}

    def _give_options(self, local: Optimizer) -> None:
        for ours, theirs in zip(self.param_groups, local.param_groups, strict=True):
            theirs.update({key: value for key, value in ours.items() if key != "params"})

    def _take_options(self) -> None:
        assert self._local
        for ours, theirs in zip(self.param_groups, self._local.param_groups, strict=True):
            ours.update({key: value for key, value in theirs.items() if key != "params"})
        states = self._local.state
        self.state = defaultdict(
            dict, {p: states[s] for p, s in self._shadows.items() if s in states}
        )

    def _is_remote(self, group: Group) -> bool:
        return all(
            isinstance(parameter, RemoteParameter) and parameter.holdings is self._holdings
            for parameter in group["params"]
        )


def _resolve(kind: object) -> type[Optimizer]:
    if isinstance(kind, str) and kind.lower() in LISTED:
        return LISTED[kind.lower()]
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise InputError(
            f"{kind!r:.60} is not an optimiser. Give its class, such as torch.optim.AdamW, "
            f"or one of: {', '.join(sorted(LISTED))}."
        )
    return kind
