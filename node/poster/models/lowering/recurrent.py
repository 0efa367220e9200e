"""Lower recurrent layers step by step. One product projects the inputs of all steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from market.compute.program.building.functions import relu, sigmoid, tanh
from market.compute.program.building.indexing import concatenate
from market.compute.program.building.products import linear
from market.compute.program.building.tensor import Tensor
from node.poster.models.lowering.copies import stack
from node.poster.models.lowering.randomness import dropout
from node.poster.models.lowering.rules import Call, Rules, cut

rule = Rules()


class _Weights(NamedTuple):
    of_input: Tensor
    of_state: Tensor
    input_bias: Tensor | None = None
    state_bias: Tensor | None = None
    projection: Tensor | None = None


Step = Callable[[Tensor, Sequence[Tensor], _Weights], list[Tensor]]
"""This takes a step's projected input and the state. The new state starts with the output."""


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [cut(x, -1, n * width, (n + 1) * width) for n in range(count)]


def _simple(
    activation: Callable[[Tensor], Tensor], x: Tensor, state: Sequence[Tensor], weights: _Weights
) -> list[Tensor]:
    return [activation(x + linear(state[0], weights.of_state))]


def _lstm(x: Tensor, state: Sequence[Tensor], weights: _Weights) -> list[Tensor]:
    admit, keep, new, show = _gates(x + linear(state[0], weights.of_state), 4)
    memory = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(new)
    output = sigmoid(show) * tanh(memory)
    return [output if weights.projection is None else linear(output, weights.projection), memory]


def _gru(x: Tensor, state: Sequence[Tensor], weights: _Weights) -> list[Tensor]:
    given, held = _gates(x, 3), _gates(linear(state[0], weights.of_state, weights.state_bias), 3)
    reset, keep = sigmoid(given[0] + held[0]), sigmoid(given[1] + held[1])
    new = tanh(given[2] + reset * held[2])
    return [new + keep * (state[0] - new)]


def _projected(step: Step, x: Tensor, weights: _Weights) -> Tensor:
    """Project the input and add both biases, except the state's in a GRU, which gates it."""
    biases = [weights.input_bias] if step is _gru else [weights.input_bias, weights.state_bias]
    present = [bias for bias in biases if bias is not None]
    return linear(x, weights.of_input, sum(present[1:], present[0]) if present else None)


def _cell(
    step: Step, _: Call, x: Tensor, state: Tensor | list[Tensor], *listed: Tensor
) -> list[Tensor]:
    weights = _Weights(*listed)
    return step(_projected(step, x, weights), _listed(state), weights)


def _listed(state: Tensor | list[Tensor]) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _sweep(
    step: Step, x: Tensor, state: list[Tensor], weights: _Weights, is_backward: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return the output of every step, and the last state."""
    projected, outputs = _projected(step, x, weights), []
    way = -1 if is_backward else 1
    for time in range(x.shape[0])[::way]:
        state = step(projected[time], state, weights)
        outputs.append(state[0])
    return stack(outputs[::way], 0), state


def _layers(
    step: Step,
    call: Call,
    x: Tensor,
    starts: Tensor | list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    depth: int,
    rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:
    x, ways = x.move_axis(1, 0) if is_batch_first else x, 1 + is_bidirectional
    count, ends = len(parameters) // (depth * ways), []
    for level in range(depth):
        x, outputs = dropout(call, x, rate) if level and is_training else x, []
        for number in range(level * ways, (level + 1) * ways):
            own = parameters[number * count : (number + 1) * count]
            weights = (
                _Weights(*own) if has_biases else _Weights(own[0], own[1], None, None, *own[2:])
            )
            state = [each[number] for each in _listed(starts)]
            output, state = _sweep(step, x, state, weights, number % ways == 1)
            outputs.append(output)
            ends.append(state)
        x = concatenate(outputs, -1)
    states = [stack(each, 0) for each in zip(*ends, strict=True)]
    return [x.move_axis(1, 0) if is_batch_first else x, *states]


rule("lstm.input")(partial(_layers, _lstm))
rule("gru.input")(partial(_layers, _gru))
rule("rnn_tanh.input")(partial(_layers, partial(_simple, tanh)))
rule("rnn_relu.input")(partial(_layers, partial(_simple, relu)))
rule("lstm_cell")(partial(_cell, _lstm))
rule("gru_cell")(partial(_cell, _gru))
