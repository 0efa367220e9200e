"""How often the dashboard asks the chain."""

from unittest.mock import Mock

import trio
from trio.testing import MockClock

from ledger.chain.contracts import Stake
from node.web.dashboard import poller as module
from tests.parties import NETWORK, WALLET


def test_with_nobody_looking_it_asks_once_a_minute_and_a_request_gets_a_fresh_look(monkeypatch):
    async def at_once(look):
        return look()

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lookout.run)
            await trio.sleep(100)
            before = books.catch_up.call_count
            await trio.sleep(3600)
            idle = books.catch_up.call_count
            assert 50 <= idle - before <= 60
            await lookout.attend()
            assert books.catch_up.call_count == idle + 1
            nursery.cancel_scope.cancel()

    monkeypatch.setattr(module, "_in_thread", at_once)
    books = Mock(read_history=lambda _: 5)
    lookout = module.NetworkPoller(books, Mock(network=NETWORK), lambda: Mock(resources=()))
    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_while_history_is_unread_an_accounts_balances_come_from_the_contract():
    view = Mock(credit=lambda _: 21, stake_of=lambda _: Stake(5, 2))
    lookout = module.NetworkPoller(Mock(unread_blocks=lambda: 9), view, Mock())
    lookout.look_at_chain()
    assert lookout.balances(WALLET) == (21, Stake(5, 2))
