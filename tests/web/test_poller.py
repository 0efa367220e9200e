"""These tests check what the dashboard asks the chain and the verifiers, and how often."""

from unittest.mock import Mock

import trio
from trio.testing import MockClock

from ledger.chain.contracts import Stake
from node.web.dashboard import poller as module
from node.web.dashboard.coordinators import Coordinators, Holder
from tests.parties import NETWORK, WALLET


def view_of(**methods):
    return Mock(network=NETWORK, seats=lambda: (0, NETWORK.committee, 1), **methods)


def test_an_idle_poller_asks_once_a_minute_and_a_request_gets_fresh_data(monkeypatch):
    async def at_once(call):
        return call()

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.run)
            await trio.sleep(100)
            before = books.follow.call_count
            await trio.sleep(3600)
            idle = books.follow.call_count
            assert 50 <= idle - before <= 60
            await poller.note_request()
            assert books.follow.call_count == idle + 1
            assert [poller.is_replayable(name) for name in ("exact 1", "exact 2")] == [True, False]
            nursery.cancel_scope.cancel()

    monkeypatch.setattr(module, "_in_thread", at_once)
    books = Mock(reader=lambda _: Mock(read_history=lambda: 5))
    monkeypatch.setattr(module, "current_network", lambda network: network)
    poller = module.NetworkPoller(
        books, view_of(), lambda _: Mock(resources=(), classes=(["exact 1"],)), Mock()
    )
    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_while_history_is_unread_an_accounts_balances_come_from_the_contract():
    view = view_of(credit=lambda _: 21, stake_of=lambda _: Stake(5, 2))
    poller = module.NetworkPoller(Mock(unread_blocks=lambda: 9), view, Mock(), Mock())
    poller.poll_chain()
    assert poller.balances(WALLET) == (21, Stake(5, 2))


def test_another_homes_coordinator_is_looked_up_only_while_its_job_is_viewed():
    view = view_of(hand_off=Mock(return_value=Mock(coordinator=WALLET)))
    view.is_coordinated.side_effect = [True, False]
    coordinators, seen = Coordinators(Mock(), Mock(), view, Mock()), []
    for is_viewed in (False, True, False, True, True):
        if is_viewed:
            coordinators.want("job")
        coordinators.read_contract()
        seen.append(coordinators.holders.get("job"))
    assert seen == [None, *[Holder(WALLET, False)] * 2, *[Holder(WALLET, True)] * 2]
    assert view.hand_off.call_count == 1
