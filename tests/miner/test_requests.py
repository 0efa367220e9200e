"""What a miner's lease makes of requests that are repeated, or that come in floods."""

from dataclasses import replace
from unittest.mock import Mock

from market.protocol.delivering import MemberView
from market.protocol.lease import Party, Worklog
from market.protocol.machine import MAX_WAITING, Asked, Outcome, Reply, Tick
from market.protocol.miner_lease import MINER_LEASE, take_up
from market.protocol.wire import ASSIGN, DELIVER, RELEASE, Acknowledgement, Done, Release, Report
from tests.parties import DOMAIN, MINER, POSTER, STRANGER, VERIFIER, next_order
from tests.verifier.audits import history

PARTY = Party(MINER, MINER.address, DOMAIN, (VERIFIER.address,), poll=1)


def tell(state, events):
    """Return the state after the events, and each request's answer."""
    replies = {}
    for event in events:
        state, actions = MINER_LEASE.step(state, event, 1)
        replies |= {each.asked: each.result for each in actions if isinstance(each, Reply)}
    return state, replies


def test_a_verifier_that_asks_twice_for_release_still_gets_every_result(monkeypatch):
    monkeypatch.setattr("market.protocol.delivering.Greeting", Mock())
    members = {VERIFIER.address: MemberView(tasks=5, is_in_doubt=False)}
    state = replace(take_up(PARTY, None, history(5), {}, 0), members=members)
    release = Release(lease=state.log.lease.id, tasks=2)
    requests = [Asked(release, at, VERIFIER.address, RELEASE) for at in (0.5, 1)]
    state, _ = tell(state, requests)
    held, answers = 2, {}
    for _ in range(8):
        if start := state.agenda.running.get(VERIFIER.address):
            held += start.work.method is DELIVER
            report = Report(tasks=held)
            greeted = Acknowledgement(probed=None, memory=1, report=report)
            state, replies = tell(
                state, [Outcome(start, report if start.work.method is DELIVER else greeted)]
            )
            answers |= replies
    assert (held, answers) == (5, dict.fromkeys(requests, Done()))


def test_only_the_posters_orders_wait_and_only_so_many():
    members = {VERIFIER.address: MemberView(tasks=0, is_in_doubt=False)}
    state = replace(take_up(PARTY, Mock(), history(0), {}, 0), members=members)
    state.agenda.pauses[VERIFIER.address] = 100, 0
    orders = [
        Asked(next_order(state.log), 1, POSTER.address, ASSIGN) for _ in range(MAX_WAITING + 3)
    ]
    forged = Asked(next_order(state.log, key=STRANGER), 1, STRANGER.address, ASSIGN)
    state, replies = tell(state, [Tick(), *orders, forged])
    assert state.agenda.requests == orders[3:]
    assert "not signed by" in str(replies[forged])
    assert all("too many requests" in str(replies[order]) for order in orders[:3])


def test_a_member_that_is_ending_the_lease_backs_no_new_task():
    """With one member that the miner cannot hear, its final voucher would make a threshold."""
    log = history(0)
    lease = replace(log.lease, terms=log.lease.terms.model_copy(update={"threshold": 2}))
    willing = MemberView(tasks=0, is_in_doubt=False)
    members = {
        VERIFIER.address: willing,
        STRANGER.address: willing,
        "third": MemberView(objection="no"),
    }
    state = replace(take_up(PARTY, None, Worklog(lease, log.spec, DOMAIN), {}, 0), members=members)
    state.agenda.pauses.update(dict.fromkeys(members, (100, 0)))
    assert state.is_vouching
    state, _ = tell(state, [Asked(Release(lease=lease.id, tasks=0), 1, VERIFIER.address, RELEASE)])
    assert (state.is_vouching, state.leaving) == (False, None)


def test_a_greeting_that_is_lost_is_repeated_before_a_restored_verifier_gives_up(monkeypatch):
    monkeypatch.setattr("market.protocol.delivering.Greeting", Mock())
    log = history(1)
    state, _ = tell(take_up(PARTY, None, log, {VERIFIER.address: Mock()}, 0), [Tick()])
    assert state.agenda.running[VERIFIER.address].work.seconds <= log.spec.quiet_seconds / 4
