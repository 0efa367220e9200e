"""`DistributedOptimizer`: a `torch.optim.Optimizer` for parameters that live on miners."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from market.base.errors import InputError
from market.compute.program.tensors import vector
from market.compute.stages.calls import Rule
from market.compute.stages.stage_tensors import moment_sizes
from node.poster.stages.model.parts import to_array
from node.poster.stages.model.proxies import RemoteParameter
from node.poster.stages.model.remote_tensors import RemoteTensors
from node.poster.stages.model.rules import LISTED, from_state, rule_of, to_state
from node.poster.stages.model.transfers import TensorRef, fetch_or_recover, store

log = logging.getLogger(__name__)

ParamGroup = dict[str, Any]


class DistributedOptimizer(Optimizer):
    """A listed optimiser steps on the miners. Any other steps here, with fetched gradients.

    Its `state_dict` is that of `kind`, so either can load the other's.
    """

    def __init__(
        self,
        model: nn.Module,
        kind: type[Optimizer] | str = torch.optim.AdamW,
        params: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        """`model` is a `DistributedModel`, or a `PeftModel` around one."""
        self._remote, self._kind = cast(RemoteTensors, model._remote), _resolve(kind)
        if not self._remote.is_training:
            raise InputError("The model was made with training=False. Pass training=True to train.")
        if params is None:
            params = (parameter for parameter in model.parameters() if parameter.requires_grad)
        self._local: Optimizer | None = None
        self._shadows: dict[Tensor, Tensor] = {}
        """The local copy of each parameter, which an optimiser on this machine steps."""
        self._step_counts: dict[str, int] = {}
        """How many steps each parameter has taken on its stage."""
        self._unsent: dict[str, dict[TensorRef, Tensor]] = {}
        """Loaded moments wait here until the next step, since there may be no miners yet."""
        self._steps = 0
        super().__init__(params, {})
        if self._kind in LISTED.values():
            defaults = self._kind([nn.Parameter(torch.zeros(1))], **options).defaults
            groups = [defaults | group for group in self.param_groups]
            if all(map(self._rule_of, groups)):
                self.defaults, self.param_groups = defaults, groups
                return
        log.info(
            "%s steps on this machine, so each step moves the whole model.", self._kind.__name__
        )
        self._local = self._kind([self._shadowed(group) for group in self.param_groups], **options)
        self.defaults = self._local.defaults
        self._follow_local()

    @property
    def steps_on_miners(self) -> bool:
        return self._local is None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with self._remote.lock:
            if self._remote.client:
                self._remote.client.raise_new_false_calls()
            if self._local:
                return self._step_locally(self._local, closure)
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step_on_miners()
            return loss

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        if self._local:
            self._local.add_param_group(self._shadowed(self.param_groups[-1]))

    def state_dict(self) -> dict[str, Any]:
        with self._remote.lock:
            if self._local:
                self._remote.require_audited()
                _copy_options(self, self._local)
                return self._local.state_dict()
            fetched = self._fetch_state()
            self._remote.require_audited()
            self.state.update(fetched)
            try:
                return super().state_dict()
            finally:
                self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._remote.lock:
            if self._local:
                self._local.load_state_dict(state_dict)
                self._follow_local()
                return
            super().load_state_dict(state_dict)
            loaded, self.state = self.state, defaultdict(dict)
            self._step_counts, self._unsent = {}, {}
            for parameter, rule in self._rules():
                if state := loaded.get(parameter):
                    self._load(parameter.key, rule, state)

    def _step_on_miners(self) -> None:
        remote, rules = self._remote, defaultdict(list)
        stepped = [(p.key, rule) for p, rule in self._rules() if p.grad is not None]
        if not stepped:
            return
        for name, rule in stepped:
            self._require_moments(name)
            number = self._step_counts.get(name, 0) + 1
            rules[rule.model_copy(update={"number": number})].append(name)
        for name, _ in stepped:
            moments = self._unsent.get(name, {})
            store(remote.hired(), list(moments), [to_array(each) for each in moments.values()])
            remote.steppers[name] = self
            self._unsent.pop(name, None)
        self._steps += 1
        remote.step(rules, f"step {self._steps}")
        self._step_counts |= {name: rule.number for rule, names in rules.items() for name in names}

    def _rules(self) -> Iterator[tuple[RemoteParameter, Rule]]:
        for group in self.param_groups:
            if not (rule := self._rule_of(group)):
                raise InputError(
                    f"The miners cannot step {self._kind.__name__} with a group as it now is. Give "
                    "that group's options to create_optimizer, which then steps on this machine."
                )
            yield from ((parameter, rule) for parameter in group["params"])

    def _require_moments(self, name: str) -> None:
        is_there = name in self._step_counts and name not in self._unsent
        if is_there and self._remote.steppers[name] is not self:
            raise InputError(
                f"Another optimiser has since stepped {name}, and a miner keeps the state of one. "
                "Give each parameter to one optimiser."
            )

    def _moment_items(self, name: str, rule: Rule) -> list[TensorRef]:
        sizes = moment_sizes(rule, self._remote.source.specs[name])
        return [TensorRef(moment, vector(name, size)) for moment, size in sizes.items()]

    def _fetch_state(self) -> dict[Tensor, dict[str, Tensor]]:
        rules = {p: rule for p, rule in self._rules() if p.key in self._step_counts}
        items: list[TensorRef] = []
        for parameter, rule in rules.items():
            self._require_moments(parameter.key)
            if parameter.key not in self._unsent:
                items += self._moment_items(parameter.key, rule)
        arrays = fetch_or_recover(self._remote.hired(), items) if items else []
        found = {item: each for moments in self._unsent.values() for item, each in moments.items()}
        for item, array in zip(items, arrays, strict=True):
            found[item] = torch.zeros(item.spec.size) if array is None else torch.from_numpy(array)
        state: dict[Tensor, dict[str, Tensor]] = {}
        for p, rule in rules.items():
            own = {cast(Any, item.role): found[item] for item in self._moment_items(p.key, rule)}
            state[p] = to_state(rule.optimizer, p.shape, self._step_counts[p.key], own)
        return state

    def _load(self, name: str, rule: Rule, state: dict[str, Any]) -> None:
        given: dict[str, Tensor] = dict(from_state(rule.optimizer, state).items())
        items = self._moment_items(name, rule)
        sizes = {role: moment.numel() for role, moment in given.items()}
        if any(sizes.get(item.role) != item.spec.size for item in items):
            raise InputError(
                f"The state of {name} does not fit it. "
                f"Load what {self._kind.__name__} saved for this very model."
            )
        # SGD counts no steps, and only needs to know that the first is over.
        self._step_counts[name] = int(state.get("step", 1))
        self._unsent[name] = {item: given[item.role].flatten().clone() for item in items}

    def _step_locally(self, local: Optimizer, closure: Callable[[], Any] | None) -> Any:
        def refreshed() -> Any:
            assert closure
            loss = closure()
            self._refresh()
            return loss

        _copy_options(self, local)
        self._refresh()
        loss = local.step(refreshed) if closure else local.step()
        self._follow_local()
        for parameter, shadow in self._shadows.items():
            if shadow is not parameter:
                shadow.grad = None
        return loss

    def _refresh(self) -> None:
        remote = self._remote
        own = [p for p in self._shadows if isinstance(p, RemoteParameter) and p.owner is remote]
        remote.copy_all("value", (p.key for p in own))
        remote.copy_all("gradient", (p.key for p in own if p.grad is not None))
        for parameter, shadow in self._shadows.items():
            if isinstance(parameter, RemoteParameter):
                shadow.data = parameter.owner.copy("value", parameter.key, keep=True)
                shadow.grad = None if parameter.grad is None else cast(Any, parameter.grad).local()

    def _shadowed(self, group: ParamGroup) -> ParamGroup:
        for p in group["params"]:
            self._shadows[p] = p
            if isinstance(p, RemoteParameter):
                self._shadows[p] = nn.Parameter(p.owner.copy("value", p.key, keep=True))
        return group | {"params": [self._shadows[parameter] for parameter in group["params"]]}

    def _follow_local(self) -> None:
        assert self._local
        _copy_options(self._local, self)
        states = self._local.state
        self.state = defaultdict(
            dict, {p: states[s] for p, s in self._shadows.items() if s in states}
        )

    def _rule_of(self, group: ParamGroup) -> Rule | None:
        owners = {p.owner if isinstance(p, RemoteParameter) else None for p in group["params"]}
        return rule_of(self._kind, group) if owners <= {self._remote} else None


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for old, new in zip(target.param_groups, source.param_groups, strict=True):
        old.update({key: value for key, value in new.items() if key != "params"})


def _resolve(kind: object) -> type[Optimizer]:
    if isinstance(kind, str) and kind.lower() in LISTED:
        return LISTED[kind.lower()]
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise InputError(
            f"{kind!r:.60} is not an optimiser. Give its class, such as torch.optim.AdamW, "
            f"or one of: {', '.join(sorted(LISTED))}."
        )
    return kind
