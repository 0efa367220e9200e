"""A node's workers sit in slots: one for each GPU and each CPU thread that the operator allows."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil

from market.base.errors import InputError
from market.base.record import Digest
from market.protocol.arithmetic import INEXACT, class_digest
from market.protocol.auction import class_speed
from market.protocol.kinds import CONTAINER, KINDS, REGISTRY, WASM, program_class
from market.protocol.rigs import Pace, in_parts
from market.protocol.spec import Spec
from node.worker.calls import Formed, Ready
from node.worker.client import Worker, WorkerError, open_worker, plan_launch
from node.worker.containers.client import ContainerWorker, open_container_worker
from node.worker.containers.settings import Containers
from node.worker.profiles import Profile, portable_arithmetic
from node.worker.rig.client import Rig
from node.worker.rig.settings import RigSettings

_PROFILES: tuple[Profile, ...] = ("native", "portable")
_LIBRARIES = ("transformers",)
"""A node advertises each of these that is installed, since some jobs need it."""


class Slot:
    """A slot computes one call at a time. It has a worker for each class, started when needed."""

    def __init__(
        self,
        device: str,
        workers: dict[Profile, Worker],
        offered: Sequence[Profile],
        twin: "Slot | None",
        containers: ContainerWorker | None = None,
    ) -> None:
        """A `twin` on the same device reports the class and speed, so this slot need not start."""
        self.device = device
        self.leases = 0
        self.workers = workers
        self.first = workers[offered[0]]
        self.programs = {program_class(WASM): self.first}
        """These are the workers for batch jobs, by class."""
        kinds = [kind for kind in KINDS if kind != CONTAINER or containers]
        if containers:
            containers.take_turns_with(self.first)
            self.programs[program_class(CONTAINER)] = containers
            kinds += [containers.machine, *[REGISTRY] * bool(containers.settings.registries)]
        self.kinds = (*kinds, *filter(find_spec, _LIBRARIES))
        self._offered = offered
        self._twin = twin or self
        for worker in workers.values():
            worker.take_turns_with(self.first)

    @property
    def memory(self) -> int:
        return self.first.memory or psutil.virtual_memory().total

    async def ready(self) -> Ready:
        return await self._twin.first.ready()

    async def classes(self) -> dict[str, Worker]:
        """Return the worker of each offered class by the class's name, fastest first."""
        return {await self._name(profile): self.workers[profile] for profile in self._offered}

    async def find(self, wanted: Digest) -> Worker | None:
        return _of_class(await self.classes() | self.programs, wanted)

    async def class_in_parts(self, spec: Spec, arithmetic: Digest) -> Digest | None:
        """Return the class to bid instead of `arithmetic`, if a rig gains only in that class."""
        if spec.split and spec.split.is_optional:
            for name, worker in (await self.classes()).items():
                if class_digest(name) == arithmetic and await self._shared_speed(spec, worker):
                    return class_digest(in_parts(name))
        return None

    async def speed_on(self, spec: Spec, arithmetic: Digest) -> int:
        """Return the speed that a bid claims. A rig counts its ranks only if they share the job."""
        worker, speed = await self.find(arithmetic), (await self.ready()).speed
        whole = next((each for each in self.workers.values() if each.in_parts is worker), worker)
        if spec.split and (whole is not worker or not spec.split.is_optional):
            speed = await self._shared_speed(spec, whole) or speed
        return class_speed(speed, whole is self.first)

    @contextmanager
    def bound(self) -> Iterator[None]:
        """Count a lease as computing in this slot until the block ends."""
        self.leases += 1
        try:
            yield
        finally:
            self.leases -= 1

    async def _shared_speed(self, spec: Spec, worker: Worker | None) -> int | None:
        ready, split = await self.ready(), spec.split
        if split and isinstance(worker, Rig) and isinstance(ready, Formed):
            gains = ready.gains(split, worker.settings.min_gain)
            return ready.pace.speed_on(split) if gains else None
        return None

    async def _name(self, profile: Profile) -> str:
        if profile == "portable":
            return str(portable_arithmetic())
        return (await self.ready()).arithmetic


class Workers:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.first = slots[0].first
        """This worker also does whatever gives the same answer in any class, such as merging."""
        self.kinds = slots[0].kinds
        self.memory = slots[0].memory
        """Each slot has this much memory."""
        everyone = [worker for slot in slots for worker in slot.workers.values()]
        self.rigs = [worker for worker in everyone if isinstance(worker, Rig)]
        """There is one rig for each class."""
        self.other = next((each for each in everyone if each is not self.first), None)

    async def pace(self) -> Pace:
        """Return the pace of the first slot, which is the one that a miner lists."""
        ready = await self.first.ready()
        return ready.pace if isinstance(ready, Formed) else Pace(ranks=1, speed=ready.speed)

    async def classes(self, slots: Sequence[Slot] | None = None) -> dict[str, Worker]:
        """Return a worker for each class by name, in the devices' order with the portable last."""
        found: dict[str, Worker] = {}
        for slot in slots or self.slots:
            for name, worker in (await slot.classes()).items():
                found.setdefault(name, worker)
        return dict(sorted(found.items(), key=lambda each: each[0] == portable_arithmetic()))

    async def offered_classes(self, slots: Sequence[Slot] = ()) -> tuple[str, ...]:
        """Return the names of torch's classes, fastest first, and then those of batch jobs."""
        return (*await self.classes(slots), *self.slots[0].programs)

    async def of_class(self, wanted: Digest, slots: Sequence[Slot] | None = None) -> Worker:
        classes = await self.classes(slots) | (slots or self.slots)[0].programs
        if (worker := _of_class(classes, wanted)) is None:
            raise WorkerError(f"the lease's arithmetic is not this node's ({'; '.join(classes)})")
        return worker

    def fitting(self, spec: Spec) -> list[Slot]:
        return [slot for slot in self.slots if spec.fits(slot.device, slot.memory)]

    async def choose(self, wanted: Digest, slots: Sequence[Slot]) -> Slot:
        """Return the least busy slot with the class. Ties go to the first, so others can rest."""
        able = [slot for slot in slots if await slot.find(wanted)]
        return min(able or slots or self.slots, key=lambda slot: slot.leases)

    async def rest(self, seconds: float) -> None:
        """End the processes that have had nothing to do for `seconds`."""
        for slot in self.slots:
            for worker in (*slot.workers.values(), *slot.programs.values()):
                if not slot.leases:
                    await worker.rest(seconds)


def _of_class(classes: dict[str, Worker], wanted: Digest) -> Worker | None:
    for name, worker in classes.items():
        if wanted in (INEXACT, class_digest(name)):
            return worker
        if wanted == class_digest(in_parts(name)):
            return worker.in_parts
    return None


@asynccontextmanager
async def open_workers(
    folder: Path,
    *,
    sandbox: bool,
    eager: bool = True,
    devices: Sequence[str] = ("cpu",),
    memory: int | None = None,
    classes: Sequence[Profile] = _PROFILES,
    containers: Containers | None = None,
    rig: RigSettings | None = None,
) -> AsyncIterator[Workers]:
    """Open a slot for each of `devices`, which may repeat. Each slot gets `memory` bytes."""
    slots: list[Slot] = []
    async with AsyncExitStack() as stack:
        for number, device in enumerate(devices):
            # The portable class computes on the CPU, so GPUs share one thread for it at most.
            has_thread = device == "cpu" or (number == 0 and "cpu" not in devices)
            possible = _PROFILES if has_thread and portable_arithmetic() else _PROFILES[:1]
            if not (offered := [profile for profile in possible if profile in classes]):
                continue
            twin = next((slot for slot in slots if slot.device == device), None)
            workers: dict[Profile, Worker] = {}
            for profile in possible:
                place = folder / f"{profile}-{number}"
                own = device if profile == "native" else "cpu"
                if rig and own == device:
                    workers[profile] = Rig(plan_launch(place, own, memory, profile, sandbox), rig)
                    stack.push_async_callback(workers[profile].stop)
                else:
                    is_eager = eager and twin is None and profile == offered[0]
                    opening = open_worker(
                        place, own, memory, profile=profile, sandbox=sandbox, eager=is_eager
                    )
                    workers[profile] = await stack.enter_async_context(opening)
            engine = None
            if containers:
                engine = await stack.enter_async_context(
                    open_container_worker(folder / f"containers-{number}", containers, memory)
                )
            slots.append(Slot(device, workers, offered, twin, engine))
        if not slots:
            raise InputError('The portable class needs x86-64 with AVX2. Add "native" to classes.')
        yield Workers(slots)
