"""What a caller does when verifiers ask for its evidence while it is still making calls."""

import math
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from market.base.blobs import digest_of
from market.protocol.attestation import attestation
from market.protocol.lease import LeaseState, Party
from market.protocol.runs import reply_digest, transcript
from market.protocol.signing import sign
from market.protocol.wire import CALL, LiveReply
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from node.poster.hiring.lease import PosterLeaseDriver
from node.poster.stages.interface import PipelinePlan, ShardCall, Stage
from node.poster.stages.live_lease import LiveLease
from node.poster.stages.shard_queue import KnownMiner, ShardQueue
from tests.parties import (
    DOMAIN,
    MINER,
    NETWORK,
    POSTER,
    answer,
    make_lease,
    make_spec,
    make_terms,
    named,
    next_order,
)

REPLY = b"reply"
MEMBERS = ("first", "second", "third")


class Caller:
    """This caller has one lease, with a threshold of two verifiers. Its miner always answers."""

    def __init__(self, folder):
        terms = make_terms().model_copy(update={"committee": MEMBERS, "threshold": 2})
        self.lease, self.store = replace(make_lease(), terms=terms), BlobStore(folder)
        posting = SimpleNamespace(spec=make_spec(kind="stage"), terms=terms)
        blobs = JobBlobs(named("job"), posting, self.store, *[None] * 3)
        node = Mock(key=POSTER, domain=DOMAIN, network=NETWORK, committee=lambda _: [])
        node.party = lambda _: Party(POSTER, POSTER.address, DOMAIN, (), poll=1)
        node.peers.verifiers = {}
        node.peers.call, self.replies = self._answer, []
        context = Mock(node=node, blobs=blobs, pool=AsyncMock())
        context.pool.wait_for_committee.return_value = False
        self.driver = PosterLeaseDriver(
            node, blobs, Mock(), self.lease, Mock(address=MINER.address)
        )
        self.driver.append(answer(next_order(self.driver.worklog)))
        plan = PipelinePlan("", named("work"), (Stage(),), Stage(), (), 1, 10, 1 << 20)
        miners = {MINER.address: KnownMiner(is_proven=True)}
        self.recruiter = Mock(has_successor=lambda _: False)
        self.queue = ShardQueue(0, plan, context, self.recruiter, miners, Mock())

    async def call(self):
        """Return the reply, or None if the caller was given none."""
        self.queue.submit(ShardCall(b"call", 1), future := Future())
        await trio.sleep(1)
        return future.result() if future.done() else None

    async def _answer(self, _miner, method, request, _seconds):
        if method is not CALL:
            return None
        self.replies.append(reply_digest(REPLY))
        replies = digest_of(transcript(request.order.task.inputs[0], self.replies))
        claim = attestation(request.order, replies, DOMAIN)
        return LiveReply(data=REPLY, signature=sign(claim, MINER, DOMAIN).signature)


@pytest.fixture
def calling(tmp_path, monkeypatch):
    @asynccontextmanager
    async def calling():
        caller = Caller(tmp_path)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(caller.queue._use, caller.driver)
            yield caller
            nursery.cancel_scope.cancel()

    monkeypatch.setattr(LiveLease, "seal_at", math.inf)
    return calling


async def test_the_calls_of_an_open_task_are_served_with_its_attestation(calling, autojump_clock):
    """A cheat that has its lease closed before the task is sealed will not serve them."""
    async with calling() as caller:
        logs = []
        for _ in range(2):
            await caller.call()
            (attested,) = caller.queue.evidence(caller.lease.id, MEMBERS[0])
            logs.append(attested.order.task.inputs[0])
            assert caller.store.read(logs[-1])
        assert logs[0] not in caller.store
        await caller.call()
        caller.queue.settle(replace(caller.lease, state=LeaseState.FINISHED))
        await trio.sleep(1)
        assert logs[1] not in caller.store


async def test_no_reply_is_used_once_a_threshold_has_heard_the_evidence(calling, autojump_clock):
    """They may close the lease now, so no bond stands behind a later attestation."""
    async with calling() as caller:
        for _ in range(2):
            caller.queue.evidence(caller.lease.id, MEMBERS[0])
            assert await caller.call() == REPLY
        caller.queue.evidence(caller.lease.id, MEMBERS[1])
        assert await caller.call() is None
        caller.recruiter.release.assert_called_once()
