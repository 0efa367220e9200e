"""Turn a job's file into a draft, and a draft into a stored job."""

import fcntl
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from market.base.errors import InputError
from market.base.record import Digest
from market.protocol.messages import HandOff
from market.settings.jobfile import BatchFile, JobFile
from market.settings.network import Tariff
from node.blobs.store import BlobStore
from node.operator.config import load_network
from node.poster.batch.draft import BatchDraft
from node.poster.batch.inputs import find_inputs
from node.poster.output.destination import validate_out
from node.poster.records.custody import job_key
from node.poster.records.folder import JobFolder, JobRecord
from node.poster.scheduler import Draft
from node.poster.training.run import TrainingDraft
from node.runtime.connection import Connection
from node.system.home import Home

D = TypeVar("D", bound=Draft)
_PREFIX = "draft-"


def draft_job(
    home: Home, job: JobFile | BatchFile, tariff: Tariff | None = None
) -> AbstractContextManager[Draft]:
    """Read the data and run a little of the job. A batch job also asks which miners are online."""
    if isinstance(job, BatchFile):
        inputs = find_inputs(job.task.inputs)
        return open_draft(home, partial(BatchDraft.make, job, inputs, tariff or Tariff(), home))
    from node.poster.models import prepare

    return open_draft(home, partial(TrainingDraft.make, job, partial(prepare, job)))


@contextmanager
def open_draft(home: Home, make: Callable[[BlobStore, Path], D]) -> Iterator[D]:
    """Call `make` with a blob store and a scratch folder. The blobs last until the block ends."""
    with draft_folder(home) as folder:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = make(BlobStore(Path(folder) / "blobs"), Path(scratch))
        yield draft


def draft_folder(home: Home) -> "tempfile.TemporaryDirectory[str]":
    """Return a new folder, locked while it lives, and remove those that killed processes left."""
    home.jobs.mkdir(parents=True, exist_ok=True)
    for other in home.jobs.glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            if any(other.iterdir()):  # An owner locks its folder before it writes to it.
                stack.callback(os.close, lock := os.open(other, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    folder = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=home.jobs)
    lock = os.open(folder.name, os.O_RDONLY)
    weakref.finalize(folder, os.close, lock)
    # A file system that refuses this lock also refuses the one that removal needs.
    with suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_SH)
    return folder


def file_job(
    home: Home,
    draft: Draft,
    connection: Connection,
    name: str,
    out: Callable[[Digest], Path] | None = None,
    coordinator: str | None = None,
) -> JobFolder:
    """Store the job before its escrow is opened, so that the money can always be found again.

    `out` gives the output folder for the job's id. By default it is inside the job's own. A draft
    that `hands_off` needs a `coordinator`.
    """
    network = connection.network
    network.validate_current()
    wallet = connection.key
    terms = draft.terms(network, wallet.address, connection.view.chain.now())
    key = job_key(wallet, terms.salt) if coordinator else wallet
    terms = terms.model_copy(update={"poster": key.address})
    job, hand_off = terms.digest(network.domain), None
    if coordinator:
        fee = draft.coordinator_fee(network)
        hand_off = HandOff(job=job, sponsor=wallet.address, coordinator=coordinator, fee=fee)
    folder = JobFolder(home.jobs / job)
    place = (out(job) if out else folder.path / "out").absolute()
    validate_out(place, draft.plan)
    record = JobRecord(
        id=job,
        name=name,
        created=int(time.time()),
        network=network,
        terms=terms,
        spec=draft.spec(network),
        max_cost=draft.max_cost(network),
        out=str(place),
        units=draft.planned_units,
        hand_off=hand_off,
        **draft.totals,
    )
    folder.path.mkdir()
    draft.store.folder.rename(folder.blobs)
    folder.write_plan(draft.plan)
    with suppress(InputError):
        if load_network(home).rpc_url == network.rpc_url:
            folder.follows_network.touch()
    if hand_off:
        folder.custody.write_key(key)
    folder.write_record(record)
    return folder
