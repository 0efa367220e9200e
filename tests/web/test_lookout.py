"""How often the dashboard asks the chain."""

from unittest.mock import Mock

import trio
from trio.testing import MockClock

from node.web.dashboard import lookout as module
from tests.parties import NETWORK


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
    books = Mock(unread_blocks=lambda: 0)
    lookout = module.Lookout(books, Mock(network=NETWORK), lambda: Mock(resources=()))
    trio.run(main, clock=MockClock(autojump_threshold=0))
