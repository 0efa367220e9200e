"""What a caller asks of a stage, and what it answers. Needs no torch."""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Record
from market.compute.program.graph import MAX_CROSSING, MAX_GRAPH_BYTES
from market.compute.program.tensors import MAX_ELEMENTS, Name
from market.compute.stages.frames import Frame
from market.compute.stages.work import MAX_STAGES, Index
from market.compute.training.learning import Optimizer
from market.compute.training.plan import MAX_TENSORS

MAX_WAITING = 1024
"""Forward passes that await their backward pass, on one stage."""
MAX_CACHES = 1024
MAX_BLOCKS = 256

IDS, MASK, POSITIONS, TARGETS = "input_ids", "attention_mask", "position_ids", "targets"
EMBEDDED, HIDDEN, LOGITS, LOSS = "inputs_embeds", "hidden", "logits", "loss"
"""The arrays that a language model's spans take and give."""

Number = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, le=MAX_ELEMENTS)]
Indices = Annotated[tuple[Index, ...], Field(max_length=MAX_TENSORS)]
Names = Annotated[tuple[Name, ...], Field(max_length=MAX_CROSSING)]
Moment = Literal["mean", "square", "peak", "change", "velocity"]
Shelf = Literal["value", "gradient", Moment]
Graphed = Annotated[str, Field(max_length=MAX_GRAPH_BYTES // 4)]
StageNumber = Annotated[int, Field(ge=0, le=MAX_STAGES)]


class LayerSpan(Record):
    """Some layers of a language model: 0 is its embedding, then come its blocks, then its head."""

    start: Annotated[int, Field(ge=0, le=MAX_BLOCKS + 1)]
    stop: Annotated[int, Field(ge=1, le=MAX_BLOCKS + 2)]
    last: Count = 0
    """The head scores only so many of the last positions. 0 is all."""
    gives_logits: bool = True
    """With targets, it also gives the sum of their losses."""


class Forward(Record):
    do: Literal["forward"] = "forward"
    code: LayerSpan | Graphed
    """The text is a graph's `Part`. Each new shape has another, so it comes with every call."""
    seed: Number
    training: bool = False
    ticket: Number | None = None
    """What its backward pass will know it by, if there is to be one."""
    trained: Indices = ()
    wanted: Names = ()
    """The inputs that need a gradient."""


class Backward(Record):
    """Its arrays are the gradients of outputs, and its reply's those of inputs."""

    do: Literal["backward"] = "backward"
    ticket: Number
    retains: bool = False
    accumulates: bool = True
    """Whether the parameters' gradients are kept."""


class Extend(Record):
    """A forward pass in eval mode over the next tokens of one sequence."""

    do: Literal["extend"] = "extend"
    span: LayerSpan
    cache: Number
    past: Count


class Release(Record):
    do: Literal["release"] = "release"
    tickets: Annotated[tuple[Number, ...], Field(max_length=MAX_WAITING)] = ()
    caches: Annotated[tuple[Number, ...], Field(max_length=MAX_CACHES)] = ()


class Adjust(Record):
    """Drops some gradients, and multiplies others by the array "factors"."""

    do: Literal["adjust"] = "adjust"
    dropped: Indices = ()
    scaled: Indices = ()


class Measure(Record):
    """Its reply's array "norms" has the norm of each gradient."""

    do: Literal["measure"] = "measure"
    indices: Indices
    order: Literal["1", "2", "inf"]


class Rule(Record):
    optimizer: Optimizer
    lr: Annotated[float, Field(ge=0, le=1e6)]
    """In place of the optimiser's own."""
    number: Annotated[int, Field(ge=1, lt=2**53)]
    """Of this step. The first starts from fresh moments."""
    indices: Indices


class Step(Record):
    do: Literal["step"] = "step"
    rules: Annotated[tuple[Rule, ...], Field(max_length=MAX_TENSORS)]


class TensorPiece(Record):
    """A stretch of a flattened tensor of `size` elements."""

    shelf: Shelf
    index: Index
    size: Count
    start: Count
    stop: Count


Pieces = Annotated[tuple[TensorPiece, ...], Field(max_length=MAX_TENSORS)]


class Get(Record):
    """Its reply's arrays are named by their pieces' places, as are those of a `Put`."""

    do: Literal["get"] = "get"
    pieces: Pieces


class Put(Record):
    do: Literal["put"] = "put"
    pieces: Pieces
    adds: bool = False


Action = Forward | Backward | Extend | Release | Adjust | Measure | Step | Get | Put


class StageCall(Frame):
    stage: StageNumber
    """So that a false state cannot pass one stage off as a cheaper one."""
    action: Annotated[Action, Field(discriminator="do")]


class Reply(Frame):
    differentiable: Names = ()
    """After a forward pass, the outputs that have a gradient. If none has, nothing waits."""
    reached: Indices = ()
    """After a backward pass, the trained parameters that have a gradient."""


class Cached(Record):
    number: Number
    start: Count
    stop: Count
    length: Count


class State(Frame):
    """Its arrays are "SHELF/INDEX", "call/TICKET", "before/TICKET/INDEX" and "cache/NUMBER/..."."""

    stage: StageNumber
    tickets: Annotated[tuple[Number, ...], Field(max_length=MAX_WAITING)] = ()
    caches: Annotated[tuple[Cached, ...], Field(max_length=MAX_CACHES)] = ()
