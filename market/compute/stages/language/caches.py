"""Keep the keys and values of one sequence, followed by zeros, which change no result."""

import numpy as np

from market.base.errors import TaskError
from market.compute.program.machines.interface import Buffer, Machine
from market.compute.program.tensors import Arrays
from market.compute.stages.language.spans import Layers
from market.compute.stages.stage_tensors import canonical

_LEAST_STEP = 32


def extent_for(length: int) -> int:
    """Round a length up by at most a quarter, so that few programs serve all lengths."""
    step = max(_LEAST_STEP, 1 << max(length.bit_length() - 3, 0))
    return -(-length // step) * step


class Cache:
    def __init__(self, machine: Machine, layers: Layers, length: int = 0) -> None:
        language = layers.skeleton.language
        self.length = length
        self.buffers: dict[str, Buffer] = {}
        """Each buffer, such as "keys.LAYER", has axes of positions, heads and features."""
        self.names = [f"{each}.{layer}" for layer in layers.blocks for each in ("keys", "values")]
        self._machine, self._capacity = machine, length
        self._shape = language.cached_heads, language.head_width

    def restore(self, saved: Arrays, prefix: str) -> None:
        """Remove this cache's arrays from those of a state."""
        form = "float32", (self.length, *self._shape)
        for name in self.names:
            array = saved.pop(prefix + name, None)
            if array is None or (array.dtype.name, array.shape) != form:
                raise TaskError("the carried state has a cache of the wrong shape or type")
            self.buffers[name] = self._machine.put(canonical(array))

    @property
    def saved_bytes(self) -> int:
        return 4 * self.length * self._shape[0] * self._shape[1] * len(self.names)

    def save(self, prefix: str) -> Arrays:
        return {prefix + n: self._machine.get(self.buffers[n][: self.length]) for n in self.names}

    def is_finite(self, positions: slice) -> bool:
        stretches = (self._machine.get(each[positions]) for each in self.buffers.values())
        return all(np.isfinite(each).all() for each in stretches)

    def clear_from(self, position: int) -> None:
        for buffer in self.buffers.values():
            buffer[position:] = 0

    def reserve(self, extent: int) -> None:
        if extent <= self._capacity:
            return
        for name in self.names:
            grown = np.zeros((extent, *self._shape), np.float32)
            if self.length:
                grown[: self.length] = self._machine.get(self.buffers[name][: self.length])
            self.buffers[name] = self._machine.put(grown)
        self._capacity = extent
