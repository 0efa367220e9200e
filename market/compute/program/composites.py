"""Define `exp` as a fixed sequence of the other primitives.

It is the one composite that programs name, so that a machine may run it as one kernel. The others,
in `building/`, travel as their primitives, which machines fuse by themselves.
"""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

_REACH = 100.0
"""Beyond this argument, the result is zero or infinite."""
_LOG2_E = 1.442695
_LN_2 = (0.693359375, -2.1219444e-4)
"""The first part has nine bits, so its product with an exponent is exact."""
_SERIES = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


def exp(x: Value, apply: Callable[..., Value], constant: Callable[[float], Value]) -> Value:
    """Compute e^x. `apply` runs a primitive by its name, and `constant` rounds to float32."""
    x = apply("select", apply("less", x, constant(-_REACH)), constant(-_REACH), x)
    x = apply("select", apply("less", constant(_REACH), x), constant(_REACH), x)
    doublings = apply("round", apply("multiply", x, constant(_LOG2_E)))
    for part in _LN_2:
        x = apply("subtract", x, apply("multiply", doublings, constant(part)))
    series = constant(_SERIES[0])
    for factor in _SERIES[1:]:
        series = apply("add", apply("multiply", series, x), constant(factor))
    return apply("multiply", series, apply("power_of_two", doublings))
