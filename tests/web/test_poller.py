"""These tests check how often the dashboard asks the chain."""

from unittest.mock import Mock

import trio
from trio.testing import MockClock

from ledger.chain.contracts import Stake
from node.web.dashboard import poller as module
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
            nursery.cancel_scope.cancel()

    monkeypatch.setattr(module, "_in_thread", at_once)
    books = Mock(reader=lambda _: Mock(read_history=lambda: 5))
    monkeypatch.setattr(module, "current_network", lambda network: network)
    poller = module.NetworkPoller(books, view_of(), lambda _: Mock(resources=()))
    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_while_history_is_unread_an_accounts_balances_come_from_the_contract():
    view = view_of(credit=lambda _: 21, stake_of=lambda _: Stake(5, 2))
    poller = module.NetworkPoller(Mock(unread_blocks=lambda: 9), view, Mock())
    poller.poll_chain()
    assert poller.balances(WALLET) == (21, Stake(5, 2))
