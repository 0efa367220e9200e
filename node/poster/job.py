"""Run a job from escrow to refund. The same path starts a job, resumes it and cancels it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import trio
from filelock import Timeout
from web3.types import TxReceipt

from ledger.chain.client import ChainError, RevertedError
from ledger.chain.transaction import NoGasError
from market.base.errors import InputError, PeerError, TaskError, TensorbidError
from market.protocol.signing import sign
from market.protocol.spec import Posting
from node.blobs.store import DamagedBlobError
from node.net.presence import Presence
from node.poster.hiring.auctioneer import ShortageError
from node.poster.hiring.pool import LeasePool, UnworkableError
from node.poster.output.verify import verify_any
from node.poster.records.advice import LOST_RECORD, stop_for
from node.poster.records.custody import job_key
from node.poster.records.folder import DamagedJobError, JobFolder, JobRecord, JobState
from node.poster.records.receipt import itemise
from node.poster.records.summary import Summary
from node.poster.records.tracker import Tracker
from node.poster.scheduler import JobContext, MakeScheduler
from node.poster.training.output import write_receipt
from node.runtime.connection import Connection
from node.runtime.context import open_context
from node.system.waiting import blocking, run_trio, ungrouped
from node.worker.pool import open_workers
from node.worker.sandbox import sandbox_trouble

log = logging.getLogger(__name__)

_CANCEL_POLL_SECONDS = 0.25
_REFUND_WAIT_SECONDS = 3600
"""A refund waits this long for cheaper gas."""


@dataclass(frozen=True)
class WorkerLimits:
    """The worker that merges and scores gets this much. By default it takes what is free."""

    memory: int | None = None
    threads: int | None = None


def run_job(
    folder: JobFolder,
    connection: Connection,
    listen: str,
    show: Callable[[Summary], None],
    pause: threading.Event | None = None,
    scheduler: MakeScheduler | None = None,
    limits: WorkerLimits | None = None,
) -> Summary:
    """Return once the job is over and its money is back. Any exception leaves it paused.

    Any process can cancel the job with `folder.cancel_flag`. Setting `pause` makes this call raise.
    Pass `scheduler` for a job whose tasks come from the calling program. The connection is the
    wallet's, or else a coordinator's with the job's key in place of its own.
    """
    if folder.is_held:
        raise InputError("The job is with its coordinator, and must be taken back first.")
    if folder.record().hand_off and connection.key.address == folder.record().payer:
        connection = replace(connection, key=job_key(connection.key, folder.record().terms.salt))
    if folder.record().is_stand_in and not folder.cancel_flag.exists():
        raise DamagedJobError(LOST_RECORD)
    try:
        lock = folder.lock().acquire()
    except Timeout:
        watch = f"`tensorbid job watch {folder.path.name[:10]}`"
        raise InputError(f"The job is already running. {watch} shows it.") from None
    with lock:
        tracker = Tracker(folder, connection, show)
        named = tracker.record.spec.traits.scheduler
        scheduler = scheduler or (resolve_name(named) if named else Abandoned)
        pause = pause or threading.Event()
        folder.write_stop(None)
        try:
            run = partial(_run, folder, connection, listen, tracker, pause, scheduler)
            return run_trio(partial(run, limits or WorkerLimits()))
        except TensorbidError as error:
            folder.write_stop(stop_for(folder, error))
            raise


async def _run(
    folder: JobFolder,
    connection: Connection,
    listen: str,
    tracker: Tracker,
    pause: threading.Event,
    scheduler: MakeScheduler,
    limits: WorkerLimits,
) -> Summary:
    record = tracker.record
    if tracker.progress.state.is_over:
        return await tracker.publish()
    presence = Presence(folder=connection.home.poster_data)
    sandbox, eager = sandbox_trouble() is None, record.spec.traits.poster_computes
    place, memory, threads = folder.path / "workers", limits.memory, limits.threads
    async with (
        open_workers(
            place, sandbox=sandbox, eager=eager, memory=memory, threads=threads
        ) as workers,
        open_context(connection, workers, listen, f"libp2p/{record.id}", presence=presence) as node,
    ):
        node.nursery.start_soon(_raise_when_set, pause)
        node.nursery.start_soon(tracker.keep_publishing, node.watch)
        posting = Posting(terms=record.terms, spec=record.spec, card=node.peers.card)
        with node.join_job(posting, folder.blobs) as computer:
            pool = LeasePool(node, computer, tracker)
            context = JobContext(folder, node, computer.blobs, computer, pool, tracker)
            await _JobRun(context, scheduler).run()
            summary = await tracker.publish()
    return summary


def escrow(record: JobRecord, connection: Connection) -> list[TxReceipt]:
    """Open a job on chain from its payer's account. A handed-off job needs its own key too."""
    key, domain = connection.key, connection.network.domain
    hand_off = sign(record.hand_off, key, domain) if record.hand_off else None
    return connection.account.open(record.terms, record.units, hand_off)


async def _raise_when_set(pause: threading.Event) -> None:
    # The event is polled, since a signal handler sets it and cannot call into trio.
    while not pause.is_set():  # noqa: ASYNC110
        await trio.sleep(_CANCEL_POLL_SECONDS)
    raise TensorbidError("Stopped.")


class Abandoned:
    """This scheduler cancels a job whose calling program has ended, or whose files are lost."""

    is_complete = False

    def __init__(self, context: JobContext) -> None:
        context.folder.cancel_flag.touch()

    async def work(self) -> None:
        pass

    async def drop_false_work(self) -> bool:
        return False

    async def write_output(self) -> Path | None:
        return None


class _JobRun:
    def __init__(self, context: JobContext, scheduler: MakeScheduler) -> None:
        self._node = context.node
        self._folder = context.folder
        self._tracker = context.tracker
        self._record = context.tracker.record
        self._pool = context.pool
        self._has_events = False
        self._is_payer = self._node.account.address == self._record.payer
        """If not, this node is the job's coordinator, which only hires and closes."""
        made = None
        with self._unless_lost():
            made = scheduler(context)
        self._scheduler = made or Abandoned(context)

    async def run(self) -> None:
        error = await self._open()
        while error is None and not self._folder.cancel_flag.exists():
            error = await self._work()
            if self._folder.cancel_flag.exists():
                break
            self._explain_wait("Closing the leases and taking the refund")
            await self._pool.disband()
            # A last check may fail, and a cheat's output may be what made the job fail.
            if not await self._scheduler.drop_false_work():
                break
            error = None
        await self._close(error)
        await self._pool.disband()
        # The money comes first, so that no trouble with the output can keep it locked.
        await self._refund()
        out, is_complete = None, False
        with self._unless_lost():
            await self._scheduler.drop_false_work()
            out, is_complete = await self._scheduler.write_output(), self._scheduler.is_complete
        if out and self._record.hand_off and not self._folder.cancel_flag.exists():
            await blocking(verify_any, Path(self._record.out))
        if is_complete:
            state, error = JobState.DONE, None
        else:
            state = JobState.FAILED if error else JobState.CANCELLED
        # The receipt comes before the final state, since a job that is over never runs again.
        if out:
            last = self._tracker.progress.model_copy(update={"state": state, "error": error})
            receipt = await blocking(itemise, self._record, last, self._node.connection.books)
            await blocking(write_receipt, out, receipt)
        self._tracker.update(state=state, error=error)

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        """Let a job that is being cancelled do without what is lost. Any other job pauses."""
        try:
            yield
        except (DamagedJobError, DamagedBlobError, PeerError) as error:
            lost = f"A file of the job is lost: {str(error).rstrip('.')}."
            if not self._folder.cancel_flag.exists():
                raise DamagedJobError(lost) from None
            log.warning("%s The job ends with no output.", lost)

    async def _open(self) -> str | None:
        """Escrow the budget if that is not done yet. Return why the job cannot go on, or None."""
        node, terms = self._node, self._record.terms
        await blocking(node.account.flush)
        is_open = await blocking(node.connection.view.is_job_open, self._record.id)
        is_ending = self._folder.cancel_flag.exists() or self._folder.is_closing
        if is_open is None and not self._is_payer:
            raise ChainError("The chain does not show the job's escrow.")
        if is_open is None and not is_ending:
            self._explain_wait("Escrowing the budget")
            try:
                receipts = await blocking(escrow, self._record, node.connection)
            except (InputError, NoGasError, RevertedError) as error:
                # After any other error the transaction may yet be mined, so the job pauses.
                return f"{error} Nothing was escrowed."
            self._tracker.note_gas(*receipts)
            log.info("Escrowed %s for job %.10s.", node.network.show(terms.budget), self._record.id)
        may_hire = is_open is not False and not is_ending
        if may_hire and self._is_payer and self._record.hand_off:
            await self._dismiss_coordinator()
        await node.watch.reach(await blocking(node.connection.view.chain.height))
        if self._folder.cancel_flag.exists():
            return None
        await self._find_events()
        if is_open is False or self._folder.is_closing:
            closed = "The job was closed on chain before it finished. Submit it again."
            return self._tracker.progress.error or closed
        return None

    async def _dismiss_coordinator(self) -> None:
        node = self._node
        if await blocking(node.connection.view.is_coordinated, self._record.id):
            self._tracker.note_gas(await blocking(node.account.dismiss, self._record.terms))

    async def _work(self) -> str | None:
        """Run the scheduler, and return why the work failed, if it did. A chain error pauses it."""
        node = self._node
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._stop_when_told, nursery.cancel_scope)
                    self._pool.retire_idle()
                    await self._scheduler.work()
                    nursery.cancel_scope.cancel()
        except (ShortageError, UnworkableError, TaskError) as error:
            return str(error)
        if not self._scheduler.is_complete and node.watch.now() > self._record.terms.deadline:
            return "The job's deadline passed. Submit it again."
        return None

    async def _stop_when_told(self, scope: trio.CancelScope) -> None:
        deadline = self._record.terms.deadline
        while self._node.watch.now() <= deadline:
            if self._folder.cancel_flag.exists():
                log.warning("Cancelling the job.")
                break
            await trio.sleep(_CANCEL_POLL_SECONDS)
        scope.cancel()

    async def _close(self, error: str | None) -> None:
        """Take back what no lease has reserved, without waiting for anyone else."""
        node = self._node
        if not self._scheduler.is_complete:
            self._tracker.update(error=error)
            await self._tracker.publish()
        await blocking(self._folder.mark_closing)
        if await blocking(node.connection.view.is_job_open, self._record.id):
            self._tracker.note_gas(await blocking(node.account.close, self._record.terms))
        await node.watch.reach(await blocking(node.connection.view.chain.height))
        if self._pool.open_leases() or not self._has_events:
            await self._refund()
        await self._find_events()

    async def _find_events(self) -> None:
        """Find the job's events once. Lost books need a long search, so a refund comes first."""
        if not self._has_events:
            await self._node.watch.find_job(self._record.id)
            await self._node.watch.find_verifiers(self._record.terms)
            self._has_events = True

    async def _refund(self) -> None:
        node, payer = self._node, self._record.payer
        credit = await blocking(node.connection.view.credit, payer)
        if credit and self._is_payer:
            receipt = await blocking(node.account.claim, payer, _REFUND_WAIT_SECONDS)
            self._tracker.note_gas(receipt)
            await node.watch.reach(receipt["blockNumber"])
        await self._tracker.count_others_gas()

    def _explain_wait(self, doing: str) -> None:
        if confirmations := self._node.network.confirmations:
            log.info("%s. Each transaction waits for %d blocks.", doing, confirmations + 1)
