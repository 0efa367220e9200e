"""Lower the activation functions."""

from market.compute.program.building import functions, layers
from market.compute.program.building.functions import absolute, exp, expm1, log1p, sigmoid, tanh
from market.compute.program.building.tensor import Tensor, where
from market.compute.program.primitives import FLOAT
from node.poster.models.lowering.arithmetic import strict_clamp
from node.poster.models.lowering.rules import Call, Rules, along, cut, with_axis

rule = Rules()
_SELU = (1.6732632423543772, 1.0507009873554805)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (strict_clamp(x, -3, 3) + 3) / 6


def _elu(x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    is_on = x > 0
    return where(is_on, x, expm1(where(is_on, 0.0, x) * input_scale) * alpha) * scale


def log_sigmoid(x: Tensor) -> Tensor:
    plain = x.detach()
    result = where(plain > 0, 0.0, plain) - log1p(exp(-absolute(plain)))
    return result.with_gradient([x], lambda g: [g * sigmoid(-plain)])


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(x * beta > threshold, x, log_sigmoid(x * -beta) / -beta)


rule.plain("relu", functions.relu)
rule.plain("silu", functions.silu)
rule.plain("sigmoid", sigmoid)
rule.plain("tanh", tanh)
rule.plain("gelu", lambda x, way: functions.gelu(x, by_tanh=way == "tanh"))
rule.plain("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
rule.plain("hardtanh", strict_clamp)
rule.plain("relu6", lambda x: strict_clamp(x, 0, 6))
rule.plain("hardsigmoid", _hardsigmoid)
rule.plain("hardswish", lambda x: x * _hardsigmoid(x))
rule.plain("elu", _elu)
rule.plain("selu", lambda x: _elu(x, *_SELU))
rule.plain("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))
rule.plain("log_sigmoid", log_sigmoid)
rule.plain("softplus", _softplus)
rule.plain("mish", lambda x: x * tanh(-log_sigmoid(-x)))
rule.plain("softmax.int", lambda x, axis, _: layers.softmax(with_axis(x).to(FLOAT), axis))
rule.plain("log_softmax.int", lambda x, axis, _: layers.log_softmax(with_axis(x).to(FLOAT), axis))


@rule("prelu")
def _prelu(_: Call, x: Tensor, slopes: Tensor) -> Tensor:
    return where(x > 0, x, x * along(slopes, 1, max(x.ndim, 1)))


@rule("glu")
def _glu(_: Call, x: Tensor, axis: int) -> Tensor:
    half = x.shape[axis] // 2
    return cut(x, axis, 0, half) * sigmoid(cut(x, axis, half, None))
