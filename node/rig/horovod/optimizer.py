"""A distributed optimiser averages its gradients over the ranks of a process set."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from node.rig.exchange import Exchange, release
from node.rig.horovod.collectives import Compression, Compressor
from node.rig.horovod.handles import Op, sum_or_average
from node.rig.horovod.join import announce_step, register_optimizer
from node.rig.horovod.omissions import left_out
from node.rig.horovod.process_sets import ProcessSet, find_world, global_process_set
from node.rig.horovod.sparse import reduce_sparse_gradients
from node.rig.horovod.state import gather_objects, statistics_beside
from node.rig.horovod.world import GLOBAL_ID, World, current
from node.rig.matching import CollectiveError, WhenJoined
from node.rig.reduction import Reduction
from node.rig.schedule import Schedule


class Distributed(Optimizer):
    """This mixin comes before the wrapped optimiser's class among the bases."""

    backward_passes_per_step: int
    sparse_as_dense: bool
    process_set: ProcessSet
    _reduction: Reduction
    _names: dict[Tensor, str]
    _trained: dict[Tensor, str]
    _sparse: dict[Tensor, int]
    """These parameters' gradients travel sparse. Each has its number of sparse dimensions."""
    _number: int | None = None
    """Joined ranks know an optimiser of the global process set by this."""
    _exchange: Exchange | None = None
    _agreed: tuple[World, int] | None = None
    """The ranks last compared their optimisers in this world, with this many trained parameters."""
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
        world, trained = find_world(self.process_set), self.count_trained()
        if world and world.size > 1 and trained:
            if self._number is not None:
                announce_step(world, self._number, trained)
            self._reduce(world)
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

    def is_sending(self) -> bool:
        return self._exchange is not None and self._exchange.is_sending()

    def stand_in(self) -> None:
        """Add zeros to a step. This rank keeps its gradients, except those that were being sent."""
        if self._exchange:
            self._exchange.discard()
        kept = {each: each.grad.clone() for each in self._trained if each.grad is not None}
        for parameter in kept:
            parameter.grad = None
        self._reduce(current())
        for parameter in self._trained:
            parameter.grad = kept.get(parameter)

    def count_trained(self) -> int:
        """Note any parameters that were added or unfrozen, and return how many are now known."""
        for parameter in _parameters(self):
            if parameter.requires_grad and parameter not in self._trained:
                name = self._names.get(parameter, f"parameter {len(self._trained)}")
                self._trained[parameter] = name
        return len(self._trained)

    def _reduce(self, world: World) -> None:
        if self._agreed != (world, len(self._trained)):
            self._open(world)
            self._agreed = world, len(self._trained)
        if self._exchange:
            self._exchange.finish()
        if self._sparse:
            release(self._sparse)
            op = Op.Average if self._reduction.is_average else Op.Sum
            reduce_sparse_gradients(world, self._sparse, op)

    def _open(self, world: World) -> None:
        """Choose how gradients travel. This is left to the first step, as a model may be moved."""
        trained = dict(sorted(self._trained.items(), key=lambda pair: pair[1]))
        statistics = statistics_beside(trained)
        facts = [f"{name} of {each.dtype} {list(each.shape)}" for each, name in trained.items()]
        facts += [f"{sum(map(len, statistics))} running statistics", repr(self._reduction)]
        facts += [f"sparse_as_dense={self.sparse_as_dense}"]
        own = facts, list(map(self._sparse_dimensions, trained))
        reports = gather_objects(world, own, "the first step of an optimizer", WhenJoined.WAIT)
        all_facts, all_dimensions = zip(*reports, strict=True)
        _compare_ranks(dict(zip(world.ranks, all_facts, strict=True)))
        self._sparse = {
            parameter: dimensions
            for parameter, *found in zip(trained, *all_dimensions, strict=True)
            if (dimensions := min(set(found) - {None}, default=0)) and not self.sparse_as_dense
        }
        if dense := {each: name for each, name in trained.items() if each not in self._sparse}:
            link, passes = world.link(next(iter(dense)).device), self.backward_passes_per_step
            assert world.peers is not None
            self._exchange = Exchange(
                dense, world.peers, link, self._reduction, passes=passes, statistics=statistics
            )
        else:
            self._exchange = None

    def _sparse_dimensions(self, parameter: Tensor) -> int | None:
        """Return the gradient's sparse dimensions: 0 if it is dense, and None if there is none."""
        if parameter in self._sparse:
            return self._sparse[parameter]
        return None if parameter.grad is None else parameter.grad.sparse_dim()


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
    process_set: ProcessSet = global_process_set,
) -> Distributed:
    """Return an instance of a subclass of `optimizer`'s class, which shares its groups and state.

    `num_groups` and `groups` have no effect, as the plan chooses the groups. A rank outside
    `process_set` steps with its own gradients.
    """
    find_world(process_set)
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
    wrapped.sparse_as_dense, wrapped.process_set = sparse_as_dense, process_set
    wrapped._trained, wrapped._sparse = {}, {}
    wrapped.count_trained()
    wrapped.set_backward_passes_per_step(backward_passes_per_step)
    if process_set.process_set_id == GLOBAL_ID:
        wrapped._number = register_optimizer(wrapped)
    # Such a scheduler would warn that its optimiser had never stepped.
    vars(optimizer)["_opt_called"] = True
    return wrapped


def _choose_reduction(compression: type[Compressor], op: Op, predivide: float) -> Reduction:
    if compression not in (Compression.none, Compression.fp16):
        raise left_out("custom compressors for gradients", "Use hvd.Compression.none or fp16.")
    op = sum_or_average(op, "Gradients")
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


def _compare_ranks(facts: dict[int, list[str]]) -> None:
    (first_rank, first), *others = facts.items()
    for rank, other in others:
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise CollectiveError(
                    f"The optimizers differ: rank {first_rank} has {ours}, "
                    f"and rank {rank} has {theirs}."
                )
