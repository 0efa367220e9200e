"""One job's blobs on one node, and the computing that is done on them."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Literal

import trio

from market.blobs import digest_of
from market.errors import PeerError, TaskError, TensorbidError, WorkerError
from market.lease import Delivery
from market.messages import FRESH_STATE
from market.record import Digest
from market.runs import LIVE_KINDS, own_inputs, stage_blobs
from market.screens import PeerSizes
from market.spec import Posting
from market.task import Recipe, Step, Task
from node.access import BlobAccess
from node.cache import BlobCache
from node.net.host import Contact
from node.net.peers import Peers
from node.net.transfer import fetch_blob
from node.net.wire import BlobName, Probed, Traffic
from node.store import BlobStore
from node.turns import Turns
from node.waiting import Signal, blocking, every
from node.worker.calls import (
    Action,
    Call,
    Compare,
    Derive,
    Evaluate,
    Live,
    Measure,
    Pool,
    Run,
    Screen,
    Trial,
)
from node.worker.client import Product, Worker

Purpose = Literal["data", "updates", "audits"]
_KEPT_DERIVED = 3
_PARALLEL_FETCHES = 4


class Workspace:
    """Blobs that a recipe made are a cache: only the latest are kept, and others are made again."""

    def __init__(
        self,
        job: Digest,
        posting: Posting,
        store: BlobStore,
        worker: Worker,
        peers: Peers,
        cache: BlobCache | None,
        other_holders: Callable[[], Awaitable[list[Contact]]],
    ) -> None:
        """`other_holders` looks up who else has the job's blobs."""
        self.job = job
        self.posting = posting
        self.spec = posting.spec
        self.store = store
        self.traffic = Traffic()
        self.peer_sizes = PeerSizes()
        self.hidden: frozenset[Digest] = frozenset()
        """Never served, even to the job's parties."""
        self.access = BlobAccess(posting)
        self.memory: int | None = None
        """On a miner, the most bytes that a call may use, so that its committee can replay it."""
        self._other_holders = other_holders
        self._worker = worker
        self._peers = peers
        self._input_cache = cache
        self._recipes: dict[Digest, Recipe] = {}
        self._derived: deque[Digest] = deque()
        self._fetching: dict[Digest, trio.Lock] = {}
        self._fetchers = trio.Semaphore(_PARALLEL_FETCHES)
        # Held from making a blob until it is used or pinned, so that it is not evicted in between.
        self._deriving = trio.StrictFIFOLock()
        self._pinned: Counter[Digest] = Counter()
        self._probed: dict[Worker, Probed] = {}
        self._overtime = 0.0
        self._turns = Turns(self.spec.quiet_seconds)
        self._signal = Signal()
        self._inputs = {self.spec.work, *self.spec.inputs}
        self._lasting = set(self.spec.inputs)
        """Those that the poster's later jobs may well read too."""
        self._logs: set[Digest] = set()
        """Of the runs of calls that are remembered."""
        self._holders: Counter[Digest] = Counter()

    def learn(self, recipes: Iterable[Recipe]) -> None:
        """The first recipe for a blob stands, so that what was made once can be made again."""
        for recipe in recipes:
            self._recipes.setdefault(recipe.target, recipe)

    def remember(self, task: Task) -> None:
        """Keep what a task reads until the job is over, even if that is also a carried state.

        A live job may have no end of leases, so a run's own inputs are kept only until `forget`.
        """
        self.learn(task.recipes)
        if self.spec.kind not in LIVE_KINDS or not task.inputs:
            self._inputs.update(task.inputs, *((r.base, *r.step.parts) for r in task.recipes))
        elif task.inputs[0] not in self._logs:
            self._logs.add(task.inputs[0])
            self._holders.update(own_inputs(task))
            self.keep(stage_blobs(task))

    def forget(self, deliveries: Iterable[Delivery]) -> None:
        """Those of a lease that is closed."""
        for delivery in deliveries:
            task, output = delivery.order.task, delivery.result.message.output
            if task.inputs and task.inputs[0] in self._logs:
                self._logs.remove(task.inputs[0])
                self.hold(output)
                for blob in (*own_inputs(task), output):
                    self.let_go(blob)

    def keep(self, blobs: Sequence[Digest]) -> None:
        """A stage's, until the job is over and then in the cache."""
        self._inputs.update(blobs)
        self._lasting.update(blobs)

    def hold(self, state: Digest) -> None:
        """Carried states are large, so each goes once every lease that holds it has let go."""
        self._holders[state] += 1

    def let_go(self, state: Digest) -> None:
        self._holders[state] -= 1
        if self._holders[state] <= 0:
            del self._holders[state]
            if state not in self._inputs:
                self.access.shared.discard(state)
                self.store.discard(state)

    async def fetch(self, blob: Digest, sources: Sequence[Contact], purpose: Purpose) -> None:
        """Ask `sources` alone, since the digest of a result is a secret until it is paid for."""
        if blob not in self.store:
            async with self._alone_with(blob):
                if blob not in self.store:
                    await self._obtain(blob, sources, purpose)

    async def fetch_inputs(self, sources: Sequence[Contact]) -> None:
        await self._fetch_all((self.spec.work, *self.spec.inputs), sources, "data")

    async def fetch_stage(
        self, blobs: Sequence[Digest], snapshot: Digest | None, sources: Sequence[Contact]
    ) -> None:
        self.keep(blobs)
        await self.fetch_inputs(sources)
        await self._fetch_all(wanted := (*blobs, snapshot) if snapshot else blobs, sources, "data")
        if not self._are_in_limit(*wanted):
            raise PeerError("a blob of the stage is over the job's limit")

    async def lend(self, data: bytes) -> Digest:
        """Serve `data` until it is let go."""
        self.hold(blob := digest_of(data))
        self.access.shared.add(blob)
        try:
            await blocking(self.store.put, blob, data, durable=False)
        except BaseException:
            self.let_go(blob)
            raise
        return blob

    @asynccontextmanager
    async def borrowing(self, blob: Digest, source: Contact, limit: int) -> AsyncIterator[None]:
        """Have what `source` lends in the store for a while."""
        self.hold(blob)
        try:
            async with self._alone_with(blob):
                if blob not in self.store:
                    name = BlobName(job=self.job, blob=blob)
                    await fetch_blob(self._peers, self.store, name, [source], limit, durable=False)
            yield
        finally:
            self.let_go(blob)

    async def attend(
        self, worker: Worker, action: Live, blobs: Iterable[Digest], message: bytes | None = None
    ) -> Product:
        return await self._call(action, blobs, worker, message=message)

    async def run(
        self,
        worker: Worker,
        task: Task,
        state: Digest,
        sources: Sequence[Contact],
        purpose: Purpose,
    ) -> tuple[Digest, Digest]:
        """Get a task's inputs and compute it. Returns its output and its carried state."""
        carried = None if state == FRESH_STATE else state
        async with self._holding_inputs(task, sources, purpose):
            if not self._are_in_limit(*task.inputs):
                raise TaskError("an input of the task is over the job's limit for a blob")
            inputs = (*task.inputs, carried) if carried else task.inputs
            with self._minding_time(purpose) as extra:
                product = await self._call(Run(task=task, state=carried), inputs, worker, extra)
        if not self._are_in_limit(product.blobs["output"]):
            raise TaskError("the task's output is over the job's limit for a blob")
        return product.blobs["output"], product.blobs["state"]

    async def prefetch(self, task: Task, sources: Sequence[Contact]) -> None:
        """Get the blobs that come after `task`, one at a time, once it has all of its own."""
        fetched = [blob for blob in task.inputs if blob not in (r.target for r in task.recipes)]
        await self._signal.until(lambda: all(blob in self.store for blob in fetched))
        with suppress(TensorbidError):
            for blob in task.upcoming:
                await self.fetch(blob, sources, "data")

    async def probe(self, worker: Worker, sources: Sequence[Contact], purpose: Purpose) -> Probed:
        """Get the job's inputs, check that the spec tells the truth about it, and run its probe."""
        await self.fetch_inputs(sources)
        if worker not in self._probed:
            probe = self.spec.probe
            output, state = await self.run(worker, probe, FRESH_STATE, sources, purpose)
            effort = (await self._call(Measure(task=probe), ())).numbers["effort"]
            if effort > self.spec.effort:
                raise TaskError(f"a unit takes {effort} operations, not {self.spec.effort}")
            self._probed[worker] = Probed(output=output, state=state)
        return self._probed[worker]

    async def screen(self, output: Digest) -> tuple[float, ...]:
        return tuple((await self._call(Screen(output=output), [output])).numbers.values())

    async def harm(self, task: Task, output: Digest, sources: Sequence[Contact]) -> float:
        """Needs what the task started from and the probe's data, but not the task's own data."""
        started_from = task.model_copy(update={"inputs": task.inputs[:1]})
        await self._fetch_all(self.spec.probe.inputs, sources, "audits")
        async with self._holding_inputs(started_from, sources, "audits"):
            inputs = (output, *started_from.inputs, *self.spec.probe.inputs)
            return (await self._call(Trial(task=task, output=output), inputs)).numbers["harm"]

    async def distance(self, output: Digest, reference: Digest) -> float:
        compare = Compare(output=output, reference=reference)
        return (await self._call(compare, (output, reference))).numbers["distance"]

    async def extend(self, base: Digest, step: Step) -> Recipe:
        """Apply a step whose parts are at hand."""
        async with self._deriving:
            await self._restore(base)
            recipe = Recipe(target=await self._apply(base, (step,)), base=base, step=step)
            if recipe.target not in (base, *self._derived):
                self.learn([recipe])
                self._cache(recipe.target)
        return recipe

    async def pool(self, step: Step) -> Digest:
        """One part that stands for the step's, which are at hand. It is kept."""
        part = (await self._call(Pool(step=step), step.parts)).blobs["part"]
        await blocking(self.store.flush, part)
        return part

    async def evaluate(
        self, action: Evaluate, private: Iterable[Digest], seconds: float
    ) -> Product:
        """It may take `seconds` longer than a task."""
        async with self._deriving:
            await self._restore(action.checkpoint)
            return await self._call(action, (action.checkpoint, *private), extra=seconds)

    async def restore(self, blob: Digest) -> None:
        """Have `blob` in the store without asking any peer."""
        if blob not in self.store:
            async with self._deriving:
                await self._restore(blob)

    @asynccontextmanager
    async def _alone_with(self, blob: Digest) -> AsyncIterator[None]:
        lock = self._fetching.setdefault(blob, trio.Lock())
        try:
            async with lock:
                yield
        finally:
            if not lock.locked():
                self._fetching.pop(blob, None)

    async def _obtain(self, blob: Digest, sources: Sequence[Contact], purpose: Purpose) -> None:
        cache = self._input_cache if blob in self._lasting else None
        poster = self.posting.terms.poster
        if cache is not None and await blocking(cache.lend, poster, blob, self.store):
            return
        name, limit = BlobName(job=self.job, blob=blob), self.spec.max_blob_bytes
        order = self._turns.ordering(sources) if purpose == "audits" else nullcontext(sources)
        with order as ordered:
            size = await fetch_blob(self._peers, self.store, name, ordered, limit)
        self.traffic += Traffic(**{purpose: size})
        if cache is not None:
            await blocking(cache.keep, poster, blob, self.store)

    async def _fetch_input(
        self, blob: Digest, sources: Sequence[Contact], purpose: Purpose
    ) -> None:
        """If `sources` lack the blob, ask whichever other parties hold the job's."""
        try:
            await self.fetch(blob, sources, purpose)
        except PeerError:
            holders = await self._other_holders() if sources else []
            if not (others := [holder for holder in holders if holder not in sources]):
                raise
            await self.fetch(blob, others, purpose)

    @contextmanager
    def _minding_time(self, purpose: Purpose) -> Iterator[float]:
        """Give the seconds that a task may run over. They double after a replay that used them up,
        since a poster can state a task time that its miner meets and its verifiers do not."""
        extra, start = self._overtime if purpose == "audits" else 0, trio.current_time()
        try:
            yield extra
        except WorkerError:
            if trio.current_time() - start >= (allowed := self.spec.quiet_seconds + extra):
                self._overtime = extra + allowed
            raise

    def _are_in_limit(self, *blobs: Digest) -> bool:
        """A verifier fetches no blob over the job's limit, so work that needs one goes unpaid."""
        held = (blob for blob in (self.spec.work, *self.spec.inputs, *blobs) if blob in self.store)
        return all(self.store.path(b).stat().st_size <= self.spec.max_blob_bytes for b in held)

    @asynccontextmanager
    async def _holding_inputs(
        self, task: Task, sources: Sequence[Contact], purpose: Purpose
    ) -> AsyncIterator[None]:
        self.remember(task)
        await self._fetch_all((b for b in task.inputs if b not in self._recipes), sources, purpose)
        async with self._deriving:
            for blob in task.inputs:
                if not await self._derive(blob, sources):
                    await self._fetch_input(blob, sources, purpose)
            self._signal.notify()
            self._pinned += Counter(task.inputs)
        try:
            yield
        finally:
            self._pinned -= Counter(task.inputs)

    async def _restore(self, blob: Digest) -> None:
        if not await self._derive(blob, ()):
            raise PeerError(f"blob {blob[:10]} is not here")

    async def _derive(self, blob: Digest, sources: Sequence[Contact]) -> bool:
        """Follow recipes from a blob that is held. False if that does not give `blob`."""
        steps: list[Step] = []
        base = blob
        while base not in self.store:
            if base not in self._recipes or len(steps) > len(self._recipes):
                return False
            steps.append(self._recipes[base].step)
            base = self._recipes[base].base
        if not steps:
            return True
        try:
            # Only the poster may have the parts, and it must not be able to stall an audit.
            with trio.fail_after(self.spec.quiet_seconds):
                await self._fetch_all((p for step in steps for p in step.parts), sources, "updates")
            if await self._apply(base, tuple(reversed(steps))) != blob:
                return False
        except (PeerError, TaskError, trio.TooSlowError):
            return False
        self._cache(blob)
        return True

    async def _apply(self, base: Digest, steps: tuple[Step, ...]) -> Digest:
        inputs = [base, *(part for step in steps for part in step.parts)]
        return (await self._call(Derive(base=base, steps=steps), inputs)).blobs["target"]

    def _cache(self, blob: Digest) -> None:
        """Only for a blob that its own recipe has made, since no other could be made again."""
        self._derived.append(blob)
        for old in list(self._derived)[:-_KEPT_DERIVED]:
            if old not in self._pinned:
                self._derived.remove(old)
                self.store.discard(old)

    async def _fetch_all(
        self, blobs: Iterable[Digest], sources: Sequence[Contact], purpose: Purpose
    ) -> None:
        async def fetch(blob: Digest) -> None:
            async with self._fetchers:
                await self._fetch_input(blob, sources, purpose)

        await every(partial(fetch, blob) for blob in set(blobs) if blob not in self.store)

    async def _call(
        self,
        action: Action,
        inputs: Iterable[Digest],
        worker: Worker | None = None,
        extra: float = 0,
        message: bytes | None = None,
    ) -> Product:
        spec, poster = self.spec, self.posting.terms.poster
        call = Call(
            kind=spec.kind, work=spec.work, action=action, poster=poster, memory=self.memory
        )
        blobs = (self.spec.work, *self.spec.inputs, *inputs)
        # A verifier's replay must not time out where the miner's run only just did not.
        seconds = self.spec.quiet_seconds + extra
        return await (worker or self._worker).call(call, self.store, blobs, seconds, message)
