"""A stand-in for the computation: a task's result is a hash of the task and its carried state."""

from blake3 import blake3

from market.base.errors import TaskError
from market.protocol.kinds import CONTAINER, TRAINING
from market.protocol.proofs import make_result
from market.protocol.task import Computed, Recipe, Step, Task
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
        """Return what a task gives in a process with this `heap`."""
        assignment = order.assignment.message
        if self._lie == "diverges" and order.task.parameters["round"] == self._scenario.turn:
            raise TaskError("the loss diverged")
        stray = heap if self._lie == "reads_stray_memory" else None
        start = assignment.task, assignment.state
        return Computed(blob("output", start, stray), blob("state", start), blob("secret", start))

    def is_true(self, delivery, domain):
        result = delivery.result.message
        if self._lie in ("reads_stray_memory", "diverges") or result.output in self.near:
            return True
        true = make_result(delivery.order, self.run(delivery.order), domain)
        # Only exact work has its state and its witness compared.
        is_exact = self._scenario.kind != CONTAINER and not self._scenario.is_inexact
        return result == true if is_exact else result.output == true.output
