"""A distributed optimiser averages its gradients over all ranks."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from node.rig.exchange import Exchange
from node.rig.horovod.collectives import Compression, Compressor
from node.rig.horovod.handles import Op, choose_op
from node.rig.horovod.omissions import check_process_set, global_process_set, left_out
from node.rig.horovod.state import allgather_object, statistics_beside
from node.rig.horovod.world import World, current
from node.rig.matching import CollectiveError
from node.rig.reduction import Reduction
from node.rig.schedule import Schedule


class Distributed(Optimizer):
    """This mixin comes before the wrapped optimiser's class among the bases."""

    backward_passes_per_step: int
    _reduction: Reduction
    _names: dict[Tensor, str]
    _trained: dict[Tensor, str]
    _exchange: Exchange | None = None
    _world: World | None = None
    _is_synchronized = False
    _is_skipping = False

    @property
    def schedule(self) -> Schedule | None:
        """Return the plan and its measurements, or None in the first steps and with one rank."""
        return self._exchange.schedule if self._exchange else None

    def set_backward_passes_per_step(self, passes: int) -> None:
        if not isinstance(passes, int) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes!r}.")
        self.backward_passes_per_step = passes
        if self._exchange:
            self._exchange.passes = passes

    def synchronize(self) -> None:
        """Wait until every rank has the same gradients. They may then be clipped or read."""
        world = current()
        has_grown = self._find_trained()
        if world.size > 1 and self._trained:
            if self._exchange is None or has_grown or world is not self._world:
                self._exchange, self._world = self._open_exchange(world), world
            self._exchange.finish()
        self._is_synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Use this around a `step` that follows `synchronize`, so nothing is sent twice."""
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._is_skipping:
            if self._is_synchronized:
                warnings.warn(
                    "step() after synchronize() sends the gradients again. "
                    "Put it inside `with optimizer.skip_synchronize():`.",
                    stacklevel=2,
                )
            self.synchronize()
        self._is_synchronized = False
        return super().step(**options) if closure is None else super().step(lambda: loss, **options)  # type: ignore[arg-type,return-value]

    # The wrapped class's `step` runs the step hooks. Unmarked, torch would make this one do so too.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if self._exchange:
            self._exchange.discard()
        self._is_synchronized = False
        super().zero_grad(*arguments, **options)

    def _find_trained(self) -> bool:
        """Note the trained parameters, and return whether any were added or unfrozen."""
        known = len(self._trained)
        for parameter in _parameters(self):
            if parameter.requires_grad and parameter not in self._trained:
                name = self._names.get(parameter, f"parameter {len(self._trained)}")
                self._trained[parameter] = name
        return len(self._trained) > known

    def _open_exchange(self, world: World) -> Exchange:
        """Open the exchange at the first step, since a model may be moved after it is wrapped."""
        trained = dict(sorted(self._trained.items(), key=lambda pair: pair[1]))
        statistics = statistics_beside(trained)
        _compare_ranks(
            [f"{name} of {each.dtype} {list(each.shape)}" for each, name in trained.items()]
            + [f"{sum(map(len, statistics))} running statistics", repr(self._reduction)]
        )
        link, passes = world.link(next(iter(trained)).device), self.backward_passes_per_step
        assert world.peers is not None
        return Exchange(
            trained, world.peers, link, self._reduction, passes=passes, statistics=statistics
        )


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Op.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: object = global_process_set,
) -> Distributed:
    """Return an instance of a subclass of `optimizer`'s class, which shares its groups and state.

    `num_groups` and `groups` have no effect, as the plan chooses the groups. Sparse gradients
    always travel as with `sparse_as_dense`.
    """
    current()
    check_process_set(process_set)
    if isinstance(optimizer, Distributed):
        raise ValueError("This optimizer is already a DistributedOptimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS cannot be distributed, since each rank would search on its own.")
    kind = type(type(optimizer).__name__, (Distributed, type(optimizer)), {})
    wrapped: Distributed = object.__new__(kind)
    # A scheduler puts a `step` on the instance, which would hide ours.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped._reduction = _choose_reduction(compression, op, gradient_predivide_factor)
    wrapped._names = {} if named_parameters is None else _name(optimizer, list(named_parameters))
    wrapped._trained = {}
    wrapped._find_trained()
    wrapped.set_backward_passes_per_step(backward_passes_per_step)
    # Such a scheduler would warn that its optimiser had never stepped.
    vars(optimizer)["_opt_called"] = True
    return wrapped


def _choose_reduction(compression: type[Compressor], op: Op, predivide: float) -> Reduction:
    if compression not in (Compression.none, Compression.fp16):
        raise left_out("custom compressors for gradients", "Use hvd.Compression.none or fp16.")
    if (op := choose_op(None, op)) not in (Op.Average, Op.Sum):
        raise ValueError(f"Gradients are reduced by hvd.Average or hvd.Sum, not hvd.{op.value}.")
    if not 0 < predivide < math.inf:
        raise ValueError(f"gradient_predivide_factor must be above 0, not {predivide}.")
    if predivide != 1 and op is not Op.Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average.")
    return Reduction(op is Op.Average, float(predivide), compression.dtype)


def _name(optimizer: Optimizer, named: list[tuple[str, Tensor]]) -> dict[Tensor, str]:
    if not all(isinstance(each, tuple) and len(each) == 2 for each in named):
        raise ValueError("named_parameters must be (name, parameter) pairs, as a model gives them.")
    if repeated := [name for name, count in Counter(n for n, _ in named).items() if count > 1]:
        raise ValueError(f"Names in named_parameters must be unique, unlike {repeated}.")
    names = {parameter: name for name, parameter in reversed(named)}
    if unnamed := [list(each.shape) for each in _parameters(optimizer) if each not in names]:
        raise ValueError(f"named_parameters lacks the optimizer's parameters of shapes {unnamed}.")
    return names


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _compare_ranks(own: list[str]) -> None:
    first, *others = allgather_object(own, "the first step of an optimizer")
    for rank, other in enumerate(others, start=1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise CollectiveError(
                    f"The optimizers differ: rank 0 has {ours}, and rank {rank} has {theirs}."
                )
