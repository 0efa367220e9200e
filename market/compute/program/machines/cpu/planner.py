"""Turn nodes into a plan: fuse them, give each value that needs one a home, and write the steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from market.compute.program.machines.cpu.fusion import MAPS, OUTPUT, Loop, schedule
from market.compute.program.machines.cpu.loop_steps import LoopWriter, write_move
from market.compute.program.machines.cpu.plan import Address, Plan, StepKind
from market.compute.program.machines.cpu.product_steps import (
    PACK,
    packed_bytes,
    write_pack,
    write_product,
)
from market.compute.program.machines.economy import ELEMENT_BYTES
from market.compute.program.primitives import FLOAT, Node, View
from market.compute.program.views import dense, is_whole


def bytes_of(node: Node) -> int:
    return packed_bytes(node) if node.primitive == PACK else node.size * ELEMENT_BYTES[node.type]


class Planner:
    """`homes` has the address of each value that exists already, or that the caller will keep."""

    def __init__(
        self,
        nodes: Sequence[Node],
        homes: Mapping[int, Address],
        codes: Mapping[str, int],
        threads: int,
    ) -> None:
        self._nodes, self._homes = nodes, dict(homes)
        self._codes, self._threads = codes, threads
        self._inputs = {node.name: n for n, node in enumerate(nodes) if node.primitive == "input"}
        self._plan = Plan()

    def plan(self, wanted: Sequence[int]) -> Plan:
        """Return the plan that computes the `wanted` values, which are in order."""
        nodes, homes, plan = self._nodes, self._homes, self._plan
        steps = list(schedule(nodes, wanted))
        members = [step.nodes if isinstance(step, Loop) else [step] for step in steps]
        last_step = {
            v.value: at for at, own in enumerate(members) for n in own for v in nodes[n].operands
        }
        delayed = {number: homes.pop(number) for number in self._early_outputs(members, last_step)}
        last_step |= dict.fromkeys(delayed, len(steps))
        heirs = self._heirs(steps, last_step)
        ending = defaultdict[int, list[Address]](list)
        for at, (step, own) in enumerate(zip(steps, members, strict=True)):
            for number in own:
                is_kept = last_step.get(number, at) > at or nodes[number].primitive not in MAPS
                if is_kept and number not in homes:
                    line = [number]
                    while line[-1] in heirs:
                        line.append(heirs[line[-1]])
                    if (home := homes.get(line[-1])) is None:
                        home = plan.allocate(bytes_of(nodes[number]))
                        ending[last_step.get(line[-1], at)].append(home)
                    homes |= dict.fromkeys(line, home)
            if isinstance(step, Loop):
                LoopWriter(plan, self._codes, step.cuts).write_nodes(step, nodes, homes)
            else:
                self._write(step)
            for home in ending.pop(at, ()):
                plan.release(home)
        for number, home in delayed.items():
            whole = dense(number, (nodes[number].size,))
            write_move(plan, self._codes, nodes[number].type, (homes[number], whole), (home, whole))
        return plan

    def _heirs(self, steps: list[Loop | int], last_step: dict[int, int]) -> dict[int, int]:
        """Pair values that a loop reads for the last time with results that can overwrite them.

        That memory is in the cache already. An output's buffer can so serve before it is due.
        """
        nodes, homes, heirs = self._nodes, self._homes, {}
        for at, step in enumerate(steps):
            own = step.nodes if isinstance(step, Loop) else []
            readers = {view.value: number for number in own for view in nodes[number].operands}
            ending = {v for v in readers.keys() - {*own} if last_step[v] == at and v not in homes}
            for node in (nodes[number] for number in own):
                is_table = node.primitive == "take"
                others = (
                    v for v in node.operands if is_table or not is_whole(v, nodes[v.value].size)
                )
                ending.difference_update(view.value for view in others)
            free: list[int] = []
            for number in own if ending else ():
                node = nodes[number]
                free += sorted(value for value in ending if readers[value] == number)
                is_wanted = (
                    node.name not in self._inputs
                    if number in homes
                    else last_step.get(number, at) > at
                )
                alike = [value for value in free if nodes[value].type == node.type]
                if node.primitive in MAPS and is_wanted and alike:
                    heirs[alike[-1]] = number
                    free.remove(alike[-1])
        return heirs

    def _early_outputs(self, members: list[list[int]], last_step: dict[int, int]) -> list[int]:
        """Return the outputs that would overwrite the input of their name before its last use."""
        nodes, early = self._nodes, []
        for at, own in enumerate(members):
            for number in own:
                source = self._inputs.get(nodes[number].name, -1)
                if nodes[number].primitive != OUTPUT or last_step.get(source, -1) < at:
                    continue
                readers = [
                    (nodes[n], v) for n in own for v in nodes[n].operands if v.value == source
                ]
                if last_step[source] > at or not all(
                    reader.primitive not in (OUTPUT, "take") and is_whole(view, nodes[source].size)
                    for reader, view in readers
                ):
                    early.append(number)
        return early

    def _write(self, number: int) -> None:
        node, plan, home = self._nodes[number], self._plan, self._homes[number]
        sources = [self._homes[view.value] for view in node.operands]
        if node.primitive == "product":
            is_packed = self._nodes[node.operands[1].value].primitive == PACK
            write_product(plan, node, (sources[0], sources[1], home), is_packed, self._threads)
        elif node.primitive == PACK:
            write_pack(plan, node, sources[0], home)
        elif node.primitive == "argsort":
            self._write_sort(node.operands[0], sources[0], home)
        else:
            if node.places[0].size < node.size:
                plan.add_step(StepKind.CLEAR, (*home, bytes_of(node)))
            for source, view, place in zip(sources, node.operands, node.places, strict=True):
                write_move(plan, self._codes, node.type, (source, view), (home, place))

    def _write_sort(self, view: View, source: Address, result: Address) -> None:
        plan, kind = self._plan, self._nodes[view.value].type
        rows = plan.allocate(view.size * ELEMENT_BYTES[kind])
        entries = plan.allocate(16 * view.shape[1])
        write_move(plan, self._codes, kind, (source, view), (rows, dense(0, view.shape)))
        plan.add_step(StepKind.SORT, (*rows, *result, *entries, *view.shape, kind == FLOAT))
        plan.release(rows)
        plan.release(entries)
