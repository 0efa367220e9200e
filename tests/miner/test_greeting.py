"""When a verifier's refusal of a new lease is final."""

from unittest.mock import Mock

import pytest
import trio

from market.protocol.lease import Worklog
from market.protocol.wire import Acknowledgement, Probed, Report
from node.miner.committee import Committee
from node.net.peers import RefusedError
from node.system.waiting import Signal
from tests.parties import DOMAIN, NETWORK, VERIFIER, make_lease, make_spec, named

PROBED = Probed(output=named("output"), state=named("state"))


@pytest.mark.parametrize("relents", [True, False])
async def test_a_refusal_counts_once_the_miner_can_serve_the_probes_inputs(
    monkeypatch, autojump_clock, relents
):
    async def answer(*_):
        if not (committee.probed and relents):
            raise RefusedError("cannot fetch a blob", blames_task=False)
        return Acknowledgement(probed=PROBED, memory=1, report=Report())

    monkeypatch.setattr("node.miner.committee.Greeting", Mock())
    node = Mock(network=NETWORK, committee=lambda _: [VERIFIER], peers=Mock(call=answer))
    worklog = Worklog(make_lease(), make_spec(), DOMAIN)
    committee = Committee(node, None, worklog, Signal(), Mock())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(committee._keep_level, committee.members[VERIFIER.address])
        await trio.sleep(10)
        committee.probed = PROBED
        await trio.sleep(10)
        nursery.cancel_scope.cancel()
    assert (committee.holds(0), committee.is_unwilling) == (relents, not relents)
