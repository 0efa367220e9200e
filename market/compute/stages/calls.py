"""These are the calls that a stage takes and the replies that it gives."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from market.base.record import Record
from market.compute.program.tensors import MAX_ELEMENTS, Name
from market.compute.stages.frames import Frame
from market.compute.stages.language_options import MAX_BLOCKS
from market.compute.stages.work import MAX_STAGES, Index
from market.compute.training.learning import Optimizer
from market.compute.training.plan import MAX_TENSORS

MAX_WAITING = 1024
"""At most this many forward passes may await their backward pass on one stage."""
MAX_CACHES = 1024
MAX_CROSSING = 1024
"""At most this many arrays enter or leave a segment."""
MAX_TEXT = 16 << 20

IDS, MASK, POSITIONS, TARGETS = "input_ids", "attention_mask", "position_ids", "targets"
EMBEDDED, HIDDEN, LOGITS, LOSS = "inputs_embeds", "hidden", "logits", "loss"
"""These name the arrays that a language model's layers take and give."""

Number = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, le=MAX_ELEMENTS)]
Indices = Annotated[tuple[Index, ...], Field(max_length=MAX_TENSORS)]
Names = Annotated[tuple[Name, ...], Field(max_length=MAX_CROSSING)]
Moment = Literal["mean", "square", "peak", "change", "velocity"]
TensorRole = Literal["value", "gradient", Moment]
ProgramText = Annotated[str, Field(max_length=MAX_TEXT)]
Order = Literal["1", "2", "inf"]
FirstLayer = Annotated[int, Field(ge=0, le=MAX_BLOCKS + 1)]
LayerEnd = Annotated[int, Field(ge=1, le=MAX_BLOCKS + 2)]
StageNumber = Annotated[int, Field(ge=0, le=MAX_STAGES)]


class LayerSpan(Record):
    """A language model's layer 0 is its embedding. Then come its blocks, and last its head."""

    start: FirstLayer
    stop: LayerEnd
    last: Count = 0
    """The head scores only this many of the last positions, or all of them if this is 0."""
    gives_logits: bool = True
    """If the call has targets, the head gives the sum of their losses whatever this says."""
    skips_adapters: bool = False


class Forward(Record):
    do: Literal["forward"] = "forward"
    code: LayerSpan | ProgramText
    """A text is a `TwoWayProgram`. Each new shape has another, so it comes with every call."""
    seed: Number
    training: bool = False
    ticket: Number | None = None
    """The backward pass, if there is to be one, names this forward pass by this number."""
    trained: Indices = ()
    wanted: Names = ()
    """These inputs need a gradient."""


class Backward(Record):
    """The call's arrays are the gradients of outputs, and the reply's are those of inputs."""

    do: Literal["backward"] = "backward"
    ticket: Number
    retains: bool = False
    accumulates: bool = True
    """Whether the parameters' gradients are kept."""


class Extend(Record):
    """Run a forward pass in eval mode over the next tokens of one sequence."""

    do: Literal["extend"] = "extend"
    span: LayerSpan
    cache: Number
    past: Count


class Release(Record):
    do: Literal["release"] = "release"
    tickets: Annotated[tuple[Number, ...], Field(max_length=MAX_WAITING)] = ()
    caches: Annotated[tuple[Number, ...], Field(max_length=MAX_CACHES)] = ()


class Adjust(Record):
    """Drop some gradients, and multiply others by the array "factors"."""

    do: Literal["adjust"] = "adjust"
    dropped: Indices = ()
    scaled: Indices = ()


class Measure(Record):
    """Ask for the norm of each gradient, which the reply gives in its array "norms"."""

    do: Literal["measure"] = "measure"
    indices: Indices
    order: Order


def _without_matrices(optimizer: Optimizer) -> Optimizer:
    if optimizer.name == "muon":
        raise ValueError("a stage does not run Muon")
    return optimizer


class Rule(Record):
    optimizer: Annotated[Optimizer, AfterValidator(_without_matrices)]
    lr: Annotated[float, Field(ge=0, le=1e6)]
    """This learning rate replaces the optimiser's own."""
    number: Annotated[int, Field(ge=1, lt=2**53)]
    """This is the number of the step. Step 1 starts from fresh moments."""
    indices: Indices


class Step(Record):
    do: Literal["step"] = "step"
    rules: Annotated[tuple[Rule, ...], Field(max_length=MAX_TENSORS)]


class TensorPiece(Record):
    """This is a stretch of a flattened tensor that has `size` elements."""

    shelf: TensorRole
    index: Index
    size: Count
    start: Count
    stop: Count


Pieces = Annotated[tuple[TensorPiece, ...], Field(max_length=MAX_TENSORS)]


class Get(Record):
    """The reply names each array by its piece's position in `pieces`, as a `Put` does."""

    do: Literal["get"] = "get"
    pieces: Pieces


class Put(Record):
    do: Literal["put"] = "put"
    pieces: Pieces
    adds: bool = False


Action = Forward | Backward | Extend | Release | Adjust | Measure | Step | Get | Put


class StageCall(Frame):
    stage: StageNumber
    """The call names its stage, so that a false state cannot pass one off as a cheaper one."""
    action: Annotated[Action, Field(discriminator="do")]


class Reply(Frame):
    differentiable: Names = ()
    """A forward pass lists the outputs that have a gradient. If none has, it is not kept."""
    reached: Indices = ()
    """A backward pass lists the trained parameters that have a gradient."""


class Cached(Record):
    number: Number
    start: FirstLayer
    stop: LayerEnd
    length: Count


class StageState(Frame):
    """The arrays are "ROLE/INDEX", "call/TICKET", "before/TICKET/INDEX" and "cache/NUMBER/..."."""

    stage: StageNumber
    tickets: Annotated[tuple[Number, ...], Field(max_length=MAX_WAITING)] = ()
    caches: Annotated[tuple[Cached, ...], Field(max_length=MAX_CACHES)] = ()
