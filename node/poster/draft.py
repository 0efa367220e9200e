"""A job that has been checked and priced on the poster's machine, before any money moves."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from market.blobs import WriteBlob
from market.errors import InputError
from market.jobfile import JobFile, JobSettings
from market.messages import Terms, new_salt
from market.network import Network, Tariff
from market.pacing import most_units
from market.pricing import Costs, default_max_price, verifier_fee
from market.record import Digest
from market.spec import FULL_COVERAGE, MAX_TASK_SECONDS, Spec
from market.work.plan import Prepared, Training
from node.connection import Connection
from node.home import Home
from node.net.survey import survey
from node.poster.duration import Durations, measure_own_speed
from node.poster.folder import JobFolder, JobRecord
from node.poster.quote import Quote
from node.store import BlobStore

_SLOW_MINER = 10
"""A miner may be this many times slower than the poster's machine."""
_SLOW_LINK = 1_000_000
"""Bytes a second."""


@dataclass(frozen=True)
class Draft:
    job: JobSettings
    store: BlobStore
    prepared: Prepared
    training: Training

    @property
    def durations(self) -> Durations:
        return Durations.of(self.prepared, self.training)

    def spec(self, tariff: Tariff) -> Spec:
        training, prepared = self.training, self.prepared
        units = max(phase.steps for phase in training.phases)
        if self.job.train.balance and training.shards > 1:
            units = most_units(units)
        size = max(self.store.path(b).stat().st_size for b in (prepared.work, *training.inputs))
        largest = max(size, prepared.max_blob_bytes)
        computing = units * prepared.step_seconds + prepared.round_seconds
        seconds = _SLOW_MINER * computing + largest / _SLOW_LINK
        return Spec(
            kind="training",
            work=prepared.work,
            inputs=training.inputs,
            probe=training.probe(prepared.checkpoint),
            effort=prepared.effort,
            task_units=units,
            task_seconds=min(MAX_TASK_SECONDS, math.ceil(max(tariff.timing.task, seconds))),
            max_blob_bytes=largest,
            coverage=round(self.job.audit.coverage * FULL_COVERAGE),
            accepts_inexact=self.job.audit.inexact,
            miners=tuple(dict.fromkeys(self.job.miners.only)),
            device=self.job.miners.device,
            memory=self.job.miners.memory or 0,
        )

    def quote(self, tariff: Tariff) -> Quote:
        """On a network, this asks for live prices and may wait a few seconds. Raises as `costs`."""
        supply = None
        # On a private network the only member's key at hand may be locked.
        with suppress(InputError):
            supply = survey(tariff) if isinstance(tariff, Network) else None
        return Quote(
            tariff=tariff,
            spec=self.spec(tariff),
            costs=self.costs(tariff),
            rounds=len(self.training.rounds),
            durations=self.durations,
            own_speed=measure_own_speed(),
            supply=supply,
        )

    def costs(self, tariff: Tariff) -> Costs:
        """Raises `InputError` if the budget may not be enough."""
        spec, pay, budget = self.spec(tariff), self.job.pay, self.job.pay.escrow(tariff)
        rate = tariff.going_rate if budget or not tariff.takes_free_jobs else 0
        stated = None if pay.max_price is None else tariff.parse(pay.max_price)
        costs = Costs(
            shards=self.training.shards,
            units=self.training.steps,
            max_price=default_max_price(rate, spec) if stated is None else stated,
            fees=verifier_fee(rate, spec) * tariff.committee_size,
        )
        if not budget and rate:
            raise InputError(
                f"A budget of nothing is too small, since this network takes no free jobs. The job "
                f"can cost {tariff.show(costs.least_budget)}: raise pay.budget."
            )
        if budget < costs.least_budget:
            raise InputError(
                f"The budget of {tariff.show(budget)} is too small: the job can cost "
                f"{tariff.show(costs.least_budget)}. Raise pay.budget, or lower train.steps."
            )
        return costs

    def terms(self, network: Network, poster: str, now: int) -> Terms:
        spec, costs = self.spec(network), self.costs(network)
        slowest = _SLOW_MINER * self.durations.on_equals
        lasting = max(network.timing.job, 2 * slowest + 4 * spec.quiet_seconds)
        return Terms(
            poster=poster,
            spec=spec.digest,
            committee=network.committee,
            threshold=network.threshold,
            shards=self.training.shards,
            budget=self.job.pay.escrow(network),
            max_price=costs.max_price,
            fee=costs.fees // network.committee_size,
            deadline=now
            + math.ceil(min(lasting, network.timing.longest_job - network.timing.chain)),
            salt=new_salt(),
        )


def draft_job(home: Home, job: JobFile) -> AbstractContextManager[Draft]:
    """Reads the data, builds the model and runs a few steps."""
    from market.work.prepare import prepare

    return open_draft(home, job, partial(prepare, job))


@contextmanager
def open_draft(
    home: Home, job: JobSettings, prepare: Callable[[WriteBlob, Path], Prepared]
) -> Iterator[Draft]:
    """`prepare` gets a scratch folder too. The draft's blobs last until the exit."""
    home.jobs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="draft-", dir=home.jobs) as folder:
        store = BlobStore(Path(folder) / "blobs")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            prepared = prepare(store.write, Path(scratch))
        yield Draft(job, store, prepared, Training.decode(store.read(prepared.work)))


def file_job(
    home: Home, draft: Draft, connection: Connection, name: str, out: Callable[[Digest], Path]
) -> JobFolder:
    """Store the job before its escrow is opened, so that the money can always be found again.

    `out` gives the output folder for the job's id.
    """
    network = connection.network
    terms = draft.terms(network, connection.key.address, connection.view.chain.now())
    job = terms.digest(network.domain)
    _validate_out(out(job).absolute())
    record = JobRecord(
        id=job,
        name=name,
        created=int(time.time()),
        network=network,
        terms=terms,
        spec=draft.spec(network),
        prepared=draft.prepared,
        rounds=len(draft.training.rounds),
        follows_pace=draft.job.train.balance,
        max_cost=draft.costs(network).max_cost(terms.budget),
        out=str(out(job).absolute()),
    )
    folder = JobFolder(home.jobs / job)
    folder.path.mkdir()
    draft.store.folder.rename(folder.blobs)
    folder.write_record(record)
    return folder


def _validate_out(out: Path) -> None:
    if any(out.glob("*model.safetensors")):
        raise InputError(f"{out} already holds a model. Choose another folder with --out.")
    existing = next(path for path in (out, *out.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {existing}. Choose another folder with --out.")
