"""A traced model is a list of operator calls, which stays on the poster's machine.

Values are numbered in order: the batch's columns, the named tensors, then each node's results.
No call changes a value. `written` says what the module would have changed in place.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from market.base.record import Record
from market.compute.program.tensors import DType, Name, Shape, TensorSpec, versions_up_to
from market.compute.stages.calls import MAX_CROSSING
from market.compute.training.plan import MAX_COLUMNS

VERSION = 2
"""The calls of version 1 could write in place. `upgrading.py` makes them functional."""
MAX_NODES = 100_000

Word = Annotated[str, StringConstraints(max_length=100)]


class Value(Record):
    value: Annotated[int, Field(ge=0)]


class Symbol(Record):
    """This is a constant that JSON cannot hold. `device` is whichever device runs the graph."""

    symbol: (
        DType
        | Literal["device", "strided", "inf", "-inf"]
        | Literal["contiguous_format", "preserve_format", "channels_last"]
    )


Atom = Value | Symbol | bool | Annotated[int, Field(ge=-(2**63), lt=2**63)] | float | Word | None
Argument = Atom | Annotated[tuple[Atom, ...], Field(max_length=4096)]


class Node(Record):
    operator: Word
    arguments: Annotated[dict[Word, Argument], Field(max_length=16)]
    """The keys are the names in the operator's schema."""
    shapes: Annotated[tuple[Shape, ...], Field(min_length=1, max_length=4096)]
    """These are the shapes of its results.

    A norm that updates running statistics has three: its output, the new mean and the new variance.
    """
    dtype: DType | None = None
    """This is the type of its first result. Without it, narrow integers do not wrap around."""
    grad: bool = True
    """This is false inside `torch.no_grad()`."""

    @property
    def name(self) -> str:
        return self.operator.partition(".")[0]

    def reads(self) -> Iterator[int]:
        for argument in self.arguments.values():
            for atom in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(atom, Value):
                    yield atom.value


class Operations(Record):
    version: Annotated[int, versions_up_to(VERSION)] = VERSION
    batch: Annotated[tuple[TensorSpec, ...], Field(max_length=MAX_CROSSING)]
    tensors: Annotated[tuple[TensorSpec, ...], Field(max_length=MAX_NODES)]
    """The graph reads these weights, buffers and frozen tensors."""
    nodes: Annotated[tuple[Node, ...], Field(min_length=1, max_length=MAX_NODES)]
    written: dict[Name, Value] = Field(default_factory=dict)
    """This gives the final value of each column or tensor that the module changes in place."""

    @model_validator(mode="after")
    def _reads_only_earlier_values(self) -> Self:
        count = len(self.batch) + len(self.tensors)
        for node in self.nodes:
            if any(number >= count for number in node.reads()):
                raise ValueError("a node reads a value that does not exist yet")
            count += len(node.shapes)
        if any(result.value >= count for result in (*self.results, *self.written.values())):
            raise ValueError("the graph returns a value that does not exist")
        return self

    @property
    def results(self) -> tuple[Value, ...]:
        raise NotImplementedError

    def shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of every value, by its number."""
        inputs = [spec.shape for spec in (*self.batch, *self.tensors)]
        return inputs + [shape for node in self.nodes for shape in node.shapes]


def numbered(graph: Operations) -> Iterator[tuple[int, Node]]:
    """Yield each node with the number of its first result."""
    number = len(graph.batch) + len(graph.tensors)
    for node in graph.nodes:
        yield number, node
        number += len(node.shapes)


class Graph(Operations):
    """This graph computes a batch's loss."""

    batch: Annotated[tuple[TensorSpec, ...], Field(min_length=1, max_length=MAX_COLUMNS)]
    loss: Value
    hits: Value | None = None
    """In a graph of version 1, this value counts the right answers and the scored labels."""
    measures: dict[Name, Value] = Field(default_factory=dict)
    """A graph that scores also gives these, each under the name of its program's output."""

    @model_validator(mode="after")
    def _gives_one_number(self) -> Self:
        if self.shapes()[self.loss.value] != ():
            raise ValueError("the loss is not a single number")
        return self

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.loss, *filter(None, [self.hits]), *self.measures.values())


class Part(Operations):
    """This is a forward pass, or a stretch of one. Its `batch` is whatever it is given."""

    outputs: Annotated[dict[Name, Value], Field(max_length=MAX_CROSSING)]

    @property
    def results(self) -> tuple[Value, ...]:
        return tuple(self.outputs.values())
