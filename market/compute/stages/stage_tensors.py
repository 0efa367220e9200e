"""Hold a stage's tensors on its machine: their values, gradients and optimiser's moments."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import cast, get_args
from weakref import WeakValueDictionary

import numpy as np

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.compute.program.machines.interface import Buffer, Fixed, Machine
from market.compute.program.primitives import CANONICAL_NAN, FLOAT, Shape
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages.calls import Adjust, Measure, Moment, Put, Rule, TensorPiece, TensorRole
from market.compute.stages.two_way import HELD
from market.compute.stages.upkeep import Upkeep
from market.compute.stages.work import FirstWeights, Holding, StageWork
from market.compute.training.descent import moments_of

MOMENTS: tuple[Moment, ...] = get_args(Moment)
_ROLES: tuple[TensorRole, ...] = ("value", "gradient", *MOMENTS)
_LEAST_LENT = 1 << 16
"""A smaller parameter is always held, since reading it again would read a whole blob."""


def canonical(array: Array) -> Array:
    """Return a stranger's array with the one NaN that programs give in place of any other."""
    if array.dtype != FLOAT or not array.size or not np.isnan(array.min()):
        return array
    return np.where(np.isnan(array), np.uint32(CANONICAL_NAN), array.view(np.uint32)).view(FLOAT)


def moment_sizes(rule: Rule, spec: TensorSpec) -> dict[Moment, int]:
    moments = moments_of(rule.optimizer, (spec.shape,), 1, 1)
    return {cast(Moment, name): moment.size for name, moment in moments.items()}


class StageTensors:
    """Every tensor is dense and has memory of its own, whether it was loaded or computed.

    A large parameter that cannot change is only lent to the programs that read it. Once they have
    its digits, its memory goes, and it is read from its blobs again if that is ever needed.
    """

    def __init__(
        self,
        holding: Holding,
        work: StageWork,
        saved: Arrays,
        read_blob: ReadBlob,
        machine: Machine,
    ) -> None:
        """Remove the stage's tensors from `saved`, and load the others from the first weights."""
        self.specs, self.parameters = holding.specs, len(holding.parameters)
        self.indices, self.machine = holding.indices(), machine
        self.is_fixed = not work.training
        """Whether no parameter can change."""
        self._work, self._upkeep = work, Upkeep(machine)
        self._held: dict[TensorRole, dict[int, Buffer]] = {role: {} for role in _ROLES}
        self._values, self.gradients = self._held["value"], self._held["gradient"]
        for role in _ROLES:
            for index in range(len(self.specs)):
                if (array := saved.pop(f"{role}/{index}", None)) is not None:
                    self._held[role][index] = self.restored(role, index, array)
        self._changed = set(self._values)
        self._first = FirstWeights(holding, read_blob)
        self._lent = WeakValueDictionary[int, Buffer]()
        for index, spec in enumerate(self.specs):
            if self.is_fixed and index < self.parameters and spec.size >= _LEAST_LENT:
                self._first.check(index)
            elif index not in self._changed:
                self._values[index] = self._read(index)

    def value(self, index: int) -> Buffer:
        if index in self._values:
            return self._values[index]
        if (buffer := self._lent.get(index)) is None:
            buffer = self._lent[index] = self._read(index)
        return buffer

    def fixed(self, indices: Mapping[str, int]) -> Fixed:
        """Return these parameters as fixed inputs, which hold only until one of them changes."""
        lender = _Lender({HELD + name: index for name, index in indices.items()}, self.value)
        return Fixed(lender, is_lazy=True)

    def replace(self, index: int, buffer: Buffer) -> None:
        self._values[index] = buffer
        self._changed.add(index)

    def restored(self, role: TensorRole, index: int, array: Array) -> Buffer:
        found = array.dtype.name, array.shape
        if found != (self.specs[index].dtype, self._shape(role, index, array.size)):
            raise TaskError("the carried state has a tensor of the wrong shape or type")
        return self.machine.put(canonical(array))

    def saved(self) -> Iterator[tuple[str, Buffer]]:
        """Yield what a state holds, each with its name there."""
        for role, tensors in self._held.items():
            for index in sorted(self._changed if role == "value" else tensors):
                yield f"{role}/{index}", tensors[index]

    def require_trainable(self, indices: Sequence[int]) -> None:
        if indices and not (self._work.training and max(indices) < self.parameters):
            raise TaskError("the call would train a tensor that this job does not train")

    def require_writable(self, buffers: Collection[int]) -> None:
        if buffers and self._work.fixed_buffers:
            raise TaskError("the call would change a buffer that this job keeps fixed")

    def gradient_of(self, indices: Mapping[str, int], name: str) -> Buffer:
        """Return the gradient of one of these parameters, to be added to. A new one is zeros."""
        return self._gradient(indices[name])

    def add_rows(self, index: int, rows: Sequence[int], terms: Buffer, skipped: int | None) -> None:
        """Add the rows of `terms` to these rows of a table's gradient."""
        gradient = self._gradient(index)
        for slot, row in enumerate(rows):
            if row != skipped:
                self._upkeep.add(gradient[row], terms[slot])

    def adjust(self, action: Adjust, factors: Array) -> None:
        if (factors.dtype.name, factors.shape) != ("float32", (len(action.scaled),)):
            raise TaskError("the call does not have one factor for each gradient")
        for index in action.dropped:
            self.gradients.pop(index, None)
        for place, index in enumerate(action.scaled):
            self._upkeep.scale(self._find("gradient", index), factors[place, ...])

    def measure(self, action: Measure) -> Array:
        gradients = (self._find("gradient", index) for index in action.indices)
        return np.array([self._upkeep.norm(each, action.order) for each in gradients], np.float32)

    def step(self, rule: Rule) -> None:
        self.require_trainable(rule.indices)
        for index in rule.indices:
            gradient, moments = self._find("gradient", index), self._moments(rule, index)
            self._upkeep.descend(rule, self._values[index], gradient, moments)
            self._changed.add(index)

    def get(self, piece: TensorPiece) -> Array:
        return self.machine.get(_stretch(self._find(piece.shelf, piece.index), piece))

    def put(self, action: Put, arrays: Arrays) -> None:
        if list(arrays) != [str(place) for place in range(len(action.pieces))]:
            raise TaskError("the call does not have one array for each piece")
        for piece, array in zip(action.pieces, arrays.values(), strict=True):
            tensors, index = self._held[piece.shelf], piece.index
            shape, dtype = self._shape(piece.shelf, index, piece.size), self.specs[index].dtype
            if index not in tensors or tensors[index].shape != shape:
                if piece.start:
                    raise TaskError("a new tensor must begin with its first piece")
                tensors[index] = self._upkeep.zeros(shape)
            target = _stretch(tensors[index], piece)
            if (array.dtype.name, array.shape) != (dtype, target.shape) or (
                action.adds and dtype != FLOAT
            ):
                raise TaskError("the call has an array that does not fit its piece")
            (self._upkeep.add if action.adds else self._upkeep.copy)(target, array)
            if piece.shelf == "value":
                self._changed.add(index)

    def _read(self, index: int) -> Buffer:
        return self.machine.put(canonical(self._first.read(index)))

    def _gradient(self, index: int) -> Buffer:
        if index not in self.gradients:
            self.gradients[index] = self._upkeep.zeros(self.specs[index].shape)
        return self.gradients[index]

    def _shape(self, role: TensorRole, index: int, size: int) -> Shape:
        """Return the shape of a tensor of `size` elements that may be written at this place."""
        spec = self.specs[index]
        if role != "value" or index < self.parameters:
            self.require_trainable([index])
        else:
            self.require_writable([index])
        if role in ("value", "gradient"):
            if size != spec.size:
                raise TaskError("a tensor is of the wrong shape or type")
            return spec.shape
        if size > 2 * spec.size:  # Adafactor keeps two numbers for a 1 x 1 matrix.
            raise TaskError("a moment is larger than its parameter allows")
        return (size,)

    def _find(self, role: TensorRole, index: int) -> Buffer:
        if role == "value":
            return self.value(index)
        if index not in self._held[role]:
            raise TaskError(f"the stage has no {role} for tensor {index}")
        return self._held[role][index]

    def _moments(self, rule: Rule, index: int) -> dict[str, Buffer]:
        sizes = moment_sizes(rule, self.specs[index])
        for name in MOMENTS:
            tensors = self._held[name]
            if index in tensors and (rule.number == 1 or len(tensors[index]) != sizes.get(name)):
                del tensors[index]
            if name in sizes and index not in tensors:
                tensors[index] = self._upkeep.zeros((sizes[name],))
        return {name: self._held[name][index] for name in sizes}


class _Lender(Mapping[str, Buffer]):
    """This loads a value only when a machine asks for it."""

    def __init__(self, indices: Mapping[str, int], value: Callable[[int], Buffer]) -> None:
        self._indices, self._value = indices, value

    def __getitem__(self, name: str) -> Buffer:
        return self._value(self._indices[name])

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def _stretch(tensor: Buffer, piece: TensorPiece) -> Buffer:
    flat = tensor.reshape(-1)
    if not piece.start <= piece.stop <= piece.size == len(flat):
        raise TaskError("the call names a piece that is not part of its tensor")
    return flat[piece.start : piece.stop]
