"""Describe a causal language model by its sizes, its options and the names of its modules.

The poster works out every number here, so that no miner's mathematics library decides a bit.
"""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from market.base.record import Record
from market.compute.program.primitives import Shape

MAX_BLOCKS = 256
MAX_POSITIONS = 1 << 24
"""Float32 holds every position up to this one exactly."""
MAX_HEAD_WIDTH = 1024
MAX_RANK = 1024

Role = Literal[
    "tokens", "positions", "before_head", "head",
    "before_attention", "query", "key", "value", "query_key_value", "query_norm", "key_norm",
    "output", "after_attention", "before_mlp", "gate", "up", "gate_up", "down", "after_mlp",
]  # fmt: skip
"""A role that begins with `before` or `after` is a norm's. A model need not have them all."""
Kind = Literal["embedding", "block", "head"]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
Word = Annotated[str, StringConstraints(min_length=1, max_length=100)]
_ONE_ZERO = AfterValidator(lambda number: number + 0.0)
"""Equal options share a program, so minus zero, which gives other bits, is read as zero."""
Rate = Annotated[float, Field(ge=0, le=1), _ONE_ZERO]
Factor = Annotated[float, Field(ge=0, le=1e9), _ONE_ZERO]

_OUTER: dict[Role, Kind] = {
    "tokens": "embedding",
    "positions": "embedding",
    "before_head": "head",
    "head": "head",
}
_NEEDED = {"tokens", "head", "output", "down"}
_ADAPTABLE = {"query", "key", "value", "query_key_value", "output", "gate", "up", "gate_up", "down"}
ADAPTER_TENSORS = ("lora_A", "lora_B")
_CHOICES = (
    [{"query", "key", "value"}, {"query_key_value"}],
    [{"up"}, {"gate", "up"}, {"gate_up"}],
)


class Adapter(Record):
    """LoRA adds `scale * B(A(dropout(x)))` to a linear layer. `peft` names the tensors."""

    name: Word
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)]
    scale: Factor
    dropout: Rate = 0


class Module(Record):
    role: Role
    name: Word
    """A block's module is named from within its block."""
    has_bias: bool = False
    adapter: Adapter | None = None

    def name_of(self, tensor: str) -> str:
        """Return the name of a tensor such as "weight" or "lora_A"."""
        if self.adapter is None:
            return f"{self.name}.{tensor}"
        if tensor in ADAPTER_TENSORS:
            return f"{self.name}.{tensor}.{self.adapter.name}.weight"
        return f"{self.name}.base_layer.{tensor}"


class Rotation(Record):
    """A rotary embedding turns each pair of a head's features by a frequency times the position."""

    frequencies: Annotated[tuple[Factor, ...], Field(min_length=1, max_length=MAX_HEAD_WIDTH // 2)]
    amplitude: Factor = 1


class Block(Record):
    """These options may differ from block to block."""

    scale: Factor
    """This multiplies attention's scores."""
    window: Annotated[int, Field(ge=1, le=MAX_POSITIONS)] = MAX_POSITIONS
    """A token sees this many tokens, itself included."""
    rotation: Annotated[int, Field(ge=0)] | None = None
    """This is a position in `Language.rotations`."""


class Dropout(Record):
    embedding: Rate = 0
    weights: Rate = 0
    """This rate is for attention's weights, and the next for its result."""
    attention: Rate = 0
    mlp: Rate = 0


class Language(Record):
    vocabulary: Annotated[int, Field(ge=1, le=1 << 21)]
    positions: Annotated[int, Field(ge=1, le=MAX_POSITIONS)]
    width: Annotated[int, Field(ge=1, le=1 << 16)]
    inner_width: Annotated[int, Field(ge=1, le=1 << 18)]
    heads: Annotated[int, Field(ge=1, le=256)]
    cached_heads: Annotated[int, Field(ge=1, le=256)]
    """Each head of keys and values serves an equal group of the `heads`."""
    head_width: Annotated[int, Field(ge=1, le=MAX_HEAD_WIDTH)]
    blocks: Annotated[tuple[Block, ...], Field(min_length=1, max_length=MAX_BLOCKS)]
    rotations: Annotated[tuple[Rotation, ...], Field(max_length=4)] = ()
    prefix: Word
    """The tensors of block 3 have names that begin with "PREFIX.3."."""
    modules: Annotated[tuple[Module, ...], Field(max_length=32)]
    activation: Activation
    norm: Literal["layer", "rms", "offset_rms"]
    """An "offset_rms" norm multiplies by one more than its weight."""
    eps: Factor
    head_norms: Literal["shared", "separate", "joint"] = "shared"
    """A norm of queries or keys has weights that the heads share, or each head's, or spans all."""
    is_parallel: bool = False
    """Whether the MLP reads the block's input. With no norm of its own, it shares attention's."""
    is_transposed: bool = False
    """Whether a block's matrices are stored as inputs by outputs."""
    is_interleaved: bool = False
    """Whether `query_key_value` gives each head's query, key and value side by side."""
    is_tied: bool = False
    """Whether the head's weight is the table of tokens."""
    padding_token: Annotated[int, Field(ge=0, le=1 << 21)] | None = None
    """Looking up this token gives its row no gradient."""
    token_scale: Factor = 1
    input_scale: Factor = 1
    """Unlike `token_scale`, this also multiplies vectors that are given in place of tokens."""
    residual_scale: Factor = 1
    logit_scale: Factor = 1
    score_cap: Factor = 0
    """A cap, unless it is 0, turns x into `cap * tanh(x / cap)`."""
    logit_cap: Factor = 0
    dropout: Dropout = Dropout()

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        roles = {module.role for module in self.modules}
        is_chosen = all(roles & set().union(*sets) in sets for sets in _CHOICES)
        if len(roles) != len(self.modules) or not (roles >= _NEEDED and is_chosen):
            raise ValueError("the modules do not make a model")
        if not self.adapters.keys() <= _ADAPTABLE:
            raise ValueError("only the linear layers of a block can have adapters")
        groups, rest = divmod(self.heads, self.cached_heads)
        if rest or (self.is_interleaved and groups > 1):
            raise ValueError("the heads do not fall into equal groups")
        if any(2 * len(each.frequencies) != self.rotated_width for each in self.rotations):
            raise ValueError("the rotations differ in width")
        used = [block.rotation for block in self.blocks if block.rotation is not None]
        if self.rotated_width > self.head_width or max(used, default=-1) >= len(self.rotations):
            raise ValueError("a block's rotation is missing, or wider than a head")
        # Two gradients of one program must never be written to one buffer.
        for layer in (0, 1, len(self.blocks) + 1):
            if len(set((names := self.names(layer)).values())) != len(names):
                raise ValueError("two modules of a layer share a tensor")
        return self

    @property
    def rotated_width(self) -> int:
        return 2 * len(self.rotations[0].frequencies) if self.rotations else 0

    @property
    def adapters(self) -> dict[str, Adapter]:
        return {module.role: module.adapter for module in self.modules if module.adapter}

    @property
    def drops_out(self) -> bool:
        rates = (adapter.dropout for adapter in self.adapters.values())
        return self.dropout != Dropout() or any(rates)

    def kind_of(self, layer: int) -> Kind:
        """Layer 0 is the embedding. Then come the blocks, and last the head."""
        return "embedding" if not layer else "block" if layer <= len(self.blocks) else "head"

    def shapes(self, kind: Kind) -> dict[str, Shape]:
        """Return the shape of each tensor of a layer, under a key such as "query.weight"."""
        found: dict[str, Shape] = {}
        for module in self.modules:
            if _OUTER.get(module.role, "block") != kind:
                continue
            shape, owners = self._weight_shape(module.role), [str(module.role)]
            if module.role.endswith("_norm") and self.head_norms == "separate":
                count = self.heads if module.role == "query_norm" else self.cached_heads
                owners = [f"{module.role}.{head}" for head in range(count)]
            stored = shape[::-1] if self.is_transposed and kind == "block" else shape
            for owner in owners:
                found[f"{owner}.weight"] = stored
                if module.has_bias and kind != "embedding":
                    found[f"{owner}.bias"] = shape[:1]
            if adapter := module.adapter:
                found[f"{module.role}.lora_A"] = (adapter.rank, shape[1])
                found[f"{module.role}.lora_B"] = (shape[0], adapter.rank)
        return found

    def names(self, layer: int) -> dict[str, str]:
        """Return the model's own name for each key of a layer's `shapes`."""
        kind = self.kind_of(layer)
        modules: dict[str, Module] = {module.role: module for module in self.modules}
        start = f"{self.prefix}.{layer - 1}." if kind == "block" else ""
        parts = (key.partition(".") for key in self.shapes(kind))
        names = {f"{role}.{end}": start + modules[role].name_of(end) for role, _, end in parts}
        if kind == "head" and self.is_tied:
            names["head.weight"] = modules["tokens"].name_of("weight")
        return names

    def _weight_shape(self, role: Role) -> Shape:
        width, inner, is_joint = self.width, self.inner_width, self.head_norms == "joint"
        queries, keys = self.heads * self.head_width, self.cached_heads * self.head_width
        shapes: dict[Role, Shape] = {
            "tokens": (self.vocabulary, width),
            "positions": (self.positions, width),
            "head": (self.vocabulary, width),
            "query": (queries, width),
            "key": (keys, width),
            "value": (keys, width),
            "query_key_value": (queries + 2 * keys, width),
            "query_norm": (queries if is_joint else self.head_width,),
            "key_norm": (keys if is_joint else self.head_width,),
            "output": (width, queries),
            "gate": (inner, width),
            "up": (inner, width),
            "gate_up": (2 * inner, width),
            "down": (width, inner),
        }
        return shapes.get(role, (width,))
