"""Hold a stage's tensors: their values, their gradients and their optimiser's moments."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import cast, get_args

import torch
from torch import Tensor

from market.base.blobs import ReadBlob
from market.base.errors import TaskError
from market.compute.program.interpreter import to_tensor
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages.calls import Adjust, Measure, Moment, Put, Rule, TensorPiece, TensorRole
from market.compute.stages.work import Holding, StageWork, read_weights
from market.compute.training.descent import Descent, moments_of
from market.compute.training.plan import WeightLayout

MOMENTS: tuple[Moment, ...] = get_args(Moment)
_ROLES: tuple[TensorRole, ...] = ("value", "gradient", *MOMENTS)


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()


def moment_sizes(rule: Rule, spec: TensorSpec) -> dict[Moment, int]:
    moments = moments_of(rule.optimizer, _layout(spec), 1, 1)
    return {cast(Moment, name): moment.size for name, moment in moments.items()}


class StageTensors:
    """Every tensor is contiguous and has memory of its own, whether it was loaded or computed."""

    def __init__(
        self,
        holding: Holding,
        work: StageWork,
        saved: Arrays,
        read_blob: ReadBlob,
        device: torch.device,
    ) -> None:
        """Remove the stage's tensors from `saved`, and load the others from the first weights."""
        self.specs, self.parameters = holding.specs, len(holding.parameters)
        self._work, self._device = work, device
        self._held: dict[TensorRole, dict[int, Tensor]] = {role: {} for role in _ROLES}
        self.values, self.gradients = self._held["value"], self._held["gradient"]
        for role in _ROLES:
            for index in range(len(self.specs)):
                if (array := saved.pop(f"{role}/{index}", None)) is not None:
                    self._held[role][index] = self.restored(role, index, array)
        self.changed = set(self.values)
        fresh = {
            index: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype))
            for index, spec in enumerate(self.specs)
            if index not in self.changed
        }
        targets = [fresh[n].numpy() if n in fresh else None for n in range(len(self.specs))]
        read_weights(holding, targets, read_blob)
        self.values |= {index: tensor.to(device) for index, tensor in fresh.items()}

    def restored(self, role: TensorRole, index: int, array: Array) -> Tensor:
        found = array.dtype.name, array.shape
        if found != (self.specs[index].dtype, self._shape(role, index, array.size)):
            raise TaskError("the carried state has a tensor of the wrong shape or type")
        return to_tensor(array, self._device)

    def save(self) -> Iterator[tuple[str, Array]]:
        for role, tensors in self._held.items():
            for index in sorted(self.changed if role == "value" else tensors):
                yield f"{role}/{index}", to_array(tensors[index])

    def saved_tensors(self) -> list[Tensor]:
        others = (self._held[role].values() for role in _ROLES if role != "value")
        return [*(self.values[index] for index in self.changed), *chain(*others)]

    def require_trainable(self, indices: Sequence[int]) -> None:
        if indices and not (self._work.training and max(indices) < self.parameters):
            raise TaskError("the call would train a tensor that this job does not train")

    def require_writable(self, buffers: Collection[int]) -> None:
        if buffers and self._work.fixed_buffers:
            raise TaskError("the call would change a buffer that this job keeps fixed")

    def adjust(self, action: Adjust, factors: Array) -> None:
        if (factors.dtype.name, factors.shape) != ("float32", (len(action.scaled),)):
            raise TaskError("the call does not have one factor for each gradient")
        for index in action.dropped:
            self.gradients.pop(index, None)
        for index, factor in zip(action.scaled, factors.tolist(), strict=True):
            gradient = self._find("gradient", index)
            _ = gradient.mul_(factor) if factor else gradient.zero_()

    def measure(self, action: Measure) -> Array:
        gradients = (self._find("gradient", index) for index in action.indices)
        norms = [torch.linalg.vector_norm(each, float(action.order)) for each in gradients]
        return to_array(torch.stack(norms))

    def step(self, rule: Rule) -> None:
        self.require_trainable(rule.indices)
        optimizer = rule.optimizer
        # The others work in the gradient's memory, and `torch.optim` leaves it as it was.
        only_reads = optimizer.name in ("adam", "adamw") and not optimizer.added_decay
        for index in rule.indices:
            gradient, weights = self._find("gradient", index).view(-1), self.values[index].view(-1)
            pieces = [gradient if only_reads else gradient.clone()]
            layout, moments = _layout(self.specs[index]), self._moments(rule, index)
            Descent(optimizer, layout, rule.lr, rule.number, weights, pieces, 1, moments).take()
            self.changed.add(index)

    def get(self, piece: TensorPiece) -> Array:
        return to_array(_stretch(self._find(piece.shelf, piece.index), piece))

    def put(self, action: Put, arrays: Arrays) -> None:
        if list(arrays) != [str(place) for place in range(len(action.pieces))]:
            raise TaskError("the call does not have one array for each piece")
        for piece, array in zip(action.pieces, arrays.values(), strict=True):
            tensors, index = self._held[piece.shelf], piece.index
            shape = self._shape(piece.shelf, index, piece.size)
            if index not in tensors or tensors[index].shape != shape:
                if piece.start:
                    raise TaskError("a new tensor must begin with its first piece")
                tensors[index] = torch.zeros(shape, device=self._device)
            target, given = _stretch(tensors[index], piece), to_tensor(array, self._device)
            if (given.dtype, given.shape) != (target.dtype, target.shape):
                raise TaskError("the call has an array that does not fit its piece")
            _ = target.add_(given) if action.adds else target.copy_(given)
            if piece.shelf == "value":
                self.changed.add(index)

    def _shape(self, role: TensorRole, index: int, size: int) -> tuple[int, ...]:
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

    def _find(self, role: TensorRole, index: int) -> Tensor:
        if index not in self._held[role]:
            raise TaskError(f"the stage has no {role} for tensor {index}")
        return self._held[role][index]

    def _moments(self, rule: Rule, index: int) -> dict[str, Tensor]:
        sizes = moment_sizes(rule, self.specs[index])
        for name in MOMENTS:
            tensors = self._held[name]
            if index in tensors and (rule.number == 1 or len(tensors[index]) != sizes.get(name)):
                del tensors[index]
            if name in sizes and index not in tensors:
                tensors[index] = torch.zeros(sizes[name], device=self._device)
        return {name: self._held[name][index] for name in sizes}


def _layout(spec: TensorSpec) -> WeightLayout:
    return WeightLayout.model_construct(weights=(spec,), buffers=())


def _stretch(tensor: Tensor, piece: TensorPiece) -> Tensor:
    if not piece.start <= piece.stop <= piece.size == tensor.numel():
        raise TaskError("the call names a piece that is not part of its tensor")
    return tensor.view(-1)[piece.start : piece.stop]
