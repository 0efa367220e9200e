"""An exchange all-reduces gradients in merged messages while the backward pass is still running.

Messages leave in one agreed order, each as soon as its gradients exist. The last one waits for
`finish`, and also says what each rank did with each gradient. So ranks that took different
branches, or made different numbers of passes, stay in step at no cost to those that did not.
"""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from market.base.errors import TensorbidError
from node.rig.peers import RankPeers, destroy_group
from node.rig.planner import Link, spans
from node.rig.reduction import PendingReduction, Reduction
from node.rig.schedule import Planner, Schedule, Stopwatch, cautious_plan
from node.rig.slots import GradientBucket, GradientSlot, Marks

_owners: "weakref.WeakValueDictionary[int, Exchange]" = weakref.WeakValueDictionary()


@dataclass(eq=False, repr=False)
class Exchange:
    """Every rank makes one exchange, with the same parameters in order, and finishes each step."""

    parameters: Mapping[Tensor, str]
    peers: RankPeers
    link: Link
    reduction: Reduction
    passes: int = 1
    statistics: Sequence[Tensor] = ()
    """These tensors are averaged at each step too, such as BatchNorm's running means."""
    planner: Planner = cautious_plan

    def __post_init__(self) -> None:
        self.schedule: Schedule | None = None
        self._stopwatch: Stopwatch | None = None
        self._hooks: list[RemovableHandle] = []
        self._pending: list[PendingReduction] = []
        # It needs its own group, since its messages and others interleave differently on each rank.
        self._group = self.peers.new_group()
        weakref.finalize(self, destroy_group, self._group).atexit = False
        self._slots = [
            GradientSlot(each, name, self._factor(each)) for each, name in self.parameters.items()
        ]
        self._lay_out([self._slots])

    def finish(self) -> None:
        """Wait until every rank holds the same gradients."""
        if not self._hooks:
            self._take_over()
        self._complete()
        if self.schedule is None:
            self._measure_and_plan()

    def is_sending(self) -> bool:
        """Return whether a backward pass has handed over gradients since the last `finish`."""
        return any(slot.is_packed for slot in self._slots)

    def discard(self) -> None:
        """Call this before zeroing gradients, some of which may be in transit."""
        for slot in self._slots:
            slot.passes = 0
            if slot.is_packed:
                slot.parameter.grad = None

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        for slot in self._slots:
            if _owners.get(id(slot.parameter)) is self:
                del _owners[id(slot.parameter)]

    def _factor(self, parameter: Tensor) -> Tensor:
        factor = self.reduction.factors(parameter, self._group.size())[0]
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        return torch.tensor(factor, dtype=dtype, device="cpu")

    def _take_over(self) -> None:
        """Hook the parameters. Each feeds only the last exchange that finished a step with it."""
        release(self.parameters)
        for number, slot in enumerate(self._slots):
            parameter, is_trained = slot.parameter, slot.parameter.requires_grad
            _owners[id(parameter)] = self
            parameter.requires_grad_()
            # The first hook keeps this exchange for as long as the model. The collector cannot see
            # through the second, so a strong reference there would keep both for ever.
            before = partial(Exchange._before_gradient, self, number)
            after = partial(Exchange._after_gradient, weakref.proxy(self), number)
            self._hooks += [
                parameter.register_hook(before),  # type: ignore[no-untyped-call]
                parameter.register_post_accumulate_grad_hook(after),  # type: ignore[no-untyped-call]
            ]
            parameter.requires_grad_(is_trained)

    def _hand_over(self) -> None:
        self._complete()
        self.unhook()
        for slot in self._slots:
            if slot.parameter.grad is not None:
                self._split(slot.parameter.grad)

    def _before_gradient(self, number: int, _gradient: Tensor) -> None:
        if self._slots[number].is_packed:
            self._slots[number].step_aside()

    def _after_gradient(self, number: int, parameter: Tensor) -> None:
        slot = self._slots[number]
        slot.passes = slot.passes + 1 if parameter.grad is slot.view else 1
        if slot.is_packed:
            slot.hold()
        elif slot.passes < self.passes:
            slot.keep()
        elif self._stopwatch:
            with self._stopwatch.noting(number, parameter.device):
                slot.pack()
        else:
            slot.pack()
            if self.peers.may_overlap and self._messages[self._sent].slots[-1].is_packed:
                self._send_ready()

    def _send_ready(self) -> None:
        while self._sent < len(self._messages) - 1 and all(
            slot.is_packed for slot in self._messages[self._sent].slots
        ):
            self._send_next()

    def _send_next(self) -> None:
        for buffer in self._messages[self._sent].buffers:
            self._pending.append(PendingReduction(buffer, self.reduction, self._group))
        self._sent += 1

    def _complete(self) -> None:
        for slot in self._slots:
            if not slot.is_packed:
                slot.pack()
        self._send_ready()
        shared = self._messages[-1].spare
        shared.copy_(torch.tensor(list(chain(*(slot.marks() for slot in self._slots)))))
        self._send_next()
        self._merge_statistics()
        self._await_pending()
        self._sent = 0
        marks = list(map(Marks._make, (shared != 0).view(len(self._slots), -1).tolist()))
        self._send_extras(marks)
        for slot, its_marks in zip(self._slots, marks, strict=True):
            slot.reopen(its_marks)

    def _merge_statistics(self) -> None:
        if not self.statistics:
            return
        # In float64, equal values have exactly that mean, so a frozen layer's do not drift.
        sums = torch.cat(list(self.statistics)).double()
        dist.all_reduce(sums, group=self._group)
        parts = (sums / self._group.size()).split_with_sizes(list(map(len, self.statistics)))
        torch._foreach_copy_(list(self.statistics), parts)

    def _send_extras(self, marks: Sequence[Marks]) -> None:
        """Run a second all-reduce for the gradients that grew after they were sent."""
        for slot, its_marks in zip(self._slots, marks, strict=True):
            if its_marks.is_sent and its_marks.is_dropped:
                raise TensorbidError(
                    f"Some ranks zeroed the gradient of {slot.name} after it was sent, and others "
                    "did not. Call optimizer.synchronize() before zero_grad()."
                )
            if its_marks.has_extra:
                self._split(slot.view if its_marks.is_sent else slot.view.zero_())
                slot.pack_extra()
                self._pending.append(PendingReduction(slot.segment, self.reduction, self._group))
        self._await_pending()

    def _split(self, reduced: Tensor) -> None:
        """Leave each rank with a share that reduces to the same value again."""
        if not self.reduction.is_average:
            reduced.div_(self._group.size())

    def _await_pending(self) -> None:
        for pending in self._pending:
            pending.wait()
        self._pending.clear()

    def _measure_and_plan(self) -> None:
        """Time the backward pass, and then plan. Nothing is sent early until there is a plan."""
        if self._stopwatch is None:
            self._stopwatch = Stopwatch(len(self._slots))
        elif self._stopwatch.end_step():
            timed, self._stopwatch = self._stopwatch, None
            self.schedule = self._agree_on_schedule(timed)
            ordered = [self._slots[number] for number in self.schedule.order]
            self._lay_out([ordered[span.start : span.stop] for span in spans(self.schedule.plan)])

    def _agree_on_schedule(self, timed: Stopwatch) -> Schedule:
        """Plan by the slowest rank's time for each gradient. Those that may never come go last."""
        slowest = torch.tensor(timed.ready(), dtype=torch.float64, device="cpu")
        dist.all_reduce(slowest, dist.ReduceOp.MAX, self._group)
        own = None
        if self._group.rank() == 0:
            times, order = (tuple(part.tolist()) for part in slowest.sort(stable=True))
            end = max(filter(math.isfinite, times), default=0.0)
            ready = tuple(min(each, end) for each in times)
            views = (self._slots[number].view for number in order)
            sizes = tuple(view.numel() * self.reduction.dtype_of(view).itemsize for view in views)
            plan = self.planner(sizes, ready, self.link)
            own = Schedule(self._group.size(), self.link, order, sizes, ready, plan, timed.packing)
        chosen: Schedule = self.peers.gather(own, self._group)[0]
        return chosen

    def _lay_out(self, groups: Sequence[Sequence[GradientSlot]]) -> None:
        spare = len(self._slots) * len(Marks._fields)
        self._messages = [*map(GradientBucket, groups[:-1]), GradientBucket(groups[-1], spare)]
        self._sent = 0


def release(parameters: Iterable[Tensor]) -> None:
    """Make any exchange that has hooked these parameters finish its messages, and let them go."""
    for parameter in parameters:
        if (owner := _owners.get(id(parameter))) is not None:
            owner._hand_over()


def unhook_all(peers: RankPeers) -> None:
    for exchange in set(_owners.values()):
        if exchange.peers is peers:
            exchange.unhook()
