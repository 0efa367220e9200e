"""Serves an ASGI application inside a trio program, with the guards that every route needs."""

import logging
import math
import os
import re
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from market.base.errors import TensorbidError
from node.operator.web_address import HttpAddress
from node.web.callers import Caller

log = logging.getLogger(__name__)

Refuse = Callable[[int, str], Response]

ANY_NAME = "*"
MAX_CONNECTIONS = 128
_IDLE_SECONDS = 10
_STALL_SECONDS = 30
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::[0-9]{1,5})?")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = Headers(
    {
        "Content-Security-Policy": _POLICY,
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
).raw


def error_response(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


async def serve_http(
    app: ASGIApp,
    address: HttpAddress,
    names: Collection[str] = (),
    refuse: Refuse = error_response,
    task_status: Any = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. The task starts with its address, since port 0 picks a free port.

    A request must name the server by an IP address, as localhost, or by one of `names`.
    """
    guarded, connections = _Guard(app, names, refuse), trio.CapacityLimiter(MAX_CONNECTIONS)

    async def accept(stream: trio.SocketStream) -> None:
        if connections.available_tokens:
            connections.acquire_nowait()
            try:
                await _HttpConnection(guarded).serve(stream)
            finally:
                connections.release()

    listener = await _listen(address)
    task_status.started(HttpAddress(address.host, listener.socket.getsockname()[1]))
    await trio.serve_listeners(accept, [listener])


def validate_free(address: HttpAddress) -> None:
    """Check that the address is free, before starting a server that costs time or money."""

    async def listen() -> None:
        await (await _listen(address)).aclose()

    trio.run(listen)


async def _listen(address: HttpAddress) -> trio.SocketListener:
    try:
        (listener,) = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise TensorbidError(
            f"Cannot serve HTTP on {address}: {os.strerror(error.errno or 0)}. "
            "Choose another port or address."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Hypercorn's writes cannot be cancelled, so a client that stops reading needs a deadline.
        deadline = 1000 * _STALL_SECONDS
        listener.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, deadline)
    return listener


class _HttpConnection:
    """Serves one connection, in place of Hypercorn's own loop.

    That loop lets a connection's error end the whole program, and keeps a connection open for ever
    after a bad upgrade.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = 0
        self._idle_timeout = trio.move_on_after(_IDLE_SECONDS)

    async def serve(self, stream: trio.SocketStream) -> None:
        config, app = Config(), ASGIWrapper(cast(ASGIFramework, self._answer))
        config.errorlog, config.include_server_header = log, False
        state = ConnectionState({"caller": Caller()})
        server = TCPServer(app, config, WorkerContext(None), state, cast(Any, stream))
        try:
            with self._idle_timeout:
                await server.run()
        except Exception:
            log.debug("Dropped a connection.", exc_info=True)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests += 1
        self._idle_timeout.deadline = math.inf
        cycle = _RequestCycle(receive, send)
        try:
            await self._app(scope, cycle.receive, cycle.send)
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle_timeout.deadline = trio.current_time() + _IDLE_SECONDS
        await cycle.finish()


@dataclass
class _RequestCycle:
    """Delays the end of a response until its request has been read.

    Otherwise Hypercorn would wait for ever on a body that was refused unread, and a client that is
    still sending would lose the response.
    """

    _receive: Receive
    _send: Send
    _is_read: bool = False
    _owes_end: bool = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last and not self._is_read:
            self._owes_end, message = True, {**message, "more_body": True}
        await self._send(message)

    async def finish(self) -> None:
        if self._owes_end:
            while not self._is_read:
                await self.receive()
            await self._send({"type": "http.response.body"})


@dataclass
class _Guard:
    app: ASGIApp
    names: Collection[str]
    refuse: Refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif self._answers_to(Headers(scope=scope).get("host", "")):
            await self.app(scope, receive, send_guarded)
        else:
            advice = "This server does not answer to that name. Use its IP address, or localhost."
            await self.refuse(HTTPStatus.MISDIRECTED_REQUEST, advice)(scope, receive, send_guarded)

    def _answers_to(self, host: str) -> bool:
        """Check the Host header. A web page can point its DNS name here, but no IP address."""
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]).lower() if match else ""
        try:
            ip_address(name)
        except ValueError:
            return name in ("localhost", *map(str.lower, self.names)) or ANY_NAME in self.names
        return True
