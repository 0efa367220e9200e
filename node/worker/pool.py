"""A node's workers sit in slots: one for each GPU, and one or more that share the CPU's cores."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
import trio

from market.base.errors import WorkerError
from market.base.record import Digest
from market.protocol.arithmetic import EXACT, INEXACT, class_digest
from market.protocol.kinds import CONTAINER, KINDS, REGISTRY, WASM, program_class
from market.protocol.rigs import Pace, in_parts
from market.protocol.spec import Spec
from node.worker.calls import Formed, Ready
from node.worker.client import Worker, open_worker, plan_launch
from node.worker.containers.client import ContainerWorker, open_container_worker
from node.worker.containers.settings import Containers
from node.worker.cores import Cores, SpareCores
from node.worker.devices import is_cpu
from node.worker.rig.client import Rig
from node.worker.rig.settings import RigSettings

RETRY_SECONDS = 300
"""A device whose worker does not start is left alone for this long, if another one works."""


class Slot:
    """A slot computes one call at a time, in a worker that is started when needed."""

    def __init__(
        self,
        device: str,
        worker: Worker,
        twin: "Slot | None" = None,
        containers: ContainerWorker | None = None,
    ) -> None:
        """A `twin` on the same device reports for this slot too, so that it need not start."""
        self.device = "cpu" if is_cpu(device) else device
        """Others see this name, which does not say which kernels a CPU runs."""
        self.leases = 0
        self.worker = worker
        self.classes = {EXACT: worker, program_class(WASM): worker}
        """This has the worker of each class that the slot offers, by the class's name."""
        kinds = [kind for kind in KINDS if kind != CONTAINER or containers]
        if containers:
            containers.take_turns_with(worker)
            self.classes[program_class(CONTAINER)] = containers
            kinds += [containers.machine, *[REGISTRY] * bool(containers.settings.registries)]
        self.kinds = tuple(kinds)
        self.trouble: str | None = None
        """This says why the device's worker did not start, the last time that it was asked."""
        self._twin = twin or self
        self._gpu_memory: int | None = None
        self._retry_at = 0.0

    @property
    def memory(self) -> int:
        """Return what a task may use. On a GPU, it must fit both there and in the worker."""
        own = self.worker.memory or psutil.virtual_memory().total
        return min(own, self._gpu_memory or own)

    async def ready(self) -> Ready:
        try:
            ready = await self._twin.worker.ready()
        except WorkerError as error:
            self.trouble = f"Nothing can run on {self.device}. {error}"
            self._retry_at = trio.current_time() + RETRY_SECONDS
            raise WorkerError(self.trouble) from None
        self.trouble, self._gpu_memory = None, ready.gpu_memory
        return ready

    async def works(self) -> bool:
        if self.trouble is None or trio.current_time() >= self._retry_at:
            with suppress(WorkerError):
                await self.ready()
        return self.trouble is None

    def find(self, wanted: Digest) -> Worker | None:
        for name, worker in self.classes.items():
            if wanted in (INEXACT, class_digest(name)):
                return worker
            if wanted == class_digest(in_parts(name)):
                return worker.in_parts
        return None

    def of_class(self, wanted: Digest) -> Worker:
        if (worker := self.find(wanted)) is None:
            own = "; ".join(self.classes)
            raise WorkerError(f"the lease's arithmetic is not this node's ({own})")
        return worker

    async def class_in_parts(self, spec: Spec, arithmetic: Digest) -> Digest | None:
        """Return the class to bid instead of `arithmetic`, if a rig gains only in that class."""
        may_cut = spec.split and spec.split.is_optional and arithmetic == class_digest(EXACT)
        return class_digest(in_parts(EXACT)) if may_cut and await self._rig_speed(spec) else None

    async def speed_on(self, spec: Spec, arithmetic: Digest) -> int:
        """Return a lone lease's speed. A rig counts its ranks only if they share the job."""
        ready = await self.ready()
        if spec.traits.is_batch:
            return ready.speed // ready.threads
        is_cut = arithmetic == class_digest(in_parts(EXACT))
        if spec.split and (is_cut or not spec.split.is_optional):
            return await self._rig_speed(spec) or ready.speed
        return ready.speed

    @contextmanager
    def bound(self) -> Iterator[None]:
        """Count a lease as computing in this slot until the block ends."""
        self.leases += 1
        try:
            yield
        finally:
            self.leases -= 1

    async def _rig_speed(self, spec: Spec) -> int | None:
        ready, split = await self.ready(), spec.split
        if split and isinstance(self.worker, Rig) and isinstance(ready, Formed):
            gains = ready.gains(split, self.worker.settings.min_gain)
            return ready.pace.speed_on(split) if gains else None
        return None


class Workers:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.kinds = slots[0].kinds
        self.classes = tuple(slots[0].classes)
        """Every slot offers these arithmetic classes, whatever its device."""
        self.rig = worker if isinstance(worker := slots[0].worker, Rig) else None

    @property
    def first(self) -> Slot:
        """Return the slot that a miner lists, which also takes the calls that no lease makes."""
        return min(self.slots, key=lambda slot: slot.trouble is not None)

    @property
    def memory(self) -> int:
        """Return the memory that a task is sure to get, whichever slot takes it."""
        return min(slot.memory for slot in self.slots if slot is self.first or not slot.trouble)

    @property
    def trouble(self) -> str | None:
        troubles = [slot.trouble for slot in self.slots] + [self.rig.trouble if self.rig else None]
        return " ".join(dict.fromkeys(filter(None, troubles))) or None

    async def working(self) -> list[Slot]:
        """Return the slots whose device has passed the conformance vectors, or say why none has."""
        if len({slot.device for slot in self.slots}) == 1:  # An only device is never left alone.
            for slot in self.slots:
                await slot.ready()
        if slots := [slot for slot in self.slots if await slot.works()]:
            return slots
        raise WorkerError(self.trouble)

    async def pace(self) -> Pace:
        """Return the pace that a new lease would get in the first slot."""
        ready = await self.first.ready()
        pace = ready.pace if isinstance(ready, Formed) else Pace(ranks=1, speed=ready.speed)
        return pace.model_copy(update={"speed": pace.speed // self._sharers(self.first)})

    async def speed_on(self, slot: Slot, spec: Spec, arithmetic: Digest) -> int:
        """Return the speed that a new lease would get, beside those that use the same device."""
        # A batch job's program has one thread, so only the leases in its own slot slow it.
        sharers = slot.leases + 1 if spec.traits.is_batch else self._sharers(slot)
        return await slot.speed_on(spec, arithmetic) // sharers

    async def choose(self, spec: Spec) -> Slot | None:
        """Return the least busy slot that works and suits a job, if there is one."""
        fitting = [slot for slot in await self.working() if spec.fits(slot.device, slot.memory)]
        return self.least_busy(fitting) if fitting else None

    async def assign(self, spec: Spec) -> Slot:
        """Return the slot for a lease that is already open. If none suits, its calls say why."""
        with suppress(WorkerError):
            return await self.choose(spec) or self.least_busy()
        return self.least_busy()

    def least_busy(self, slots: Sequence[Slot] = ()) -> Slot:
        """Choose among `slots`, or among all. Ties go to the first, so that others can rest."""
        return min(slots or self.slots, key=lambda slot: (slot.trouble is not None, slot.leases))

    async def rest(self, seconds: float) -> None:
        """End the processes that have had nothing to do for `seconds`."""
        for slot in self.slots:
            for worker in slot.classes.values():
                if not slot.leases:
                    await worker.rest(seconds)

    def _sharers(self, slot: Slot) -> int:
        return 1 + sum(each.leases for each in self.slots if each.device == slot.device)


@asynccontextmanager
async def open_workers(
    folder: Path,
    *,
    sandbox: bool,
    eager: bool = True,
    devices: Sequence[str] = ("cpu",),
    memory: int | None = None,
    threads: int | None = None,
    containers: Containers | None = None,
    rig: RigSettings | None = None,
) -> AsyncIterator[Workers]:
    """Open a slot for each of `devices`, which may repeat. Each slot gets `memory` bytes.

    The slots on the CPU share `threads` cores, or by default all that are free. A rank has one.
    """
    cores, slots = Cores(threads) if threads else SpareCores(), list[Slot]()
    async with AsyncExitStack() as stack:
        for number, device in enumerate(devices):
            place, first = folder / f"worker-{number}", devices.index(device)
            if rig:
                worker: Worker = Rig(plan_launch(place, device, memory, 1, sandbox), rig)
                stack.push_async_callback(worker.stop)
            else:
                own, is_eager = cores.count if is_cpu(device) else 1, eager and first == number
                opening = open_worker(
                    place, device, memory, threads=own, sandbox=sandbox, eager=is_eager
                )
                worker = await stack.enter_async_context(opening)
                worker.cores = cores if is_cpu(device) else worker.cores
            engine = None
            if containers:
                engine = await stack.enter_async_context(
                    open_container_worker(folder / f"containers-{number}", containers, memory)
                )
            slots.append(Slot(device, worker, slots[first] if first < number else None, engine))
        yield Workers(slots)
