"""A job's computer calls the node's workers, after it fetches or derives the blobs they read."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import trio

from market.base.errors import PeerError, TaskError, TensorbidError, WorkerError
from market.base.record import Digest
from market.protocol.bound import Findings
from market.protocol.messages import FRESH_STATE
from market.protocol.pricing import most_upgraded_effort
from market.protocol.screens import PeerSizes
from market.protocol.task import UPGRADE, Computed, Recipe, Step, Task
from market.protocol.wire import Probed
from node.blobs.job_blobs import JobBlobs, Purpose
from node.net.host import Contact
from node.system.waiting import Signal, blocking
from node.worker import calls
from node.worker.client import Worker
from node.worker.process import Product

_KEPT_DERIVED = 3


class JobComputer:
    """Blobs that a recipe made are a cache: only the latest are kept, and others are made again."""

    def __init__(self, blobs: JobBlobs, worker: Worker) -> None:
        """`worker` takes the calls that give the same bits in any class, such as a merge."""
        self.blobs = blobs
        self.peer_sizes = PeerSizes()
        self.memory: int | None = None
        """A miner limits each call to this many bytes, so that its committee can replay it."""
        self._spec = blobs.spec
        self._store = blobs.store
        self._worker = worker
        self._derived: deque[Digest] = deque()
        # Hold this from making a blob until it is used or pinned, so that it is not evicted first.
        self._deriving = trio.StrictFIFOLock()
        self._pinned: Counter[Digest] = Counter()
        self._probed: dict[Worker, Probed] = {}
        self._overtime = 0.0
        self._takes_shortcuts = True
        self._signal = Signal()

    async def attend(
        self,
        worker: Worker,
        action: calls.Live,
        blobs: Iterable[Digest],
        message: bytes | None = None,
    ) -> Product:
        return await self._call(action, blobs, worker, message=message)

    async def run(
        self,
        worker: Worker,
        task: Task,
        state: Digest,
        sources: Sequence[Contact],
        purpose: Purpose,
    ) -> Computed:
        """Fetch a task's inputs and compute it."""
        carried = None if state == FRESH_STATE else state
        async with self._holding_inputs(task, sources, purpose):
            if not self.blobs.are_in_limit(*task.inputs):
                raise TaskError("an input of the task is over the job's limit for a blob")
            inputs = (*task.inputs, carried) if carried else task.inputs
            if UPGRADE in task.parameters:
                await self._check_effort(worker, task, most_upgraded_effort(self._spec))
            run = calls.Run(task=task, state=carried, takes_shortcuts=self._takes_shortcuts)
            with self._learning_from_failure(purpose) as extra:
                computed = (await self._call(run, inputs, worker, extra)).computed
        if not self.blobs.are_in_limit(computed.output):
            raise TaskError("the task's output is over the job's limit for a blob")
        return computed

    async def anticipate(self, worker: Worker, task: Task, state: Digest) -> None:
        """Have the worker begin the task after `task`. If that fails, the task itself will tell."""
        held = [blob for blob in (*task.inputs, *task.upcoming, state) if blob in self._store]
        with suppress(TensorbidError):
            await self._call(calls.Anticipate(task=task, state=state), held, worker)

    async def prefetch(self, task: Task, sources: Sequence[Contact]) -> None:
        """Fetch the blobs of upcoming tasks, once `task` has all of its own."""
        await self._signal.until(lambda: all(blob in self._store for blob in task.inputs))
        with suppress(TensorbidError):
            await self.blobs.fetch_all(task.upcoming, sources, "data")

    async def probe(self, worker: Worker, sources: Sequence[Contact], purpose: Purpose) -> Probed:
        """Fetch the job's inputs, run its probe, and check the effort that its spec states."""
        await self.blobs.fetch_inputs(sources)
        if worker not in self._probed:
            probe = self._spec.probe
            output, state, _ = await self.run(worker, probe, FRESH_STATE, sources, purpose)
            await self._check_effort(self._worker, probe, self._spec.effort)
            self._probed[worker] = Probed(output=output, state=state)
        return self._probed[worker]

    async def screen(self, output: Digest) -> tuple[float, ...]:
        return tuple((await self._call(calls.Screen(output=output), [output])).numbers.values())

    async def harm(self, task: Task, output: Digest, sources: Sequence[Contact]) -> float:
        """Measure an output's harm on the probe's data. Only the task's first input is needed."""
        started_from = task.model_copy(update={"inputs": task.inputs[:1]})
        await self.blobs.fetch_all(self._spec.probe.inputs, sources, "audits")
        async with self._holding_inputs(started_from, sources, "audits"):
            inputs = (output, *started_from.inputs, *self._spec.probe.inputs)
            measure = calls.MeasureHarm(task=task, output=output)
            return (await self._call(measure, inputs)).numbers["harm"]

    async def distance(self, output: Digest, reference: Digest) -> float:
        compare = calls.Compare(output=output, reference=reference)
        return (await self._call(compare, (output, reference))).numbers["distance"]

    async def extend(self, base: Digest, step: Step) -> Recipe:
        """Apply a step whose parts are in the store, and return the result's recipe."""
        async with self._deriving:
            await self._restore(base)
            recipe = Recipe(target=await self._apply(base, (step,)), base=base, step=step)
            if recipe.target not in (base, *self._derived):
                self.blobs.learn([recipe])
                self._cache(recipe.target)
        return recipe

    async def pool(self, step: Step) -> Digest:
        """Combine a step's parts, which are in the store, into one that is flushed to disk."""
        part = (await self._call(calls.Pool(step=step), step.parts)).blobs["part"]
        await blocking(self._store.flush, part)
        return part

    async def review(self, action: calls.Review, seconds: float) -> Findings:
        """Review a round's updates, which may take `seconds` longer than a task."""
        inputs = {*action.updates, *(blob for task in action.tasks for blob in task.inputs)}
        with self._pinning(inputs):
            async with self._deriving:
                for blob in reversed(action.tasks[0].inputs):
                    await self._restore(blob)
                findings = (await self._call(action, inputs, extra=seconds)).findings
        if findings is None:
            raise WorkerError("the worker left out a review's findings")
        return findings

    async def evaluate(
        self, action: calls.Evaluate, private: Iterable[Digest], seconds: float
    ) -> Product:
        """Score or export a checkpoint, which may take `seconds` longer than a task."""
        async with self._deriving:
            await self._restore(action.checkpoint)
            return await self._call(action, (action.checkpoint, *private), extra=seconds)

    async def restore(self, blob: Digest) -> None:
        """Make sure that `blob` is in the store, without asking any peer."""
        if blob not in self._store:
            async with self._deriving:
                await self._restore(blob)

    async def _check_effort(self, worker: Worker, task: Task, most: int) -> None:
        inputs = task.inputs if UPGRADE in task.parameters else ()
        effort = (await self._call(calls.Measure(task=task), inputs, worker)).numbers["effort"]
        if effort > most:
            raise TaskError(f"a unit takes {effort} operations, not {self._spec.effort}")

    @contextmanager
    def _learning_from_failure(self, purpose: Purpose) -> Iterator[float]:
        """Yield the extra seconds that a task may take. A replay that times out doubles the limit.

        A poster can state a task time that its miner meets and its verifiers do not. After any
        other failure, calls are replayed one by one, which takes no more memory than the miner had.
        """
        extra, start = self._overtime if purpose == "audits" else 0, trio.current_time()
        try:
            yield extra
        except WorkerError:
            if trio.current_time() - start >= (allowed := self._spec.quiet_seconds + extra):
                self._overtime = extra + allowed
            else:
                self._takes_shortcuts = False
            raise

    @asynccontextmanager
    async def _holding_inputs(
        self, task: Task, sources: Sequence[Contact], purpose: Purpose
    ) -> AsyncIterator[None]:
        self.blobs.remember(task)
        without_recipe = (blob for blob in task.inputs if blob not in self.blobs.recipes)
        await self.blobs.fetch_all(without_recipe, sources, purpose)
        with self._pinning(task.inputs):
            async with self._deriving:
                for blob in reversed(task.inputs):  # The first may follow from a later one.
                    if not await self._derive(blob, sources):
                        await self.blobs.fetch_input(blob, sources, purpose)
            self._signal.notify()
            yield

    @contextmanager
    def _pinning(self, blobs: Iterable[Digest]) -> Iterator[None]:
        """Keep these blobs from eviction, also by each other while they are being made."""
        self._pinned += (pins := Counter(blobs))
        try:
            yield
        finally:
            self._pinned -= pins

    async def _restore(self, blob: Digest) -> None:
        if not await self._derive(blob, ()):
            raise PeerError(f"blob {blob[:10]} is not here")

    async def _derive(self, blob: Digest, sources: Sequence[Contact]) -> bool:
        """Apply recipes to a blob that is in the store, and return whether that gives `blob`."""
        steps: list[Step] = []
        base = blob
        while base not in self._store:
            if base not in self.blobs.recipes or len(steps) > len(self.blobs.recipes):
                return False
            steps.append(self.blobs.recipes[base].step)
            base = self.blobs.recipes[base].base
        if not steps:
            return True
        try:
            # Only the poster may have the parts, and it must not be able to stall an audit.
            with trio.fail_after(self._spec.quiet_seconds):
                parts = (part for step in steps for part in step.parts)
                await self.blobs.fetch_all(parts, sources, "updates")
            if await self._apply(base, tuple(reversed(steps))) != blob:
                return False
        except (PeerError, TaskError, trio.TooSlowError):
            return False
        self._cache(blob)
        return True

    async def _apply(self, base: Digest, steps: tuple[Step, ...]) -> Digest:
        inputs = [base, *(part for step in steps for part in step.parts)]
        return (await self._call(calls.Derive(base=base, steps=steps), inputs)).blobs["target"]

    def _cache(self, blob: Digest) -> None:
        """Cache a blob that its own recipe has made. No other could be made again if evicted."""
        self._derived.append(blob)
        for old in list(self._derived)[:-_KEPT_DERIVED]:
            if old not in self._pinned:
                self._derived.remove(old)
                self._store.discard(old)

    async def _call(
        self,
        action: calls.Action,
        inputs: Iterable[Digest],
        worker: Worker | None = None,
        extra: float = 0,
        message: bytes | None = None,
    ) -> Product:
        spec, poster = self._spec, self.blobs.posting.terms.poster
        call = calls.WorkerCall(
            kind=spec.kind, work=spec.work, action=action, poster=poster, memory=self.memory
        )
        blobs = (self._spec.work, *self._spec.inputs, *inputs)
        # A verifier's replay must not time out where the miner's run only just did not.
        seconds = self._spec.quiet_seconds + extra
        return await (worker or self._worker).call(call, self._store, blobs, seconds, message)
