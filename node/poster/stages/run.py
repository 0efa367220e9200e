"""Runs a pipeline's shards as one job, from its first auction until its caller is done."""

import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from pathlib import Path

import trio

from market.base.errors import PeerError, TensorbidError
from market.base.record import Digest
from market.protocol.wire import EVIDENCE, Evidence, LeaseName
from node.net.host import Contact
from node.poster.hiring.auctioneer import NoMoneyError, ShortageError
from node.poster.records.folder import JobFolder, JobState
from node.poster.scheduler import JobContext
from node.poster.stages import interface
from node.poster.stages.interface import BudgetSpentError, PipelineClosedError, PipelinePlan
from node.poster.stages.recruiter import StageRecruiter
from node.poster.stages.shard_queue import KnownMiner, ShardQueue
from node.system.waiting import ungrouped

log = logging.getLogger(__name__)

_PUBLISH_SECONDS = 2


class PipelineRun:
    """Only `false_work`, `ended` and `token` are for other threads."""

    def __init__(self, plan: PipelinePlan, is_ready: threading.Event, context: JobContext) -> None:
        self.is_complete = False
        self.false_work: list[interface.FalseWork] = []
        self.ended: PipelineClosedError | None = None
        """The reason that the pipeline takes no more calls."""
        self.token = trio.lowlevel.current_trio_token()
        self._context = context
        self._is_ready = is_ready
        self._recruiter = StageRecruiter(context, plan)
        miners: dict[str, KnownMiner] = {}
        self._queues = [
            ShardQueue(shard, plan, context, self._recruiter, miners, self._report)
            for shard in range(len(plan.stages))
        ]
        self._settled: set[Digest] = set()
        self._shortage: ShortageError | None = None
        self._is_closing = False
        self._started: float | None = None
        context.tracker.period = _PUBLISH_SECONDS
        context.node.peers.handle(EVIDENCE, self._show_evidence)

    def submit(self, shard: int, call: interface.ShardCall, future: Future[bytes]) -> None:
        if self.ended:
            future.set_exception(type(self.ended)(self.ended))
            return
        if self._queues[shard].is_idle:
            # The others will be called next, and can be hired in the same auction.
            for queue in self._queues:
                queue.wake()
        self._queues[shard].submit(call, future)

    def audit(self, shard: int, future: Future[None]) -> None:
        if self.ended:
            future.set_exception(type(self.ended)(self.ended))
        else:
            self._queues[shard].audit(future)

    def close(self) -> None:
        self._is_closing = True
        for queue in self._queues:
            queue.stop(saves=False)

    async def work(self) -> None:
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._recruiter.run)
                    nursery.start_soon(self._keep_settling)
                    nursery.start_soon(self._announce_when_seated)
                    async with trio.open_nursery() as running:
                        for queue in self._queues:
                            running.start_soon(self._run_queue, queue)
                            nursery.start_soon(queue.keep_reporting_audits)
                    nursery.cancel_scope.cancel()
        except TensorbidError as error:
            self._end(PipelineClosedError(error))
            raise
        finally:
            self._note_time()
            self._end(self._reason())
        if self._shortage and not self._is_closing:
            raise ShortageError(self.ended)
        self.is_complete = True

    async def drop_false_work(self) -> bool:
        for name, lease in list((await self._context.pool.closed_leases()).items()):
            if name not in self._settled:
                self._settled.add(name)
                for queue in self._queues:
                    queue.settle(lease)
        return False

    async def write_output(self) -> Path | None:
        for queue in self._queues:
            queue.history.conclude()
        return None

    async def _run_queue(self, queue: ShardQueue) -> None:
        try:
            await queue.run()
        except ShortageError as error:
            self._shortage = self._shortage or error
            for other in self._queues:
                other.stop(saves=not self._is_closing)

    async def _show_evidence(self, caller: Contact, name: LeaseName) -> Evidence:
        if caller.address not in self._context.tracker.record.terms.committee:
            raise PeerError("only the job's committee may ask that")
        shown = (queue.evidence(name.lease, caller.address) for queue in self._queues)
        return Evidence(deliveries=tuple(chain.from_iterable(shown)))

    async def _announce_when_seated(self) -> None:
        for queue in self._queues:
            await queue.was_seated.wait()
        self._recruiter.is_patient, self._started = True, trio.current_time()
        self._context.tracker.update(state=JobState.RUNNING)
        await self._context.tracker.publish()
        self._is_ready.set()

    async def _keep_settling(self) -> None:
        while True:
            await self._context.node.watch.signal.changed()
            await self.drop_false_work()
            if not all(queue.is_idle for queue in self._queues):
                self._note_time()

    def _note_time(self) -> None:
        if self._started is not None:
            self._context.tracker.update(train_seconds=trio.current_time() - self._started)

    def _report(self, found: interface.FalseWork) -> None:
        first, last = found.calls[0], found.calls[-1]
        what = f"Calls {first} to {last} of shard {found.shard} cannot be trusted"
        log.warning("%s: %s (%.10s).", what, found.reason, found.miner)
        self.false_work.append(found)

    def _reason(self) -> PipelineClosedError:
        record, node = self._context.tracker.record, self._context.node
        if self._is_closing:
            return PipelineClosedError("The model is closed.")
        if isinstance(self._shortage, NoMoneyError):
            return BudgetSpentError(
                f"The budget of {node.network.show(record.terms.budget)} cannot pay for the next "
                "call. What is left of it comes back. Open the model again with a larger one."
            )
        if self._shortage:
            return PipelineClosedError(self._shortage)
        if node.watch.now() > record.terms.deadline:
            return PipelineClosedError("The job's deadline has passed. Open the model again.")
        return PipelineClosedError(f"Job {record.id[:10]} was cancelled.")

    def _end(self, error: PipelineClosedError) -> None:
        """Fail all calls. Save the states first, since a caller may then want them."""
        if self.ended:
            return
        folder, store = self._context.folder, self._context.blobs.store
        for shard, queue in enumerate(self._queues):
            if not self._is_closing and (state := queue.history.latest.state):
                with suppress(OSError):
                    state_path(folder, shard).parent.mkdir(exist_ok=True)
                    state_path(folder, shard).hardlink_to(store.path(state))
        self.ended = error
        for queue in self._queues:
            queue.fail(error)


def state_path(folder: JobFolder, shard: int) -> Path:
    return folder.path / "states" / str(shard)
