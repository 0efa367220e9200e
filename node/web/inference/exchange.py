"""Reads one HTTP request, and answers it with JSON or a stream of server-sent events."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

import trio
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from node.system.waiting import shielded
from node.web.inference.refusals import ApiError

_WAIT_SECONDS = 30
_JSON = "application/json"
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

_encode = partial(to_json, inf_nan_mode="null")
# Some readers of events take any of Unicode's line breaks for the end of a line.
_encode_event = partial(to_json, ensure_ascii=True)


class HttpExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request = Request(scope, receive)
        self._send = send
        self._is_streaming = False
        self._is_answered = False
        self.path: str = scope["path"]

    def validate_method(self, method: str) -> None:
        if self._request.method != method:
            raise ApiError(f"This route takes only {method}.", HTTPStatus.METHOD_NOT_ALLOWED)

    async def read(self, limit: int) -> bytes:
        """Read the body. It must be JSON, the one type that a web page cannot send unasked."""
        kind = self._request.headers.get("content-type", "")
        if kind.partition(";")[0].strip().lower() != _JSON:
            advice = f"Send the header `Content-Type: {_JSON}`."
            raise ApiError(advice, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        body = bytearray()
        try:
            with trio.fail_after(_WAIT_SECONDS):
                async for data in self._request.stream():
                    body += data
                    if len(body) > limit:
                        advice = f"The body is over the limit of {limit:,} bytes. Send less."
                        raise ApiError(advice, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        except (trio.TooSlowError, ClientDisconnect):
            advice = f"The body did not arrive within {_WAIT_SECONDS} seconds."
            raise ApiError(advice, HTTPStatus.REQUEST_TIMEOUT) from None
        return bytes(body).removeprefix(b"\xef\xbb\xbf")

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancel the block when the client leaves. Call this only after `read`."""

        async def watch() -> None:
            await self._request.receive()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            yield
            nursery.cancel_scope.cancel()

    async def answer(self, value: object) -> None:
        await self._respond(Response(_encode(value), media_type=_JSON))

    async def stream(self, *events: object) -> None:
        """Send events. The status goes with the first, so an early failure can set its own."""
        data = b"".join(b"data: %s\n\n" % _encode_event(event) for event in events)
        # An error event may follow, so a cancellation must not cut this write short.
        with shielded(_WAIT_SECONDS):
            if not self._is_streaming:
                self._is_streaming = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_stream(self) -> None:
        self._is_answered = True
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def refuse(self, refusal: ApiError) -> None:
        if self._is_answered:
            return
        if self._is_streaming:
            await self.stream(refusal.body())
            await self.end_stream()
        else:
            await self._respond(refusal.response())

    async def _respond(self, response: Response) -> None:
        self._is_answered = True
        await response(self._request.scope, self._request.receive, self._send)
