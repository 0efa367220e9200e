"""Routes and runs the API's requests. A request's work ends as soon as its client leaves."""

import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import trio
from starlette.types import Receive, Scope, Send

from node.system.waiting import Signal
from node.web.inference.access import Access
from node.web.inference.bodies import Body, Chat, Completion, Inference, OpenAiBody
from node.web.inference.exchange import HttpExchange
from node.web.inference.refusals import ApiError, api_error_for
from node.web.inference.replies import ApiReply, Choice, TokenText
from node.web.inference.served import ServedModel

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Handler = Callable[[HttpExchange, B], Awaitable[None]]

MAX_WAITING = 32
MAX_TEXT_BYTES = 1 << 20
MAX_ARRAY_BYTES = 8 << 20
_MODELS = "/v1/models"


class App:
    def __init__(self, served: ServedModel, access: Access, concurrency: int) -> None:
        self._served = served
        self._access = access
        self._created = int(time.time())
        self._capacity = concurrency + MAX_WAITING
        self._admitted = 0
        # A user's module may not be thread-safe, so it runs one request at a time.
        self._running = trio.CapacityLimiter(concurrency if served.writer else 1)
        self._room = _CacheRoom(served.writer.room if served.writer else 0)
        self._reading = trio.CapacityLimiter(1)
        self._answering: set[trio.CancelScope] = set()
        self._answered = Signal()
        self._is_closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, answering = HttpExchange(scope, receive, send), trio.CancelScope()
        self._answering.add(answering)
        try:
            with answering:
                if not self._is_closing:
                    await self._access.validate(scope)
                    return await self._route(exchange)
            message = "The server is shutting down."
            raise ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE, "closing")
        except Exception as error:  # noqa: BLE001 - whatever failed, the client gets an answer
            await exchange.refuse(api_error_for(error))
        finally:
            self._answering.remove(answering)
            self._answered.notify()

    async def close(self) -> None:
        """Stop all work, and tell its clients."""
        self._is_closing = True
        for answering in self._answering:
            answering.cancel()
        await self._answered.until(lambda: not self._answering)

    async def _route(self, exchange: HttpExchange) -> None:
        served, path = self._served, exchange.path
        if path == _MODELS or path.startswith(f"{_MODELS}/"):
            exchange.validate_method("GET")
            await exchange.answer(self._describe(path[len(_MODELS) + 1 :] or None))
        elif path == "/v1/completions":
            await self._post(exchange, Completion, partial(self._write, served.plan_completion))
        elif path == "/v1/chat/completions":
            await self._post(exchange, Chat, partial(self._write, served.plan_chat))
        elif path == "/infer" and served.writer:
            await self._post(exchange, Inference, partial(self._write, served.plan_inference))
        elif path == "/infer":
            await self._post(exchange, Inference, self._compute)
        else:
            routes = f"/infer, {_MODELS}, /v1/completions and /v1/chat/completions"
            raise ApiError(f"The routes here are {routes}.", HTTPStatus.NOT_FOUND, "unknown_url")

    def _describe(self, name: str | None) -> dict[str, Any]:
        self._served.validate_name(name)
        model = {"id": self._served.name, "object": "model", "created": self._created}
        model["owned_by"] = "tensorbid"
        return model if name else {"object": "list", "data": [model]}

    async def _post(self, exchange: HttpExchange, kind: type[B], handle: Handler[B]) -> None:
        exchange.validate_method("POST")
        with self._admit(1):
            data = await exchange.read(MAX_TEXT_BYTES if self._served.writer else MAX_ARRAY_BYTES)
            async with exchange.while_connected():
                await handle(exchange, await _in_thread(self._reading, kind.parse, data))

    @contextmanager
    def _admit(self, answers: int) -> Iterator[None]:
        if self._admitted + answers > self._capacity:
            message = f"The server has {self._admitted} answers to write. Try again shortly."
            raise ApiError(message, HTTPStatus.TOO_MANY_REQUESTS, "rate_limit_exceeded")
        self._admitted += answers
        try:
            yield
        finally:
            self._admitted -= answers

    async def _compute(self, exchange: HttpExchange, body: Inference) -> None:
        await exchange.answer(await _in_thread(self._running, self._served.compute, body))

    async def _write(self, plan: Callable[[B], ApiReply], exchange: HttpExchange, body: B) -> None:
        reply = await _in_thread(self._reading, plan, body)
        streaming = body.stream_options if isinstance(body, OpenAiBody) and body.stream else None
        # Generation never waits for a slow client. The context length bounds what queues here.
        sender, pieces = trio.open_memory_channel[TokenText](math.inf)
        with self._admit(len(reply.choices) - 1), _logged(reply):
            async with trio.open_nursery() as nursery:
                with sender:
                    for choice in reply.choices:
                        nursery.start_soon(self._write_choice, choice, sender.clone())
                async for piece in pieces:
                    reply.add(piece)
                    if streaming:
                        await exchange.stream(*reply.chunks(piece))
        if not streaming:
            await exchange.answer(reply.whole())
            return
        if streaming.include_usage:
            await exchange.stream(reply.usage_chunk())
        await exchange.end_stream()

    async def _write_choice(
        self, choice: Choice, sender: trio.MemorySendChannel[TokenText]
    ) -> None:
        def on_token(piece: TokenText) -> None:
            trio.from_thread.check_cancelled()
            trio.from_thread.run_sync(sender.send_nowait, piece)

        def write() -> None:
            with self._room.taken(choice.size):
                trio.from_thread.check_cancelled()
                self._served.language_model().write(choice, on_token)

        with sender:
            await _in_thread(self._running, write)


class _CacheRoom:
    """This shares out the stages' memory for KV caches, so that no request overfills a miner."""

    def __init__(self, tokens: int) -> None:
        self._free = tokens
        self._freed = threading.Condition()
        # This is held while waiting, so that small requests cannot keep passing a large one.
        self._first_in_line = threading.Lock()

    @contextmanager
    def taken(self, tokens: int) -> Iterator[None]:
        """Reserve room for tokens. This waits only for running answers, which always end."""
        with self._first_in_line, self._freed:
            self._freed.wait_for(lambda: self._free >= tokens)
            self._free -= tokens
        try:
            yield
        finally:
            with self._freed:
                self._free += tokens
                self._freed.notify()


async def _in_thread(limiter: trio.CapacityLimiter, function: Callable[..., T], *args: Any) -> T:
    """Run a call in a thread that closing can abandon. It holds the limiter until it ends."""
    return await trio.to_thread.run_sync(function, *args, limiter=limiter, abandon_on_cancel=True)  # type: ignore[call-arg]


@contextmanager
def _logged(reply: ApiReply) -> Iterator[None]:
    began, ending = time.monotonic(), ", and was cut short"
    try:
        yield
        ending = ""
    finally:
        counts = (reply.prompt_tokens, reply.written_tokens, time.monotonic() - began)
        log.info("%s read %d tokens and wrote %d in %.1f s%s.", reply.id, *counts, ending)
