"""The caller's view of the tensors on the stages: which have changed, and which have gradients.

Replica 0 is the master. Other replicas' gradients are added to its own before anything reads
them, it alone steps or changes a buffer, and what it writes is copied to the others.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from market.base.errors import InputError
from market.compute.program.tensors import Array, Arrays, vector
from market.compute.stages.calls import Adjust, Measure, Order, Rule, Step, TensorRole
from node.poster.stages.interface import Marketplace
from node.poster.stages.model.client import ModelSplit, StageClient
from node.poster.stages.model.sources import ModelSource
from node.poster.stages.model.transfers import TensorRef, fetch, fetch_or_recover, in_batches, store

_SAVED_ELEMENTS = 64 << 20


@dataclass
class _Copy:
    """A local copy, which its user may write to through any view. Its digest shows if they did."""

    array: Array
    digest: bytes
    is_kept: bool = False


class RemoteTensors:
    def __init__(self, source: ModelSource, is_training: bool) -> None:
        self.source, self.is_training = source, is_training
        self.lock = threading.RLock()
        self.client: StageClient | None = None
        """This is None before the first pass is planned, and after closing."""
        self._auditable: StageClient | None = None
        """The client is kept here after closing, for findings that the caller has not yet seen."""
        self.parameters: Mapping[str, Tensor] = {}
        self.version = 0
        """This grows whenever the stages drop the forward passes that await a backward pass."""
        self.steppers: dict[str, object] = {}
        """For each parameter, the optimiser whose moments its stage holds."""
        self._changed: set[str] = set()
        self._unshared: set[str] = set()
        """The tensors that replica 0 has written and the other replicas have not been sent."""
        self._copies: dict[tuple[TensorRole, str], _Copy] = {}
        self._holders: dict[str, set[int]] = {}
        """For each parameter that has a gradient, the replicas that hold a part of it."""
        self._dropped: dict[int, set[int]] = defaultdict(set)
        self._factors: dict[str, float] = {}
        self._norms: dict[Order, dict[str, float]] = {}

    def trained(self) -> set[str]:
        names = (name for name, parameter in self.parameters.items() if parameter.requires_grad)
        return set(names) if self.is_training else set()

    def hire(self, market: Marketplace, split: ModelSplit) -> StageClient:
        """Hire the stages, and give them each tensor with what the caller has written to it."""

        def read(name: str) -> Array:
            copy = self._copies.get(("value", name))
            return self.source.read(name) if copy is None else copy.array

        client = StageClient(market, self.source, split, read, self.is_training)
        for (role, name), copy in self._copies.items():
            if role == "value" and (digest := _digest(copy.array)) != copy.digest:
                copy.digest = digest
                self.source.replace(name, copy.array)
        self.client = self._auditable = client
        return client

    def require_audited(self) -> None:
        """Wait for the audit of all that the weights rest on, and raise if any of it was false.

        Call it after fetching what is to be saved, so that the audit covers the fetch as well.
        """
        with self.lock:
            if self._auditable and not self._auditable.has_fixed_buffers:
                if self.client:
                    self.client.pipeline.wait_for_audits()
                self._auditable.raise_new_false_calls()

    def detach(self) -> None:
        """Fetch the tensors that have changed, so that they can still be saved."""
        with self.lock:
            try:
                for name, array in self.values(sorted(self._changed)):
                    self.source.replace(name, array)
                    self._changed.discard(name)
            finally:
                self.client = None
                self._holders.clear()

    def copy(self, role: TensorRole, name: str, *, keep: bool = False) -> Tensor:
        """Return a local copy. Writes to it reach the stage before the next pass or step.

        Without `keep`, it then becomes an ordinary tensor.
        """
        with self.lock:
            self.copy_all(role, [name])
            self._copies[role, name].is_kept |= keep
            return torch.from_numpy(self._copies[role, name].array)

    def copy_all(self, role: TensorRole, names: Iterable[str]) -> None:
        with self.lock:
            names = [name for name in names if (role, name) not in self._copies]
            if role == "value":
                arrays = [array for _, array in self.values(names)]
            else:
                if missing := [name for name in names if name not in self._holders]:
                    raise InputError(f"The gradient of {missing[0]} has been cleared since.")
                arrays = fetch(self._gather(), self._items(role, names)) if names else []
            for name, array in zip(names, arrays, strict=True):
                self._copies[role, name] = _Copy(array, _digest(array))

    def values(self, names: Iterable[str]) -> Iterator[tuple[str, Array]]:
        """Yield a new array for each name, a few at a time. Only changed tensors are fetched."""
        for batch in in_batches(self._items("value", names), _SAVED_ELEMENTS):
            with self.lock:
                names = [item.spec.name for item in batch]
                changed = (name for name in names if name in self._changed)
                stale = [name for name in changed if ("value", name) not in self._copies]
                items = self._items("value", stale)
                arrays = fetch_or_recover(self.hired(), items) if items else []
                found = {n: a for n, a in zip(stale, arrays, strict=True) if a is not None}
                for name in (name for name in names if name not in found):
                    copy = self._copies.get(("value", name))
                    found[name] = copy.array.copy() if copy else self.source.read(name)
            yield from ((name, found.pop(name)) for name in names)

    def assign(self, role: TensorRole, name: str, tensor: Tensor) -> None:
        """Overwrite a tensor as a write to its `copy` would, without fetching the old value."""
        spec = self.source.specs[name]
        with self.lock:
            new = _Copy(np.empty(spec.shape, spec.dtype), b"")
            copy = self._copies.setdefault((role, name), new)
            torch.from_numpy(copy.array).copy_(tensor.detach())
            if role == "gradient":
                self._drop_gradient(name)
                self._holders[name] = set()
                copy.digest = b""

    def synchronise(self) -> None:
        """Send the stages what was done here since the last pass or step."""
        with self.lock:
            client = self.hired()
            self._adjust()
            for role in ("value", "gradient"):
                self._send_copies(client, role)
            self._share_written()

    def hired(self) -> StageClient:
        if self.client is None:
            raise InputError("The model has no miners: it is closed, or has not yet been called.")
        return self.client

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
        """Apply each update rule to its parameters."""
        with self.lock:
            self.synchronise()
            client, stages = self._gather(), defaultdict(list)
            for rule, names in rules.items():
                for stage, indices in self._by_stage(names).items():
                    stages[stage].append(rule.model_copy(update={"indices": tuple(indices)}))
            self.version += 1
            self.note_written(name for names in rules.values() for name in names)
            client.ask(((s, Step(rules=tuple(each)), {}) for s, each in stages.items()), label)
            self._share_written()

    def _share_written(self) -> None:
        client = self.hired()
        if client.replicas > 1:
            for batch in in_batches(self._items("value", sorted(self._unshared))):
                store(client, batch, fetch(client, batch), range(1, client.replicas))
        self._unshared.clear()

    def _send_copies(self, client: StageClient, role: TensorRole) -> None:
        copies = {name: copy for (each, name), copy in self._copies.items() if each == role}
        digests = {name: _digest(copy.array) for name, copy in copies.items()}
        names = [name for name, copy in copies.items() if digests[name] != copy.digest]
        if built := [name for name in names if name not in client.places]:
            del self._copies[role, built[0]]
            raise InputError(
                f"{built[0]} was changed, and miners build it from the model's config. The change "
                "is undone. Make it with config={...}, or before the model is distributed."
            )
        free = () if client.has_fixed_buffers else self.source.buffers
        if not self.is_training and (fixed := set(names).difference(free)):
            for name in fixed:
                del self._copies[role, name]
            raise InputError(
                f"{min(fixed)} was changed, and the miners were hired with training=False. "
                "The change is undone. Pass training=True, or load the weights beforehand."
            )
        if names and role == "value":
            self.version += 1
            self._changed.update(names)
        elif names:
            self._holders |= {name: {0} for name in names}
            self._norms.clear()
        replicas = range(client.replicas if role == "value" else 1)
        store(client, self._items(role, names), [copies[name].array for name in names], replicas)
        for name, copy in copies.items():
            copy.digest = digests[name]
            if not copy.is_kept:
                del self._copies[role, name]

    def _drop_gradient(self, name: str) -> None:
        self._factors.pop(name, None)
        for replica in self._holders.pop(name, ()):
            stage, index = self.hired().places[name]
            self._dropped[self.hired().shard(stage, replica)].add(index)

    def _adjust(self) -> None:
        client, factors = self.hired(), defaultdict[int, dict[int, float]](dict)
        for name, factor in self._factors.items():
            stage, index = client.places[name]
            for replica in self._holders[name] if factor != 1 else ():
                factors[client.shard(stage, replica)][index] = factor
        actions = []
        for shard in sorted(factors.keys() | self._dropped.keys()):
            dropped, scaled = tuple(sorted(self._dropped[shard])), factors[shard]
            arrays: Arrays = {"factors": np.array(list(scaled.values()), np.float32)}
            actions.append((shard, Adjust(dropped=dropped, scaled=tuple(scaled)), arrays))
        self._factors.clear()
        self._dropped.clear()
        client.ask(actions, "gradients")

    def _gather(self) -> StageClient:
        client = self.hired()
        self._adjust()
        for replica in range(1, client.replicas):
            names = sorted(name for name, holders in self._holders.items() if replica in holders)
            for batch in in_batches(self._items("gradient", names)):
                store(client, batch, fetch(client, batch, replica), adds=True)
                for name in (item.spec.name for item in batch):
                    self._holders[name] = self._holders[name] - {replica} | {0}
                    stage, index = client.places[name]
                    self._dropped[client.shard(stage, replica)].add(index)
        return client

    def _measure(self, order: Order) -> dict[str, float]:
        client, norms = self._gather(), dict[str, float]()
        stages = self._by_stage(name for name, holders in self._holders.items() if holders)
        sent = {
            stage: client.send(stage, Measure(indices=tuple(indices), order=order), "gradients")
            for stage, indices in stages.items()
        }
        for stage, future in sent.items():
            found = client.receive(stage, future, [vector("norms", len(stages[stage]))])[1]["norms"]
            specs = client.holdings[stage].specs
            norms |= {specs[i].name: n for i, n in zip(stages[stage], found.tolist(), strict=True)}
        return norms

    def _by_stage(self, names: Iterable[str]) -> dict[int, list[int]]:
        stages = defaultdict(list)
        for stage, index in sorted(self.hired().places[name] for name in names):
            stages[stage].append(index)
        return stages

    def _items(self, role: TensorRole, names: Iterable[str]) -> list[TensorRef]:
        return [TensorRef(role, self.source.specs[name]) for name in names]


def _digest(array: Array) -> bytes:
    return blake3(array.reshape(-1).view(np.uint8).data).digest()
