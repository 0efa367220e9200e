"""Runs a state machine on trio: feeds it events, and carries out its actions."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic

import trio

from market.base.errors import PeerError, TensorbidError
from market.protocol import machine
from market.protocol.lease import Lease
from market.protocol.machine import Asked, ChainView, Machine, Outcome, S, Send, Start, Tick
from market.protocol.wire import ASSIGN, EVIDENCE, RELEASE, Method
from node.net.host import Contact
from node.runtime.context import NodeContext
from node.system.waiting import Signal

log = logging.getLogger(__name__)

_ASKED_OF_PARTIES = (ASSIGN, EVIDENCE, RELEASE)


class MachineDriver(Generic[S]):
    """A subclass does its machine's own work in `carry_out`, and takes its actions in `act`."""

    def __init__(self, node: NodeContext, rules: Machine[S], state: S) -> None:
        self.node = node
        self.state = state
        self.contacts: dict[str, Contact] = {}
        """Where the lease's poster and miner are, by address. A verifier's key may be either."""
        self._rules = rules
        self._nursery: trio.Nursery | None = None
        self._scopes: dict[Start, trio.CancelScope] = {}
        self._alarm = trio.CancelScope()
        self._replies: dict[Asked, object] = {}
        self._is_closed = False
        self._signal = Signal()

    async def carry_out(self, work: Any) -> object:
        raise NotImplementedError

    def act(self, action: Any) -> None:
        raise NotImplementedError

    def tell(self, event: object) -> None:
        self.state, actions = self._rules.step(self.state, event, trio.current_time())
        self._alarm.deadline = self.state.agenda.wake_at
        for action in actions:
            match action:
                case Start():
                    self._scopes[action] = trio.CancelScope()
                    if self._nursery:
                        self._nursery.start_soon(self._run, action)
                case machine.Cancel(start):
                    self._scopes.get(start, trio.CancelScope()).cancel()
                case machine.Reply(asked, result):
                    if asked in self._replies:
                        self._replies[asked] = result
                case machine.Note(text, level):
                    log.log(level, "%s", text)
                case machine.Transition(target=phase, reason=reason):
                    log.debug("%s, since %s.", phase, reason)
                case _:
                    self.act(action)
        self._signal.notify()

    def demand(self, request: object) -> None:
        """Make a request of the node's own whose answer does not matter."""
        self.tell(Asked(request, trio.current_time()))

    async def ask(
        self, request: object, caller: str = "", method: Method[Any, Any] | None = None
    ) -> Any:
        """Return the machine's answer to a request, or raise its refusal."""
        asked = Asked(request, trio.current_time(), caller, method)
        self._replies[asked] = None
        try:
            if not self._is_closed:
                self.tell(asked)
            await self._signal.until(lambda: self._replies[asked] is not None or self._is_closed)
        finally:
            result = self._replies.pop(asked)
        if isinstance(result, TensorbidError):
            raise result
        if result is None:
            raise PeerError("the lease is closed")
        return result

    async def until(self, condition: Callable[[S], object]) -> None:
        await self._signal.until(lambda: condition(self.state))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[trio.Nursery]:
        """Do the machine's work until the block ends. Work that was started earlier begins now."""
        try:
            async with trio.open_nursery() as nursery:
                self._nursery, self._is_closed = nursery, False
                for start in self._scopes:
                    nursery.start_soon(self._run, start)
                nursery.start_soon(self._keep_time)
                try:
                    self.tell(Tick())
                    yield nursery
                finally:
                    self._nursery, self._is_closed = None, True
                    self._signal.notify()
                nursery.cancel_scope.cancel()
        finally:
            self._scopes.clear()

    def look_at_chain(self, lease: Lease) -> None:
        watch = self.node.watch
        view = ChainView(watch.now() > lease.terms.deadline, not watch.trouble, watch.block_seconds)
        if view != self.state.chain:
            self.tell(view)

    async def follow(self, lease: Lease) -> None:
        """Keep the machine's view of the chain current, and return once the lease is closed."""
        watch = self.node.watch
        watch.follow(lease.id)
        while lease.id in watch.open_leases:
            self.look_at_chain(lease)
            await watch.signal.changed()

    async def _keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.state.agenda.wake_at) as self._alarm:
                await trio.sleep_forever()
            self.tell(Tick())

    async def _run(self, start: Start) -> None:
        result: object = None
        try:
            with self._scopes[start]:
                work = start.work
                result = await (
                    self._send(work) if isinstance(work, Send) else self.carry_out(work)
                )
        except TensorbidError as error:
            log.debug("The work under %s failed: %s", start.key, error)
            result = error
        except Exception:
            if start.asked is None or start.asked.method is None:
                raise
            # No stranger's request may end the work on a lease.
            log.exception("Answering `%s` failed.", start.asked.method.name)
            result = PeerError("the node hit an internal error")
        del self._scopes[start]
        self.tell(Outcome(start, result))

    async def _send(self, send: Send) -> object:
        known = self.contacts if send.method in _ASKED_OF_PARTIES else self.node.peers.verifiers
        if (contact := known.get(send.to)) is None:
            raise PeerError(f"{send.to} has not said where it is")
        return await self.node.peers.call(contact, send.method, send.request, send.seconds)
