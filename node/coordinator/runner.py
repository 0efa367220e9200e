"""Runs one handed-off job in a process of its own, so that it cannot hold up the verifier."""

import logging
import math
import os
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from ledger.keys import parse_key
from market.base.errors import PeerError, TensorbidError
from market.base.files import make_private
from market.compute.training.plan import TRAINING_VERSION, Training
from market.protocol.confirming import count_runs
from market.settings.network import Network
from node.blobs.store import BlobStore, DamagedBlobError
from node.coordinator.held_job import HeldJob, Taken
from node.coordinator.process import PAUSED, STOP_SECONDS, UNUSABLE, JobLaunch
from node.net.places import LOOPBACK
from node.poster.batch.plan import BatchPlan
from node.poster.handoff.contents import line_blobs, numbered, read_journal
from node.poster.job import WorkerLimits, run_job
from node.poster.records.folder import DamagedJobError, JobRecord
from node.poster.scheduler import JobContext, Scheduler
from node.poster.training.run import TrainingPlan, TrainingRun
from node.runtime.connection import Connection
from node.system.heap import start_loading
from node.system.home import Home
from node.system.waiting import blocking

log = logging.getLogger(__name__)


class _Coordinated:
    """This runs a kind's own scheduler, and leaves writing the output to the poster."""

    def __init__(self, context: JobContext) -> None:
        self._job = HeldJob(context.folder.path)
        self._inner: Scheduler = resolve_name(context.blobs.spec.traits.scheduler)(context)

    @property
    def is_complete(self) -> bool:
        return self._inner.is_complete

    async def work(self) -> None:
        await self._inner.work()

    async def drop_false_work(self) -> bool:
        return await self._inner.drop_false_work()

    async def write_output(self) -> None:
        await blocking(self._keep_outputs)
        if isinstance(self._inner, TrainingRun) and self._inner.rounds:
            await self._inner.score_last()

    def _keep_outputs(self) -> None:
        folder, outputs = self._job.folder, self._job.outputs
        make_private(outputs)
        for line in read_journal(folder.record().spec, folder.journal_text()):
            for blob in line_blobs(line):
                with suppress(FileExistsError, FileNotFoundError):
                    (outputs / blob).hardlink_to(folder.blobs / blob)


def file_held_job(job: HeldJob, taken: Taken, network: Network) -> None:
    """Write the job's record and plan. Raise `PeerError` if the poster's plan is not the job's."""
    request, store = taken.request, BlobStore(job.folder.blobs)
    terms, spec, stated = request.terms, request.spec, store.read(request.plan)
    plan: BatchPlan | TrainingPlan
    if spec.traits.is_batch:
        plan = numbered(BatchPlan.decode(stated))
        listed = sorted(index for group in plan.groups for index in group.inputs)
        units = terms.shards * math.ceil(count_runs(plan.confirm) * len(listed) / terms.shards)
        is_whole = listed == list(range(len(plan.names)))
        totals = {"inputs": len(listed)}
    else:
        plan, training = TrainingPlan.decode(stated), Training.decode(store.read(spec.work))
        # A job of an earlier version would have this process compile its model.
        is_whole = training.version == TRAINING_VERSION and plan.prepared.work == spec.work
        is_whole &= training.shards == terms.shards
        units = training.shards * training.steps
        totals = {"rounds": len(training.rounds)}
    # The fee is spread over the units, so stating too many would lower it.
    if not is_whole or units != request.units:
        raise PeerError("the plan does not fit the job")
    record = JobRecord(
        id=taken.agreed.job,
        name="handed off",
        created=0,
        network=network,
        terms=terms,
        spec=spec,
        max_cost=terms.budget,
        out=str(job.out),
        units=request.units,
        hand_off=taken.agreed,
        **totals,
    )
    job.folder.write_plan(plan)
    job.folder.write_record(record)


def _run(job: HeldJob, launch: JobLaunch, pause: threading.Event) -> int:
    taken, own = job.taken(), Home(job.path.parents[1])
    try:
        if not job.folder.has_started():
            file_held_job(job, taken, launch.network)
    except (PeerError, DamagedBlobError) as error:
        log.error("%s", error)
        return UNUSABLE
    try:
        # The node's own home has the locks that keep its transactions in order.
        home, account = Home(Path(launch.home)), parse_key(launch.key)
        opened = Connection.open(home, launch.network, account, own.poster_data)
        connection = replace(opened, key=parse_key(taken.request.key), home=own)
        limits = WorkerLimits(launch.memory, launch.threads)
        run_job(job.folder, connection, LOOPBACK, lambda _: None, pause, _Coordinated, limits)
    except TensorbidError as error:
        log.error("%s", error)
        return UNUSABLE if isinstance(error, DamagedJobError | DamagedBlobError) else PAUSED
    return 0


def _stop_with_node(pause: threading.Event) -> None:
    """Pause the job once stdin closes, which happens when the node stops it or dies."""
    os.read(sys.stdin.fileno(), 1)
    pause.set()
    threading.Event().wait(STOP_SECONDS)
    os._exit(PAUSED)


def main() -> int:
    start_loading()
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in ("node", "ledger", __name__):
        logging.getLogger(name).setLevel(logging.INFO)
    launch, pause = JobLaunch.decode(sys.stdin.readline()), threading.Event()
    threading.Thread(target=_stop_with_node, args=[pause], daemon=True).start()
    return _run(HeldJob(Path(sys.argv[1])), launch, pause)


if __name__ == "__main__":
    sys.exit(main())
