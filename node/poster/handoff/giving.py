"""Finds a coordinator for a job, escrows the job for it, and gives it the job's data."""

import secrets
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ledger.chain.client import RevertedError
from ledger.chain.transaction import NoGasError
from ledger.keys import new_key
from market.base.errors import InputError, PeerError, TensorbidError
from market.base.record import Record
from market.protocol import coordinator_wire as wire
from market.protocol.hand_off import lack_of_capacity
from market.protocol.spec import Spec
from market.protocol.wire import BlobName, Done, RefusedError
from market.settings.network import Network, Tariff
from node.blobs.store import BlobStore
from node.blobs.transfer import serve_blobs
from node.net.host import Contact
from node.net.overlay import open_visit
from node.net.presence import Presence
from node.poster.batch.plan import BatchPlan
from node.poster.handoff.contents import blobs_in, numbered, transfer_seconds
from node.poster.handoff.link import asking, open_link
from node.poster.hiring.quote import why_no_hand_off
from node.poster.job import escrow
from node.poster.records.custody import job_key
from node.poster.records.folder import JobFolder, JobState, Progress
from node.poster.scheduler import Draft
from node.poster.training.run import TrainingPlan
from node.runtime.connection import Connection
from node.system.home import Home
from node.system.waiting import each, run_trio

_ANSWER_SECONDS = 10
_LISTED_BLOB_BYTES = 70
_SPARE_BYTES = 1 << 20
_LINE_BYTES = 4096
"""A result takes about this much in the journal and its spare copy."""
_KEPT_CHECKPOINTS = 4


class Choice(NamedTuple):
    coordinator: str
    keep_seconds: int


def validate_network(tariff: Tariff) -> None:
    if reason := why_no_hand_off(tariff):
        raise InputError(reason)


def choose_coordinator(home: Home, network: Network, draft: Draft) -> Choice:
    """Return a random one of the verifiers that would take the job now."""

    async def ask() -> dict[str, wire.Capacity | TensorbidError]:
        async with open_visit(new_key(), network, Presence(folder=home.poster_data)) as overlay:
            peers = overlay.peers
            call = partial(
                peers.call, method=wire.CAPACITY, request=Done(), seconds=_ANSWER_SECONDS
            )
            answers = await each(partial(call, peer) for peer in peers.committee)
            return {p.address: a for p, a in zip(peers.committee, answers, strict=True)}

    rounds = draft.totals.get("rounds", 0)
    disk = _disk_needed(draft.store, draft.plan, draft.spec(network), draft.outline.shards, rounds)
    able, reasons = [], []
    for address, answer in run_trio(ask).items():
        if not isinstance(answer, wire.Capacity):
            is_refusal = isinstance(answer, RefusedError)
            reasons.append(f"{address:.10} does not {'offer it' if is_refusal else 'answer'}")
        elif lack := lack_of_capacity(answer, disk):
            reasons.append(f"{address:.10} says that {lack}")
        else:
            able.append(Choice(address, answer.keep_seconds))
    if not able:
        raise TensorbidError(
            f"No verifier takes the hand-off: {'; '.join(reasons)}. Nothing was escrowed. Leave "
            "out --hand-off, or try later. A verifier offers it with [coordinator] in node.toml."
        )
    return secrets.choice(able)


def hand_over(folder: JobFolder, wallet: Connection) -> None:
    """Return once the coordinator holds the job. It can be called again after any failure."""
    record = folder.record()
    key = job_key(wallet.key, record.terms.salt)
    with asking(folder, _ANSWER_SECONDS):
        folder.custody.write_key(key)
        wallet.account.flush()
        if wallet.view.is_job_open(record.id) is None:
            try:
                escrow(record, replace(wallet, key=key))
            except (InputError, NoGasError, RevertedError) as error:
                # After any other error the transaction may yet be mined, so the job pauses.
                failure = f"{error} Nothing was escrowed."
                folder.write_progress(Progress(state=JobState.FAILED, error=failure))
                folder.custody.remove()
                raise TensorbidError(failure) from None
        run_trio(partial(_send, folder, wallet, f"0x{bytes(key.key).hex()}"))


async def _send(folder: JobFolder, wallet: Connection, key: str) -> None:
    async def store_for(caller: Contact, name: BlobName) -> BlobStore:
        if (caller.address, name.job) != (link.address, wire.channel_of(record.id)):
            raise PeerError("only the job's coordinator may read its blobs")
        return store

    async with open_link(wallet.home, wallet.network, folder) as link:
        record, store = link.record, link.store
        plan = folder.plan(BatchPlan) if record.inputs else folder.plan(TrainingPlan)
        disk = _disk_needed(store, plan, record.spec, record.terms.shards, record.rounds)
        listing = wire.BlobList(blobs=tuple(blobs_in(store.folder)))
        request = wire.Handover(
            terms=record.terms,
            spec=record.spec,
            key=key,
            plan=store.write((numbered(plan) if isinstance(plan, BatchPlan) else plan).encode()),
            blobs=store.write(listing.encode()),
            disk=disk,
            units=record.units,
        )
        serve_blobs(link.peers, store_for)
        try:
            status = await link.call(wire.HAND_OVER, request, transfer_seconds(disk))
        except PeerError as error:
            heard = await link.note_failure(error)
        else:
            heard = await link.note_status(status)
    if heard.trouble:
        raise TensorbidError(heard.trouble)


def _disk_needed(store: BlobStore, plan: Record, spec: Spec, shards: int, rounds: int) -> int:
    """Estimate a job's bytes at its end. A batch job's outputs are taken to be like its inputs."""
    sizes = (store.path(blob).stat().st_size for blob in blobs_in(store.folder))
    inputs = sum(max(size, wire.LEAST_BLOB_BYTES) + _LISTED_BLOB_BYTES for size in sizes)
    if isinstance(plan, TrainingPlan):
        results = rounds * (shards + 1) * (plan.prepared.update_bytes + 2 * _LINE_BYTES)
        outputs = results + _KEPT_CHECKPOINTS * spec.max_blob_bytes
    else:
        assert isinstance(plan, BatchPlan)
        outputs = 2 * inputs + len(plan.names) * _LINE_BYTES
    return inputs + 3 * len(plan.encode()) + outputs + _SPARE_BYTES
