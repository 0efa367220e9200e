"""A stand-in for the computation: a task's result is a hash of the task and its carried state."""

from blake3 import blake3

from market.base.errors import TaskError
from market.protocol.kinds import CONTAINER, TRAINING
from market.protocol.messages import Result
from market.protocol.task import Recipe, Step, Task
from market.protocol.wire import Probed

STEPS = 4
"""The units of a task, unless its miner's pace changes that."""


def blob(*parts):
    return "0x" + blake3(repr(parts).encode()).hexdigest()


PROBED = Probed(output=blob("probe"), state=blob("probe state"))
FALSE_REPLY = blob("false reply")
FIRST_CHECKPOINT = blob("weights")


class Work:
    """One job's plan and tasks. It also knows what no party can: which outputs are true."""

    def __init__(self, scenario):
        self.shards, self.steps = scenario.shards, STEPS * scenario.rounds
        self.rounds = [range(start, start + STEPS) for start in range(0, self.steps, STEPS)]
        self.garbage = set()
        """The outputs that fail the screens."""
        self.near = {}
        """For each output of other arithmetic, the exact one."""
        self._scenario, self._lie = scenario, scenario.lies.get("poster")

    def task(self, number, shard, checkpoint, _recipe, steps):
        data = checkpoint if self._scenario.kind == TRAINING else blob("data", number, shard)
        parameters = {"round": number, "shard": shard, "start": steps.start}
        return Task(units=len(steps), inputs=(data,), parameters=parameters)

    def merge(self, base, contributions):
        parts = tuple(each.output for each in contributions)
        return Recipe(target=blob(base, parts), base=base, step=Step(parts=parts, parameters={}))

    def run(self, order, heap=None):
        """Return a task's output and carried state, as a process with this `heap` computes them."""
        assignment = order.assignment.message
        if self._lie == "diverges" and order.task.parameters["round"] == self._scenario.turn:
            raise TaskError("the loss diverged")
        stray = heap if self._lie == "reads_stray_memory" else None
        start = assignment.task, assignment.state
        return blob("output", start, stray), blob("state", start)

    def result(self, order, domain, heap):
        output, state = self.run(order, heap)
        assignment = order.assignment.message
        name = assignment.digest(domain)
        return Result(lease=assignment.lease, assignment=name, output=output, state=state)

    def is_true(self, delivery):
        result = delivery.result.message
        if self._lie in ("reads_stray_memory", "diverges") or result.output in self.near:
            return True
        output, state = self.run(delivery.order)
        # Only exact work has its state compared.
        is_exact = self._scenario.kind != CONTAINER and not self._scenario.is_inexact
        return result.output == output and (result.state == state or not is_exact)
