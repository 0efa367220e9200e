"""A member reaches the log server with blocking calls, as it would a chain's endpoint."""

import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress

import trio
from eth_account.signers.local import LocalAccount

from ledger.chain.client import ChainError, RevertedError
from ledger.private.rules import Call, Page
from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.wire import Done, Method, Q, R, RefusedError
from market.settings.network import Network
from node.net.overlay import open_visit
from node.net.peers import Peers
from node.private import log_server

_ANSWER_SECONDS = 10
_RESTART_SECONDS = 60
"""A server that has answered before gets this long to come back."""


class LogClient:
    def __init__(self, network: Network, key: LocalAccount) -> None:
        self._server = network.verifiers[0].address
        self.name = f"the network's first verifier, {self._server}"
        self._pause = network.timing.poll
        self._is_reached = False
        self._thread = _DialingThread(network, key)
        weakref.finalize(self, self._thread.stop).atexit = False

    def head(self) -> Page:
        return self._ask(log_server.LOG_HEAD, Done())

    def pages(self, first: int, last: int) -> list[Page]:
        span = log_server.PageRange(first=first, last=last)
        return list(self._ask(log_server.LOG_PAGES, span).pages)

    def is_job_open(self, job: Digest) -> bool | None:
        return self._ask(log_server.LOG_JOB, log_server.JobName(job=job)).is_open

    def write(self, caller: str, call: Call) -> Page:
        """Append a call to the log. The server identifies the caller by the connection."""
        ruling = self._ask(log_server.LOG_WRITE, log_server.Motion(call=call))
        if ruling.page is None:
            raise RevertedError(ruling.broken_rule, {})
        return ruling.page

    def _ask(self, method: Method[Q, R], request: Q) -> R:
        give_up = time.monotonic() + _RESTART_SECONDS * self._is_reached
        while True:
            try:
                answer = self._thread.call(self._server, method, request)
            except RefusedError as error:
                reason = str(error).rstrip(".")
                raise ChainError(f"Refused by {self.name}: {reason}.") from None
            except PeerError:
                if time.monotonic() > give_up:
                    self._is_reached = False
                    raise ChainError(
                        f"Cannot reach {self.name}, which keeps its log. Start that node with "
                        "`tensorbid node run`, or check its peer in network.toml."
                    ) from None
            else:
                self._is_reached = True
                return answer
            # Only a thread that trio started can be cancelled.
            with suppress(RuntimeError):
                trio.from_thread.check_cancelled()
            time.sleep(self._pause)


class _DialingThread:
    """This runs a host that only dials, in a trio loop on a thread of its own."""

    def __init__(self, network: Network, key: LocalAccount) -> None:
        self._running: Future[tuple[trio.lowlevel.TrioToken, Peers]] = Future()
        self._scope = trio.CancelScope()
        threading.Thread(target=trio.run, args=(self._run, network, key), daemon=True).start()

    def call(self, verifier: str, method: Method[Q, R], request: Q) -> R:
        token, peers = self._running.result(_RESTART_SECONDS)
        arguments = (peers.verifiers[verifier], method, request, _ANSWER_SECONDS)
        return trio.from_thread.run(lambda: peers.call(*arguments), trio_token=token)

    def stop(self) -> None:
        self._running.add_done_callback(lambda r: r.result()[0].run_sync_soon(self._scope.cancel))

    async def _run(self, network: Network, key: LocalAccount) -> None:
        with self._scope:
            async with open_visit(key, network) as overlay:
                token = trio.lowlevel.current_trio_token()
                self._running.set_result((token, overlay.peers))
                await trio.sleep_forever()
