"""Write the layers of a causal language model as programs.

What differs between blocks is an input, so one program serves them all. Each token's results follow
from its own row and from the keys that it may see, whatever else a program computes beside them.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from market.compute.program.building import functions, layers
from market.compute.program.building.builder import Builder
from market.compute.program.building.indexing import concatenate, scatter_sum, select_rows
from market.compute.program.building.products import dot_rows, linear, matmul, mix_rows
from market.compute.program.building.randomness import dropout
from market.compute.program.building.tensor import Tensor, full, iota, placeholder, where
from market.compute.program.checker import check
from market.compute.program.primitives import FLOAT, INTEGER, Shape
from market.compute.stages.language_options import Activation, Dropout, Kind, Language, Role
from market.compute.stages.two_way import GIVEN, HELD, TwoWayProgram, with_gradients
from market.compute.training.columns import IGNORED_LABEL

Part = Literal["tokens", "vectors", "angles", "block", "project", "attend", "finish", "head"]
"""A cache is filled between `project` and `attend`, which with `finish` make up a block."""
TABLES: tuple[Role, ...] = ("tokens", "positions")

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functions.silu,
    "gelu": functions.gelu,
    "gelu_tanh": lambda x: functions.gelu(x, by_tanh=True),
    "quick_gelu": lambda x: x * functions.sigmoid(x * 1.702),
    "relu": functions.relu,
    "relu2": lambda x: functions.power(functions.relu(x), 2),
}
_KINDS: dict[Part, Kind] = {"tokens": "embedding", "vectors": "embedding", "head": "head"}


class LayerRecipe(NamedTuple):
    """With the model's options, this says all that a program depends on."""

    part: Part
    rows: int
    length: int
    keys: int = 0
    """`attend` reads this many positions of a cache."""
    scored: int = 0
    """The head scores this many of the last positions."""
    results: tuple[str, ...] = ()
    """The head gives "logits", "loss" or both."""
    is_training: bool = False
    skips_adapters: bool = False
    learning: frozenset[str] = frozenset()
    """These tensors get a gradient, and so does the input if "hidden" is among them."""


@lru_cache(maxsize=64)
def build(language: Language, recipe: LayerRecipe) -> TwoWayProgram:
    writer = _Writer(language, recipe)
    results: dict[str, Tensor] = getattr(writer, recipe.part)()
    program = with_gradients(writer.builder, results, writer.leaves)
    check(program)
    return TwoWayProgram(program)


class _Writer:
    """Each public method writes the part of its name, and returns that part's results."""

    def __init__(self, language: Language, recipe: LayerRecipe) -> None:
        self.builder = Builder()
        self.leaves: dict[str, Tensor] = {}
        self._language, self._recipe = language, recipe
        self._size = (recipe.rows, recipe.length)
        self._shapes = language.shapes(_KINDS.get(recipe.part, "block"))
        self._roles = {module.role for module in language.modules}
        self._rates = language.dropout if recipe.is_training else Dropout()
        self._adapters = {} if recipe.skips_adapters else language.adapters

    def tokens(self) -> dict[str, Tensor]:
        return self._embed(self._look_up("tokens") * self._language.token_scale)

    def vectors(self) -> dict[str, Tensor]:
        return self._embed(self._hidden())

    def angles(self) -> dict[str, Tensor]:
        frequencies = self._given("frequencies", FLOAT, self._language.rotated_width // 2)
        angles = self._given("positions", INTEGER, *self._size)[..., None] * frequencies
        amplitude = self._given("amplitude", FLOAT)
        return {"cos": functions.cos(angles) * amplitude, "sin": functions.sin(angles) * amplitude}

    def block(self) -> dict[str, Tensor]:
        """Write a block. A query sees only its own group's keys, not padding or other texts."""
        hidden = self._hidden()
        normed = self._norm("before_attention", hidden)
        own = self._given("query_groups", INTEGER, *self._size)[:, None, None, :, None]
        theirs = self._given("key_groups", INTEGER, *self._size)[:, None, None, None, :]
        mask = self._causal_mask(self._recipe.length, 0) & own.equals(theirs)
        attended = self._attend(*self._project(normed), mask)
        return {"hidden": self._finish(hidden, normed, attended)}

    def project(self) -> dict[str, Tensor]:
        """Tokens from "count" on are padding. Their keys and values are zeros, as a cache's are."""
        query, *new = self._project(self._norm("before_attention", self._hidden()))
        is_real = iota(self.builder, self._recipe.length, 2) < self._given("count", INTEGER)
        keys, values = (where(is_real, each, 0.0)[0] for each in new)
        return {"query": query, "keys": keys, "values": values}

    def attend(self) -> dict[str, Tensor]:
        language, count = self._language, self._recipe.keys
        query = self._given("query", FLOAT, *self._size, language.heads, language.head_width)
        shape = (count, language.cached_heads, language.head_width)
        keys, values = (self._given(name, FLOAT, *shape)[None] for name in ("keys", "values"))
        mask = self._causal_mask(count, self._given("past", INTEGER))
        return {"attended": self._attend(query, keys, values, mask)}

    def finish(self) -> dict[str, Tensor]:
        hidden, width = self._hidden(), self._language.heads * self._language.head_width
        attended = self._given("attended", FLOAT, *self._size, width)
        return {"hidden": self._finish(hidden, self._norm("before_attention", hidden), attended)}

    def head(self) -> dict[str, Tensor]:
        language, recipe = self._language, self._recipe
        normed = self._norm("before_head", self._hidden()[:, -recipe.scored :])
        logits = linear(normed, self._held("head.weight"), self._bias("head"))
        found = {"logits": _capped(logits * language.logit_scale, language.logit_cap)}
        if "loss" in recipe.results:
            targets = self._given("targets", INTEGER, *self._size)
            losses = layers.cross_entropy(found["logits"], targets)
            found["loss"] = where(targets.equals(IGNORED_LABEL), 0.0, losses).sum().reshape(())
        return {name: found[name] for name in recipe.results}

    def _embed(self, vectors: Tensor) -> dict[str, Tensor]:
        vectors = vectors * self._language.input_scale
        if "positions" in self._roles:
            vectors = vectors + self._look_up("positions")
        return {"hidden": dropout(vectors, self._rates.embedding)}

    def _look_up(self, role: Role) -> Tensor:
        """The table's gradient has a row for each "slot", as a whole one is mostly zeros."""
        key, width = f"{role}.weight", self._language.width
        table = placeholder(self.builder, HELD + key, FLOAT, self._shapes[key])
        vectors = select_rows(table, 0, self._given(role, INTEGER, *self._size))
        if key not in self._recipe.learning:
            return vectors
        shape = (math.prod(self._size), width)
        rows = self.leaves[GIVEN + role] = full(self.builder, shape, 0).learning()
        slots = self._given(f"{role}.slots", INTEGER, *self._size)
        places = [slots[..., None], iota(self.builder, width)]
        return vectors.with_gradient([rows], lambda g: [scatter_sum(shape, places, g)])

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, with axes of rows, tokens, heads and features."""
        language, width = self._language, self._language.head_width
        by_head = (*self._size, -1, width)
        if "query_key_value" not in self._roles:
            query, key, value = (self._linear(role, x) for role in ("query", "key", "value"))
            query, key, value = (each.reshape(by_head) for each in (query, key, value))
        elif language.is_interleaved:
            fused = self._linear("query_key_value", x).reshape((*self._size, -1, 3, width))
            query, key, value = (fused[..., n, :] for n in range(3))
        else:
            fused = self._linear("query_key_value", x).reshape(by_head)
            first, second = language.heads, language.heads + language.cached_heads
            query, key, value = fused[:, :, :first], fused[:, :, first:second], fused[:, :, second:]
        query, key = self._norm_heads("query_norm", query), self._norm_heads("key_norm", key)
        return self._rotate(query), self._rotate(key), value

    def _rotate(self, x: Tensor) -> Tensor:
        if not (half := self._language.rotated_width // 2):
            return x
        cos, sin = (self._given(n, FLOAT, *self._size, half)[:, :, None] for n in ("cos", "sin"))
        first, second = x[..., :half], x[..., half : 2 * half]
        turned = [first * cos - second * sin, second * cos + first * sin]
        return concatenate(turned + [x[..., 2 * half :]] * (2 * half < x.shape[-1]), -1)

    def _causal_mask(self, keys: int, past: Tensor | int) -> Tensor:
        distance = iota(self.builder, self._recipe.length, 1) + past - iota(self.builder, keys)
        return (distance > -1) & (distance < self._given("window", INTEGER))

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """The queries of one group of heads are the rows of one product, so no key is repeated."""
        language, (rows, length) = self._language, self._size
        query, keys, values = (each.move_axis(2, 1) for each in (query, keys, values))
        grouped = (rows, language.cached_heads, language.heads // language.cached_heads, length, -1)
        folded = (rows, language.cached_heads, math.prod(grouped[2:4]), -1)
        scores = dot_rows(query.reshape(folded), keys).reshape(grouped)
        scores = _capped(scores * self._given("scale", FLOAT), language.score_cap)
        weights = layers.softmax(where(mask, scores, -math.inf), -1, may_be_masked=True)
        mixed = mix_rows(dropout(weights, self._rates.weights).reshape(folded), values)
        by_head = mixed.reshape((rows, language.heads, length, -1))
        return by_head.move_axis(1, 2).reshape((rows, length, -1))

    def _finish(self, hidden: Tensor, normed: Tensor, attended: Tensor) -> Tensor:
        language, rates = self._language, self._rates
        change = self._norm("after_attention", self._linear("output", attended))
        total = hidden + dropout(change, rates.attention) * language.residual_scale
        if "before_mlp" in self._roles or not language.is_parallel:
            normed = self._norm("before_mlp", hidden if language.is_parallel else total)
        change = self._norm("after_mlp", self._linear("down", self._activate(normed)))
        return total + dropout(change, rates.mlp) * language.residual_scale

    def _activate(self, x: Tensor) -> Tensor:
        activation, inner = _ACTIVATIONS[self._language.activation], self._language.inner_width
        if "gate_up" in self._roles:
            fused = self._linear("gate_up", x)
            return activation(fused[..., :inner]) * fused[..., inner:]
        if "gate" in self._roles:
            gate, up = self._linear("gate", x), self._linear("up", x)
            return activation(gate) * up
        return activation(self._linear("up", x))

    def _linear(self, role: str, x: Tensor) -> Tensor:
        weight, bias = self._held(f"{role}.weight"), self._bias(role)
        y = matmul(x, weight) if self._language.is_transposed else linear(x, weight)
        y = y if bias is None else y + bias
        if not (adapter := self._adapters.get(role)):
            return y
        kept = dropout(x, adapter.dropout if self._recipe.is_training else 0)
        narrow = linear(kept, self._held(f"{role}.lora_A"))
        return y + linear(narrow, self._held(f"{role}.lora_B")) * adapter.scale

    def _norm_heads(self, role: Role, x: Tensor) -> Tensor:
        if role not in self._roles or self._language.head_norms == "shared":
            return self._norm(role, x)
        if self._language.head_norms == "joint":
            return self._norm(role, x.reshape((*self._size, -1))).reshape(x.shape)
        heads = [self._norm(f"{role}.{n}", x[:, :, n : n + 1]) for n in range(x.shape[2])]
        return concatenate(heads, 2)

    def _norm(self, owner: str, x: Tensor) -> Tensor:
        """Return `x` as it is if the model has no such norm."""
        if f"{owner}.weight" not in self._shapes:
            return x
        kind, eps = self._language.norm, self._language.eps
        weight, bias = self._held(f"{owner}.weight"), self._bias(owner)
        x = (
            layers.standardize(x, -1, eps).result
            if kind == "layer"
            else layers.rms_norm(x, -1, eps)
        )
        x = x * (weight + 1 if kind == "offset_rms" else weight)
        return x if bias is None else x + bias

    def _bias(self, owner: str) -> Tensor | None:
        return self._held(f"{owner}.bias") if f"{owner}.bias" in self._shapes else None

    def _hidden(self) -> Tensor:
        return self._leaf(GIVEN, "hidden", (*self._size, self._language.width))

    def _held(self, key: str) -> Tensor:
        return self._leaf(HELD, key, self._shapes[key])

    def _leaf(self, prefix: str, key: str, shape: Shape) -> Tensor:
        tensor = placeholder(self.builder, prefix + key, FLOAT, shape)
        if key in self._recipe.learning:
            return self.leaves.setdefault(prefix + key, tensor.learning())
        return tensor

    def _given(self, name: str, dtype: str, *shape: int) -> Tensor:
        return placeholder(self.builder, GIVEN + name, dtype, shape)


def _capped(x: Tensor, cap: float) -> Tensor:
    return functions.tanh(x / cap) * cap if cap else x
