"""Takes jobs from posters, keeps each one's process running, and keeps its output for a time."""

import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import trio

from ledger.chain.client import ChainError
from ledger.keys import parse_key
from market.base.errors import InputError, PeerError
from market.base.files import WriteError
from market.base.record import Digest
from market.protocol import coordinator_wire as wire
from market.protocol import hand_off as rules
from market.protocol.messages import HandOff
from market.protocol.verifier_lease import validate_caller
from market.protocol.wire import BlobName, Done
from node.blobs.store import BlobStore
from node.blobs.transfer import fetch_blob
from node.coordinator.held_job import HeldJob, Taken
from node.coordinator.process import CRASHED, UNUSABLE, JobLaunch, JobProcess
from node.net.host import Contact
from node.operator.config import Coordinating, NodeFiles
from node.poster.handoff.contents import transfer_seconds
from node.runtime.context import NodeContext
from node.system.disk import lack_of_room
from node.system.home import Home
from node.system.waiting import Signal, backing_off, blocking

log = logging.getLogger(__name__)

_POLLS_BETWEEN_LOOKS = 5
_MOST_CRASHES = 3
_KEEPING_POLL_SECONDS = 60
_CLOSING_SECONDS = 86_400
"""A job gets this long after its deadline to close its leases."""


@dataclass
class _Job:
    held: HeldJob
    taken: Taken
    used: int = 0
    """The job's folder had this many bytes at the last look."""
    is_running: bool = False
    is_stopped: bool = False
    """Whether the poster has asked for it to stop."""
    stores: dict[Path, BlobStore] = field(default_factory=dict)

    @property
    def disk(self) -> rules.DiskUse:
        has_ended = self.taken.kept_until is not None
        return rules.DiskUse(self.used if has_ended else self.taken.request.disk, self.used)


class Coordinator:
    def __init__(self, node: NodeContext, files: NodeFiles, settings: Coordinating) -> None:
        self._node = node
        self._settings = settings
        self._threads = files.config.limits.threads
        self._folder = Home(files.data / "coordinator").jobs
        self._jobs: dict[Digest, _Job] = {}
        self._arriving: dict[Digest, rules.DiskUse] = {}
        self._signal = Signal()

    async def start(self) -> None:
        """Take up the stored jobs, and then answer posters."""
        for held, taken in await blocking(self._stored_jobs):
            self._admit(_Job(held, taken, await blocking(held.disk_used)))
        peers = self._node.peers
        peers.handle(wire.CAPACITY, self._answer_capacity)
        peers.handle(wire.HAND_OVER, self._take)
        peers.handle(wire.JOB_STATUS, self._status)
        peers.handle(wire.JOURNAL, self._journal)
        peers.handle(wire.STOP, self._stop)
        peers.handle(wire.FORGET, self._forget)
        self._node.nursery.start_soon(self._drop_old_jobs)

    async def _drop_old_jobs(self) -> None:
        while True:
            for job in list(self._jobs.values()):
                if (job.taken.kept_until or math.inf) < time.time():
                    await self._drop(job)
            await trio.sleep(min(_KEEPING_POLL_SECONDS, self._settings.keep))

    def _stored_jobs(self) -> list[tuple[HeldJob, Taken]]:
        """Return the jobs of earlier runs, and remove those that never arrived whole."""
        found = []
        for held in map(HeldJob, self._folder.glob("0x*")):
            try:
                found.append((held, held.taken()))
            except (FileNotFoundError, PeerError):
                held.remove()
        return found

    def _admit(self, job: _Job) -> None:
        name = job.taken.agreed.job
        self._jobs[name] = job
        self._node.other_stores[wire.channel_of(name)] = partial(_store_for, job)
        if job.taken.kept_until is None:
            job.is_running = True
            self._node.nursery.start_soon(self._run_job, job)

    async def _drop(self, job: _Job) -> None:
        if self._jobs.pop(name := job.taken.agreed.job, None):
            del self._node.other_stores[wire.channel_of(name)]
            await blocking(job.held.remove)

    def _disks(self) -> dict[Digest, rules.DiskUse]:
        return self._arriving | {name: job.disk for name, job in self._jobs.items()}

    def _capacity(self) -> wire.Capacity:
        busy = len(self._arriving) + sum(job.is_running for job in self._jobs.values())
        return wire.Capacity(
            jobs=max(0, self._settings.jobs - busy),
            disk=rules.free_disk(self._settings.disk, self._disks()),
            keep_seconds=int(self._settings.keep),
        )

    async def _answer_capacity(self, _caller: Contact, _request: Done) -> wire.Capacity:
        return self._capacity()

    async def _take(self, caller: Contact, request: wire.Handover) -> wire.JobStatus:
        name = request.terms.digest(self._node.domain)
        validate_caller(caller.address, request.terms.poster)
        if name not in self._jobs:
            agreed = await self._check_job(name, request)
            await self._signal.until(lambda: name not in self._arriving)
            if name not in self._jobs:
                await self._receive(caller, Taken(request=request, agreed=agreed))
        return await self._status(caller, wire.JobName(job=name))

    async def _check_job(self, name: Digest, request: wire.Handover) -> HandOff:
        """Return the job's hand-off from the chain. Raise `PeerError` if the job is refused."""
        node, terms, spec = self._node, request.terms, request.spec
        network, view, rate = node.network, node.connection.view, node.network.going_rate
        try:
            if parse_key(request.key).address != terms.poster:
                raise PeerError("the key is not the job's")
        except InputError:
            raise PeerError("the key is not the job's") from None
        if network.members or not network.has_committee_on_chain:
            raise PeerError("this network takes no hand-off")
        network.timing.validate_task(spec.task_seconds)
        if not 0 < terms.deadline - node.watch.now() <= network.timing.longest_job:
            raise PeerError("the job's deadline has passed, or is too far off")
        closing_fee = network.closing_cost if rate else 0
        fee = rules.coordinator_fee(rate, closing_fee, spec, terms.shards, request.units)
        try:
            agreed = await blocking(view.hand_off, name)
            is_gift = terms.is_free and network.takes_free_jobs
            rules.validate_handover(request, agreed, node.address, 0 if is_gift else fee)
            is_ours = await blocking(view.is_coordinated, name)
            if not (agreed and is_ours and await blocking(view.is_job_open, name)):
                raise PeerError("the job is closed, or its poster has dismissed this node")
        except ChainError:
            # Its message may hold the operator's URL.
            raise PeerError("this node cannot read the chain") from None
        return agreed

    async def _receive(self, poster: Contact, taken: Taken) -> None:
        name, disk = taken.agreed.job, taken.request.disk
        if lack := rules.lack_of_capacity(self._capacity(), disk):
            raise PeerError(lack)
        if lack_of_room(self._folder, disk):
            raise PeerError("its disk is full")
        held, self._arriving[name] = HeldJob(self._folder / name), rules.DiskUse(disk, 0)
        try:
            with trio.fail_after(transfer_seconds(disk)):
                await self._download(poster, name, taken.request, BlobStore(held.folder.blobs))
            await blocking(held.write_taken, taken)
            self._admit(_Job(held, taken))
            log.info("Took job %.10s from %s.", name, taken.agreed.sponsor)
        except trio.TooSlowError:
            raise PeerError("the job's data came too slowly") from None
        except WriteError as error:
            log.warning("Cannot take job %.10s. %s", name, error)
            raise PeerError("it cannot store the job") from None
        finally:
            if name not in self._jobs:
                with trio.CancelScope(shield=True):
                    await blocking(held.remove)
            del self._arriving[name]
            self._signal.notify()

    async def _download(
        self, poster: Contact, job: Digest, request: wire.Handover, store: BlobStore
    ) -> None:
        left = request.disk

        async def fetch(blobs: Iterable[Digest], most: int) -> None:
            nonlocal left
            for blob in (blob for blob in blobs if blob not in store):
                name, limit = BlobName(job=wire.channel_of(job), blob=blob), min(most, left)
                await fetch_blob(self._node.peers, store, name, [poster], limit)
                left -= max(store.path(blob).stat().st_size, wire.LEAST_BLOB_BYTES)

        await fetch((request.plan, request.blobs), wire.MAX_LISTING_BYTES)
        listing = await blocking(wire.BlobList.decode, await blocking(store.read, request.blobs))
        await fetch(listing.blobs, left)

    async def _run_job(self, job: _Job) -> None:
        name, trouble = job.taken.agreed.job, None
        try:
            trouble = await self._keep_running(job)
        except (WriteError, OSError) as error:
            log.warning("Cannot run job %.10s. %s", name, error)
            trouble = "it cannot store the job, or start its process"
        except Exception:
            # One stranger's job must not take down a node that holds other people's work.
            log.exception("Running job %.10s failed.", name)
            trouble = "it hit an internal error"
        log.info("Job %.10s %s.", name, f"is given up: {trouble}" if trouble else "is over")
        ending = {"trouble": trouble, "kept_until": int(time.time() + self._settings.keep)}
        job.taken = job.taken.model_copy(update=ending)
        # If this is not stored, the next start finds the job over or dismissed.
        with suppress(WriteError, OSError):
            await blocking(job.held.tidy)
            await blocking(job.held.write_taken, job.taken)
            job.used = await blocking(job.held.disk_used)
        job.is_running = False
        self._signal.notify()

    async def _keep_running(self, job: _Job) -> str | None:
        """Start the job's process until the job is over. Return why it was given up, if it was."""
        node, crashes = self._node, 0
        for pause in backing_off(_POLLS_BETWEEN_LOOKS * node.network.timing.poll):
            if trouble := await self._reason_to_give_up(job):
                return trouble
            launch = JobLaunch(
                key=bytes(node.key.key).hex(),
                network=node.network,
                home=str(node.connection.home.root),
                memory=self._settings.memory,
                threads=self._threads,
            )
            process = await blocking(JobProcess, job.held.path, launch)
            try:
                trouble = await self._watch(job, process)
            finally:
                with trio.CancelScope(shield=True):
                    await blocking(process.stop)
            if (code := process.exit_code()) == 0:
                return None
            crashes += code == CRASHED
            if trouble or code == UNUSABLE or crashes == _MOST_CRASHES:
                return trouble or "it cannot run the job from the data that it holds"
            log.warning("Job %s stopped, and will be started again.", job.held.path / "job.log")
            await self._rest(job, pause)
        raise AssertionError("the pauses never end")

    async def _watch(self, job: _Job, process: JobProcess) -> str | None:
        while process.exit_code() is None:
            if process.memory() > self._settings.memory:
                return "the job takes more memory than it gives one"
            if trouble := await self._reason_to_give_up(job):
                return trouble
            await self._rest(job, _POLLS_BETWEEN_LOOKS * self._node.network.timing.poll)
        return None

    async def _rest(self, job: _Job, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self._signal.until(lambda: job.is_stopped)

    async def _reason_to_give_up(self, job: _Job) -> str | None:
        name, view = job.taken.agreed.job, self._node.connection.view
        if job.is_stopped:
            return "its poster has asked it to stop"
        job.used = await blocking(job.held.disk_used)
        if name in rules.overgrown(self._settings.disk, self._disks()):
            return "the job has outgrown the disk that it has for it"
        if self._node.watch.now() > job.taken.request.terms.deadline + _CLOSING_SECONDS:
            return "the job's leases were not closed within a day of its deadline"
        with suppress(ChainError):
            # The job's process marks the folder before it closes the job itself.
            is_closed = await blocking(view.is_job_open, name) is False
            is_ours = await blocking(view.is_coordinated, name)
            if not is_ours or (is_closed and not job.held.folder.is_closing):
                return "its poster has taken the job back"
        return None

    def _find(self, caller: Contact, name: wire.JobName) -> _Job:
        if (job := self._jobs.get(name.job)) is None:
            raise PeerError("it does not hold the job")
        validate_caller(caller.address, job.taken.request.terms.poster)
        return job

    async def _status(self, caller: Contact, name: wire.JobName) -> wire.JobStatus:
        job = self._find(caller, name)
        progress = (await blocking(job.held.folder.progress_text)).decode(errors="replace")
        until = job.taken.kept_until or int(time.time() + self._settings.keep)
        return wire.JobStatus(progress=progress, trouble=job.taken.trouble, kept_until=until)

    async def _journal(self, caller: Contact, place: wire.JournalPlace) -> wire.JournalPage:
        journal = await blocking(self._find(caller, place).held.folder.journal_text)
        return await blocking(rules.journal_page, journal, place)

    async def _stop(self, caller: Contact, name: wire.JobName) -> wire.JobStatus:
        job = self._find(caller, name)
        job.is_stopped = True
        self._signal.notify()
        await self._signal.until(lambda: not job.is_running)
        return await self._status(caller, name)

    async def _forget(self, caller: Contact, name: wire.JobName) -> Done:
        if name.job in self._jobs:
            await self._stop(caller, name)
            await self._drop(self._find(caller, name))
        return Done()


def _store_for(job: _Job, caller: Contact, name: BlobName) -> BlobStore:
    validate_caller(caller.address, job.taken.request.terms.poster)
    for folder in (job.held.outputs, job.held.folder.blobs):
        if (folder / name.blob).exists():
            if folder not in job.stores:
                job.stores[folder] = BlobStore(folder)
            return job.stores[folder]
    raise PeerError("the blob is not here")
