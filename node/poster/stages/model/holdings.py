"""The caller's view of the tensors on the stages: which have changed, and which have gradients.

Replica 0 has the truth. Other replicas' gradients are added to its own before anything reads
them, it alone steps or changes a buffer, and what it writes is copied to the others.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays, vector
from market.compute.stages.calls import Action, Adjust, Measure, Rule, Shelf, Step
from node.poster.stages.model.client import StageClient
from node.poster.stages.model.sources import Source
from node.poster.stages.model.transfers import Item, fetch, fetch_or_recover, in_batches, store

Order = Literal["1", "2", "inf"]
_SAVED_ELEMENTS = 64 << 20


@dataclass
class _Copy:
    """Whoever has it may write to it, through any view. Its digest shows whether they did."""

    array: Array
    digest: bytes
    is_kept: bool = False

    @classmethod
    def of(cls, array: Array) -> "_Copy":
        return cls(array, _digest(array))


class RemoteTensors:
    def __init__(self, source: Source, is_training: bool) -> None:
        self.source, self.is_training = source, is_training
        self.lock = threading.RLock()
        self.fleet: StageClient | None = None
        """None before the first pass is planned, and after closing."""
        self._auditable: StageClient | None = None
        """Kept after closing, for the findings that the caller has not been told of."""
        self.parameters: Mapping[str, Tensor] = {}
        self.version = 0
        """Grows whenever the stages drop the forward passes that await a backward pass."""
        self.steppers: dict[str, object] = {}
        """For each parameter, the optimiser whose moments its stage holds."""
        self._changed: set[str] = set()
        self._unshared: set[str] = set()
        """What replica 0 has written, and the others have not been sent."""
        self._copies: dict[tuple[Shelf, str], _Copy] = {}
        self._holders: dict[str, set[int]] = {}
        """For each parameter that has a gradient, the replicas that hold a part of it."""
        self._dropped: dict[int, set[int]] = defaultdict(set)
        self._factors: dict[str, float] = {}
        self._norms: dict[Order, dict[str, float]] = {}

    def trained(self) -> set[str]:
        names = (name for name, parameter in self.parameters.items() if parameter.requires_grad)
        return set(names) if self.is_training else set()

    def first_value(self, name: str) -> Array:
        copy = self._copies.get(("value", name))
        return self.source.read(name) if copy is None else copy.array

    def attach(self, fleet: StageClient) -> None:
        """`fleet` starts from each tensor's `first_value`."""
        for (shelf, name), copy in self._copies.items():
            if shelf == "value" and (digest := _digest(copy.array)) != copy.digest:
                copy.digest = digest
                self.source.replace(name, copy.array)
        self.fleet = self._auditable = fleet

    def require_audited(self) -> None:
        """Wait for the audit of all that the weights rest on, and raise if any of it was false.

        Call it after fetching what is to be saved, so that the audit covers the fetch as well.
        """
        with self.lock:
            if self._auditable and not self._auditable.has_fixed_buffers:
                if self.fleet:
                    self.fleet.pipeline.wait_for_audits()
                self._auditable.raise_new_false_calls()

    def detach(self) -> None:
        """Bring home what has changed, so that it can still be saved."""
        with self.lock:
            try:
                for name, array in self.values(sorted(self._changed)):
                    self.source.replace(name, array)
                    self._changed.discard(name)
            finally:
                self.fleet = None
                self._holders.clear()

    def copy(self, shelf: Shelf, name: str, *, keep: bool = False) -> Tensor:
        """What is written to it reaches the stage before its next pass or step.

        Unless it is to `keep`, it then becomes an ordinary tensor.
        """
        with self.lock:
            if (shelf, name) not in self._copies:
                self.copy_all(shelf, [name])
            self._copies[shelf, name].is_kept |= keep
            return torch.from_numpy(self._copies[shelf, name].array)

    def copy_all(self, shelf: Shelf, names: Iterable[str]) -> None:
        with self.lock:
            names = [name for name in names if (shelf, name) not in self._copies]
            if shelf == "value":
                arrays = [array for _, array in self.values(names)]
            else:
                if missing := [name for name in names if name not in self._holders]:
                    raise InputError(f"The gradient of {missing[0]} has been cleared since.")
                arrays = fetch(self._gather(), self._items(shelf, names)) if names else []
            self._copies |= {(shelf, n): _Copy.of(a) for n, a in zip(names, arrays, strict=True)}

    def values(self, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
        """New arrays, a few at a time. Those that never changed cost nothing."""
        for batch in in_batches(self._items("value", names), _SAVED_ELEMENTS):
            with self.lock:
                asked = [
                    item
                    for item in batch
                    if item.spec.name in self._changed
                    and ("value", item.spec.name) not in self._copies
                ]
                arrays = fetch_or_recover(self.hired(), asked) if asked else []
                found = {
                    i.spec.name: a for i, a in zip(asked, arrays, strict=True) if a is not None
                }
                for name in (item.spec.name for item in batch if item.spec.name not in found):
                    copy = self._copies.get(("value", name))
                    found[name] = copy.array.copy() if copy else self.source.read(name)
            yield from ((item.spec.name, found.pop(item.spec.name)) for item in batch)

    def assign(self, shelf: Shelf, name: str, tensor: Tensor) -> None:
        """As a write to its `copy`, but the old value is not fetched."""
        spec = self.source.specs[name]
        with self.lock:
            new = _Copy(np.empty(spec.shape, spec.dtype), b"")
            torch.from_numpy(self._copies.setdefault((shelf, name), new).array).copy_(
                tensor.detach()
            )
            if shelf == "gradient":
                self._drop_gradient(name)
                self._holders[name] = set()
                self._copies[shelf, name].digest = b""

    def synchronise(self) -> None:
        """Send the stages what was done here since the last pass or step."""
        with self.lock:
            fleet = self.hired()
            self._adjust()
            for shelf in ("value", "gradient"):
                self._send_copies(fleet, shelf)
            self._share_written()

    def hired(self) -> StageClient:
        if self.fleet is None:
            raise InputError("The model has no miners: it is closed, or has not yet been called.")
        return self.fleet

    def note_written(self, names: Iterable[str]) -> None:
        for name in names:
            self._changed.add(name)
            self._unshared.add(name)
            self._copies.pop(("value", name), None)

    def note_gradients(self, shard: int, indices: Iterable[int]) -> None:
        replica, stage = divmod(shard, self.hired().stages)
        specs = self.hired().holdings[stage].specs
        for index in indices:
            self._holders.setdefault(specs[index].name, set()).add(replica)
        self._norms.clear()

    def has_gradient(self, name: str) -> bool:
        return name in self._holders

    def clear_gradient(self, name: str) -> None:
        with self.lock:
            self._copies.pop(("gradient", name), None)
            self._drop_gradient(name)

    def scale_gradient(self, name: str, factor: float) -> None:
        with self.lock:
            if ("gradient", name) in self._copies or name not in self._holders:
                gradient = self.copy("gradient", name)
                _ = gradient.mul_(factor) if factor else gradient.zero_()
                return
            self._factors[name] = self._factors.get(name, 1) * factor if factor else 0
            self._norms.clear()

    def gradient_norm(self, name: str, order: Order) -> Tensor:
        """The stages measure all gradients at once, since clipping asks for each in turn."""
        with self.lock:
            if ("gradient", name) in self._copies or name not in self._holders:
                norm: Tensor = torch.linalg.vector_norm(self.copy("gradient", name), float(order))
                return norm
            if name not in self._norms.get(order, ()):
                self._norms[order] = self._measure(order)
            return torch.tensor(self._norms[order][name], dtype=torch.float32)

    def step(self, rules: Mapping[Rule, Sequence[str]], label: str) -> None:
        """Applies each rule to its parameters."""
        with self.lock:
            self.synchronise()
            fleet, stages = self._gather(), defaultdict(list)
            for rule, names in rules.items():
                for stage, indices in self._by_stage(names).items():
                    stages[stage].append(rule.model_copy(update={"indices": tuple(indices)}))
            self.version += 1
            self.note_written(name for names in rules.values() for name in names)
            fleet.ask(((s, Step(rules=tuple(each)), {}) for s, each in stages.items()), label)
            self._share_written()

    def _share_written(self) -> None:
        fleet = self.hired()
        if fleet.replicas > 1:
            for batch in in_batches(self._items("value", sorted(self._unshared))):
                store(fleet, batch, fetch(fleet, batch), range(1, fleet.replicas))
        self._unshared.clear()

    def _send_copies(self, fleet: StageClient, shelf: Shelf) -> None:
        copies = {name: copy for (each, name), copy in self._copies.items() if each == shelf}
        digests = {name: _digest(copy.array) for name, copy in copies.items()}
        names = [name for name, copy in copies.items() if digests[name] != copy.digest]
        if built := [name for name in names if name not in fleet.places]:
            del self._copies[shelf, built[0]]
            raise InputError(
                f"{built[0]} was changed, and miners build it from the model's config. The change "
                "is undone. Make it with config={...}, or before the model is distributed."
            )
        free = () if fleet.has_fixed_buffers else self.source.buffers
        if not self.is_training and (fixed := set(names).difference(free)):
            for name in fixed:
                del self._copies[shelf, name]
            raise InputError(
                f"{min(fixed)} was changed, and the miners were hired with training=False. "
                "The change is undone. Pass training=True, or load the weights beforehand."
            )
        if names and shelf == "value":
            self.version += 1
            self._changed.update(names)
        elif names:
            self._holders |= {name: {0} for name in names}
            self._norms.clear()
        replicas = range(fleet.replicas if shelf == "value" else 1)
        store(fleet, self._items(shelf, names), [copies[name].array for name in names], replicas)
        for name, copy in copies.items():
            copy.digest = digests[name]
            if not copy.is_kept:
                del self._copies[shelf, name]

    def _drop_gradient(self, name: str) -> None:
        self._factors.pop(name, None)
        for replica in self._holders.pop(name, ()):
            stage, index = self.hired().places[name]
            self._dropped[replica * self.hired().stages + stage].add(index)

    def _adjust(self) -> None:
        fleet, factors = self.hired(), defaultdict[int, dict[int, float]](dict)
        for name, factor in self._factors.items():
            stage, index = fleet.places[name]
            for replica in self._holders[name] if factor != 1 else ():
                factors[replica * fleet.stages + stage][index] = factor
        actions: list[tuple[int, Action, Arrays]] = [
            (
                shard,
                Adjust(dropped=tuple(sorted(self._dropped[shard])), scaled=tuple(factors[shard])),
                {"factors": np.array(list(factors[shard].values()), np.float32)},
            )
            for shard in sorted(factors.keys() | self._dropped.keys())
        ]
        self._factors.clear()
        self._dropped.clear()
        fleet.ask(actions, "gradients")

    def _gather(self) -> StageClient:
        fleet = self.hired()
        self._adjust()
        for replica in range(1, fleet.replicas):
            names = sorted(name for name, holders in self._holders.items() if replica in holders)
            for batch in in_batches(self._items("gradient", names)):
                store(fleet, batch, fetch(fleet, batch, replica), adds=True)
                for name in (item.spec.name for item in batch):
                    self._holders[name] = self._holders[name] - {replica} | {0}
                    stage, index = fleet.places[name]
                    self._dropped[replica * fleet.stages + stage].add(index)
        return fleet

    def _measure(self, order: Order) -> dict[str, float]:
        fleet, norms = self._gather(), dict[str, float]()
        stages = self._by_stage(name for name, holders in self._holders.items() if holders)
        sent = {
            stage: fleet.send(stage, Measure(indices=tuple(indices), order=order), "gradients")
            for stage, indices in stages.items()
        }
        for stage, future in sent.items():
            found = fleet.receive(stage, future, [vector("norms", len(stages[stage]))])[1]["norms"]
            specs = fleet.holdings[stage].specs
            norms |= {specs[i].name: n for i, n in zip(stages[stage], found.tolist(), strict=True)}
        return norms

    def _by_stage(self, names: Iterable[str]) -> dict[int, list[int]]:
        stages = defaultdict(list)
        for stage, index in sorted(self.hired().places[name] for name in names):
            stages[stage].append(index)
        return stages

    def _items(self, shelf: Shelf, names: Iterable[str]) -> list[Item]:
        return [Item(shelf, self.source.specs[name]) for name in names]


def _digest(array: Array) -> bytes:
    return blake3(array.reshape(-1).view(np.uint8).data).digest()
