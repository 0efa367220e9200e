"""Cuts a traced forward pass where it moves from one stage's tensors to another's.

A value goes from the segment that makes it straight to those that read it, so a skip connection
passes through no stage between.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from market.base.errors import InputError
from market.compute.program.cost import node_effort
from market.compute.program.primitives import Program
from market.compute.program.tensors import TensorSpec
from market.compute.stages.two_way import HELD
from node.poster.models.graph import Argument, Node, Part, Value, numbered


@dataclass(frozen=True)
class Cut:
    stage: int
    part: Part
    outputs: tuple[TensorSpec, ...]


def group_tensors(
    whole: Part, lowered: Program, names: Sequence[str]
) -> list[tuple[list[str], int]]:
    """Return the groups of `names` that must stay together, in order of use, with their efforts.

    A group has a module's own tensors, and any that an operator reads with them. Its effort is that
    of the primitives that read them in the `lowered` pass, and of those up to the next such group.
    """
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        owner = name.rpartition(".")[0] or name
        while leaders.setdefault(owner, owner) != owner:
            owner = leaders[owner]
        return owner

    reads = _tensors_read(whole, set(names))
    for first, *others in filter(None, reads):
        for other in others:
            leaders[leader(other)] = leader(first)
    efforts = {leader(read[0]): 0 for read in reads if read} or {leader(names[0]): 0}
    current, held = next(iter(efforts)), {HELD + name: name for name in names}
    for node in lowered.nodes:
        inputs = (lowered.nodes[view.value].name for view in node.operands)
        current = next((leader(held[name]) for name in inputs if name in held), current)
        efforts[current] += node_effort(node)
    groups: dict[str, list[str]] = {owner: [] for owner in efforts}
    for name in names:
        groups.setdefault(leader(name), []).append(name)
    # A tensor that this pass does not use stays beside its neighbour in the module.
    result = {owner: (group, efforts[owner]) for owner, group in groups.items() if owner in efforts}
    neighbour = next(iter(efforts))
    for name in names:
        if leader(name) in efforts:
            neighbour = leader(name)
        else:
            result[neighbour][0].append(name)
    return list(result.values())


def cut(
    whole: Part, dtypes: Sequence[str], stage_of: Mapping[str, int]
) -> tuple[list[Cut], list[str]]:
    """Return the segments in order, and the name of the value behind each output of `whole`.

    `stage_of` has each held tensor's stage. Other tensors, like the batch, come with each call.
    """
    whole, dtypes = _with_copies(whole, dtypes, stage_of)
    inputs = (*whole.batch, *whole.tensors)
    held = {number for number, spec in enumerate(inputs) if spec.name in stage_of}
    shapes, changed = (
        whole.shapes(),
        {n: v.value for n, v in whole.written.items() if n in stage_of},
    )
    firsts = list(accumulate((len(node.shapes) for node in whole.nodes), initial=len(inputs)))
    last_reads = {number: n for n, node in enumerate(whole.nodes) for number in node.reads()}
    last_reads |= {result.value: len(whole.nodes) for result in whole.results}
    names = {number: spec.name for number, spec in enumerate(inputs)}

    def spec(number: int) -> TensorSpec:
        described = {"name": names[number], "dtype": dtypes[number], "shape": shapes[number]}
        return TensorSpec.model_validate(described)

    cuts: list[Cut] = []
    for stage, start, stop in _runs(whole, stage_of):
        nodes, made = whole.nodes[start:stop], range(firsts[start], firsts[stop])
        read = sorted({number for node in nodes for number in node.reads() if number not in made})
        given, own = [n for n in read if n not in held], [n for n in read if n in held]
        renumbered = {old: new for new, old in enumerate([*given, *own, *made])}
        sent = [number for number in made if last_reads.get(number, -1) >= stop]
        names |= {number: f"{len(cuts)}/{number}" for number in sent}
        part = Part(
            batch=tuple(map(spec, given)),
            tensors=tuple(map(spec, own)),
            nodes=tuple(_moved(node, renumbered) for node in nodes),
            outputs={names[number]: Value(value=renumbered[number]) for number in sent},
            written={n: Value(value=renumbered[old]) for n, old in changed.items() if old in made},
        )
        if part.outputs or part.written:
            cuts.append(Cut(stage, part, tuple(map(spec, sent))))
    return cuts, [names[result.value] for result in whole.results]


def _tensors_read(whole: Part, among: Collection[str]) -> list[list[str]]:
    """Return, for each node, the names of the tensors in `among` that it reads."""
    first = len(whole.batch)
    names = {n: spec.name for n, spec in enumerate(whole.tensors, first) if spec.name in among}
    return [[names[number] for number in node.reads() if number in names] for node in whole.nodes]


def _stages(whole: Part, stage_of: Mapping[str, int]) -> list[int]:
    """Return the stage of each node. One that reads no tensor stays with the node before it."""
    reads = _tensors_read(whole, stage_of)
    stage, stages = next((stage_of[read[0]] for read in reads if read), 0), []
    for read in reads:
        if len({stage_of[name] for name in read}) > 1:
            raise InputError(
                f"This call uses {' and '.join(read[:2])} in one operation, and the first call put "
                "them on different stages. Make this call the first, or use fewer stages."
            )
        stage = stage_of[read[0]] if read else stage
        stages.append(stage)
    return stages


def _runs(whole: Part, stage_of: Mapping[str, int]) -> Iterator[tuple[int, int, int]]:
    """Yield each stage with a range of its nodes."""
    start = 0
    for stage, run in groupby(_stages(whole, stage_of)):
        stop = start + len(list(run))
        yield stage, start, stop
        start = stop


def _with_copies(
    whole: Part, dtypes: Sequence[str], stage_of: Mapping[str, int]
) -> tuple[Part, Sequence[str]]:
    """Add a node on a tensor's stage if it is returned as it is, or is written elsewhere."""
    inputs, dtypes = (*whole.batch, *whole.tensors), list(dtypes)
    nodes, outputs, written = list(whole.nodes), dict(whole.outputs), dict(whole.written)

    def copied(number: int, source: Value) -> Value:
        arguments: dict[str, Argument] = {"self": Value(value=number), "src": source}
        shapes = (inputs[number].shape,)
        nodes.append(Node(operator="copy.default", arguments=arguments, shapes=shapes))
        dtypes.append(inputs[number].dtype)
        return Value(value=len(dtypes) - 1)

    for name, result in whole.outputs.items():
        if result.value < len(inputs) and inputs[result.value].name in stage_of:
            outputs[name] = copied(result.value, result)
    makers = {
        first + place: stage
        for (first, node), stage in zip(numbered(whole), _stages(whole, stage_of), strict=True)
        for place in range(len(node.shapes))
    }
    for number, name in enumerate(spec.name for spec in inputs):
        if (
            name in written
            and name in stage_of
            and makers.get(written[name].value) != stage_of[name]
        ):
            written[name] = copied(number, written[name])
    changes = {"nodes": tuple(nodes), "outputs": outputs, "written": written}
    return whole.model_copy(update=changes), dtypes


def _moved(node: Node, numbers: Mapping[int, int]) -> Node:
    def moved(argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(moved(atom) for atom in argument)  # type: ignore[misc]
        return Value(value=numbers[argument.value]) if isinstance(argument, Value) else argument

    return node.model_copy(update={"arguments": {k: moved(a) for k, a in node.arguments.items()}})
