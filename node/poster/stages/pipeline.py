"""A pipeline for ordinary threads. Its job runs on a thread of its own."""

import atexit
import logging
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import trio

from market.base.errors import TaskError, TensorbidError
from market.base.record import Digest
from market.protocol.runs import MAX_CALL_BYTES
from node.poster.job import run_job
from node.poster.records.folder import JobFolder
from node.poster.records.summary import Summary
from node.poster.scheduler import JobContext
from node.poster.stages.interface import FalseWork, PipelineClosedError, PipelinePlan, ShardCall
from node.poster.stages.run import PipelineRun, state_path
from node.poster.stages.watchdog import Watchdog
from node.runtime.connection import Connection

log = logging.getLogger(__name__)


class LivePipeline:
    def __init__(
        self, plan: PipelinePlan, folder: JobFolder, connection: Connection, listen: str
    ) -> None:
        """Return once every stage is ready. If this raises, the escrow is settled."""
        self.job: Digest = folder.path.name
        self._plan = plan
        self._folder = folder
        self._run_job = partial(run_job, folder, connection, listen, lambda _: None)
        self._run: PipelineRun | None = None
        self._summary: Summary | None = None
        self._error: BaseException | None = None
        self._is_ready, self._is_over = threading.Event(), threading.Event()
        self._closing = threading.Lock()
        self._process = os.getpid()
        self._watchdog = Watchdog(folder, connection.key, listen)
        atexit.register(self._close_at_exit)
        # The thread is a daemon, or Python would wait for it before running the exit handlers.
        threading.Thread(target=self._main, name="tensorbid-pipeline", daemon=True).start()
        try:
            self._is_ready.wait()
            if self._is_over.is_set():
                ended = self._run and self._run.ended
                raise self._error or ended or TensorbidError(self._summary and self._summary.error)
        except BaseException:
            folder.cancel_flag.touch()
            with suppress(TensorbidError):
                self.close()
            raise

    @property
    def false_work(self) -> Sequence[FalseWork]:
        return tuple(self._run.false_work) if self._run else ()

    def call(self, shard: int, data: bytes, units: int) -> Future[bytes]:
        assert self._run is not None
        if not 0 <= shard < len(self._plan.stages):
            raise IndexError(f"there is no shard {shard}")
        future: Future[bytes] = Future()
        future.set_running_or_notify_cancel()
        call = ShardCall(bytes(data), max(1, units))
        if refusal := self._refusal(call):
            future.set_exception(refusal)
        elif not self._tell(self._run.submit, shard, call, future):
            ended = self._run.ended or PipelineClosedError("The model is closed.")
            future.set_exception(type(ended)(ended))
        return future

    def wait_for_audits(self) -> None:
        assert self._run is not None
        futures = [Future[None]() for _ in self._plan.stages]
        is_running = all(self._tell(self._run.audit, *each) for each in enumerate(futures))
        if not is_running or any(future.exception() for future in futures):
            # The job is ending, and the closing of its leases will tell.
            self._is_over.wait()
            if self._error:
                log.warning("The job stopped before its last calls were audited: %s", self._error)

    def snapshot(self, shard: int) -> bytes | None:
        path = state_path(self._folder, shard)
        return path.read_bytes() if path.exists() else None

    def close(self) -> Summary:
        with self._closing:
            if self._run:
                self._tell(self._run.close)
            self._is_over.wait()
            # After trouble with the chain, say, the job is paused. It can only be cancelled.
            self._summary = self._summary or self._run_job()
            self._watchdog.dismiss()
            atexit.unregister(self._close_at_exit)
            shutil.rmtree(state_path(self._folder, 0).parent, ignore_errors=True)
            return self._summary

    def _main(self) -> None:
        try:
            self._summary = self._run_job(scheduler=self._make_scheduler)
        except BaseException as error:
            self._error = error
            is_bug = not isinstance(error, TensorbidError)
            log.warning("Job %.10s has stopped: %s", self.job, error, exc_info=is_bug)
        finally:
            self._is_over.set()
            self._is_ready.set()

    def _make_scheduler(self, context: JobContext) -> PipelineRun:
        self._run = PipelineRun(self._plan, self._is_ready, context)
        return self._run

    def _refusal(self, call: ShardCall) -> TaskError | None:
        most = min(MAX_CALL_BYTES, self._plan.max_blob_bytes)
        if len(call.data) > most:
            excess = f"has {len(call.data):,} bytes, over the limit of {most:,}"
        elif call.units > self._plan.call_units:
            excess = f"is {call.units:,} units of work, over the limit of {self._plan.call_units:,}"
        else:
            return None
        return TaskError(f"A call to a stage {excess}. Use smaller batches.")

    def _tell(self, function: Callable[..., None], *arguments: object) -> bool:
        """Have the job's thread call `function`. Return False if that thread has ended."""
        assert self._run is not None
        try:
            self._run.token.run_sync_soon(function, *arguments)
        except trio.RunFinishedError:
            return False
        return True

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            # If this fails, the watchdog tries again.
            with suppress(TensorbidError, KeyboardInterrupt):
                self.close()
