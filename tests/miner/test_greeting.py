"""When a verifier's refusal of a new lease is final."""

from unittest.mock import Mock

import pytest

from market.protocol.lease import Party, Worklog
from market.protocol.machine import Outcome, Tick
from market.protocol.miner_lease import MINER_LEASE, Probe, take_up
from market.protocol.wire import Acknowledgement, Probed, RefusedError, Report
from tests.parties import DOMAIN, MINER, VERIFIER, make_lease, make_spec, named

PROBED = Probed(output=named("output"), state=named("state"))
REFUSAL = RefusedError("cannot fetch a blob", blames_task=False)


@pytest.mark.parametrize("relents", [True, False])
def test_a_refusal_counts_once_the_miner_can_serve_the_probes_inputs(monkeypatch, relents):
    def finish(key, result, now):
        ticked, _ = MINER_LEASE.step(state, Tick(), now)
        return MINER_LEASE.step(ticked, Outcome(ticked.agenda.running[key], result), now)[0]

    monkeypatch.setattr("market.protocol.delivering.Greeting", Mock())
    party = Party(MINER, MINER.address, DOMAIN, (VERIFIER.address,), poll=1)
    state = take_up(party, None, Worklog(make_lease(), make_spec(), DOMAIN), {}, 0)
    state = finish(VERIFIER.address, REFUSAL, 0)
    state = finish(Probe, PROBED, 1)
    assert not state.is_unwilling
    accepted = Acknowledgement(probed=PROBED, memory=1, report=Report())
    state = finish(VERIFIER.address, accepted if relents else REFUSAL, 2)
    assert (state.is_held(0), state.is_unwilling) == (relents, not relents)
