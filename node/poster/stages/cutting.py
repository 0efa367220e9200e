"""Cuts a traced forward pass where it moves from one stage's tensors to another's.

A value goes from the segment that makes it straight to those that read it, so a skip connection
passes through no stage between.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from market.base.errors import InputError
from market.compute.program.effort import bases_of, node_efforts
from market.compute.program.graph import Argument, Node, Part, Value
from market.compute.program.tensors import TensorSpec
from market.compute.stages.segments import writes_of, written_bases

_RESHAPES = {"view.default": "reshape.default", "view_as.default": "reshape_as.default"}


@dataclass(frozen=True)
class Cut:
    stage: int
    part: Part
    outputs: tuple[TensorSpec, ...]


def group_tensors(whole: Part, names: Sequence[str]) -> list[tuple[list[str], int]]:
    """Return the groups of `names` that must stay together, in order of use, with their efforts.

    A group has a module's own tensors, and any that an operator reads with them.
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
    current = leader(next((read[0] for read in reads if read), names[0]))
    efforts: dict[str, int] = {}
    for read, effort in zip(reads, node_efforts(whole, ()), strict=True):
        current = leader(read[0]) if read else current
        efforts[current] = efforts.get(current, 0) + effort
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
    whole, dtypes = _with_own_results(whole, dtypes, stage_of)
    inputs = (*whole.batch, *whole.tensors)
    held = {number for number, spec in enumerate(inputs) if spec.name in stage_of}
    shapes, bases, written = whole.shapes(), bases_of(whole), written_bases(whole)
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
        changed = {bases[number] for node in nodes for number in writes_of(node)}
        for base in (base for base in changed if base not in made):
            live = [
                n for n in range(made.start) if bases[n] == base and last_reads.get(n, -1) >= start
            ]
            if len(live) > 1 or (live and base in held and live != [base]):
                raise InputError(
                    "The model writes in place to a tensor that another stage also sees through a "
                    "view. Write `x = x + y` for `x += y` there, or use another number of stages."
                )
        batch = tuple(map(spec, given))
        renumbered = {old: new for new, old in enumerate([*given, *own, *made])}
        renewed = [number for number in given if bases[number] in changed]
        sent = [number for number in (*renewed, *made) if last_reads.get(number, -1) >= stop]
        names |= {number: f"{len(cuts)}/{number}" for number in sent}
        part = Part(
            batch=batch,
            tensors=tuple(map(spec, own)),
            nodes=tuple(_moved(node, renumbered, bases, written) for node in nodes),
            outputs={names[number]: Value(value=renumbered[number]) for number in sent},
        )
        cuts.append(Cut(stage, part, tuple(map(spec, sent))))
    return cuts, [names[result.value] for result in whole.results]


def _tensors_read(whole: Part, among: Collection[str]) -> list[list[str]]:
    """Return, for each node, the names of the tensors in `among` that it reads."""
    first = len(whole.batch)
    names = {n: spec.name for n, spec in enumerate(whole.tensors, first) if spec.name in among}
    return [[names[number] for number in node.reads() if number in names] for node in whole.nodes]


def _runs(whole: Part, stage_of: Mapping[str, int]) -> Iterator[tuple[int, int, int]]:
    """Yield each stage with a range of its nodes. A node that reads no tensor does not move."""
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
    start = 0
    for stage, run in groupby(stages):
        stop = start + len(list(run))
        yield stage, start, stop
        start = stop


def _with_own_results(
    whole: Part, dtypes: Sequence[str], stage_of: Mapping[str, int]
) -> tuple[Part, Sequence[str]]:
    """Add a copy node for each held tensor that is returned as it is, so that a stage sends it."""
    inputs, dtypes = (*whole.batch, *whole.tensors), list(dtypes)
    nodes, outputs = list(whole.nodes), dict(whole.outputs)
    for name, result in whole.outputs.items():
        if result.value < len(inputs) and (spec := inputs[result.value]).name in stage_of:
            arguments: dict[str, Argument] = {"self": result}
            nodes.append(Node(operator="clone.default", arguments=arguments, shapes=(spec.shape,)))
            outputs[name] = Value(value=len(dtypes))
            dtypes.append(spec.dtype)
    return whole.model_copy(update={"nodes": tuple(nodes), "outputs": outputs}), dtypes


def _moved(
    node: Node, numbers: Mapping[int, int], bases: Sequence[int], written: Collection[int]
) -> Node:
    def moved(argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(moved(atom) for atom in argument)  # type: ignore[misc]
        return Value(value=numbers[argument.value]) if isinstance(argument, Value) else argument

    operator, arguments = node.operator, {key: moved(a) for key, a in node.arguments.items()}
    # A value arrives contiguous, and a view that its own layout allowed may then need a copy.
    if operator in _RESHAPES and bases[next(node.reads())] not in written:
        operator = _RESHAPES[operator]
        arguments = {"shape" if key == "size" else key: a for key, a in arguments.items()}
    return node.model_copy(update={"operator": operator, "arguments": arguments})
