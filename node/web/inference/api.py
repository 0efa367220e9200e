"""Serves a model over HTTP from a thread, while its owner's program goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

import trio

from market.base.errors import InputError
from node.operator.web_address import LOOPBACK_HOST, HttpAddress
from node.system.waiting import ungrouped
from node.web.inference.access import Access
from node.web.inference.app import App
from node.web.inference.decoder import Decoder
from node.web.inference.refusals import ApiError
from node.web.inference.served import ServedModel
from node.web.inference.vocabulary import Vocabulary
from node.web.server import serve_http

MAX_CONCURRENCY = 64
_CLOSE_SECONDS = 2


class Api:
    def __init__(self, served: ServedModel, access: Access, concurrency: int) -> None:
        self.name = served.name
        self.room = served.writer.room if served.writer else None
        """All answers may hold this many tokens at once. It is None if no text is written."""
        self._closing = trio.Event()
        self._started: Future[tuple[HttpAddress, trio.lowlevel.TrioToken]] = Future()
        self._ended: Future[None] = Future()
        app = App(served, access, concurrency)
        # The thread is a daemon, so a script that forgets to close it still ends and settles.
        threading.Thread(target=self._run, args=(app, access), name="api", daemon=True).start()
        self.address, self._token = self._started.result()

    @classmethod
    def launch(
        cls,
        *,
        name: str,
        forward: Callable[..., Any],
        decoder: Decoder | None,
        source: str | None,
        port: int = 8000,
        host: str = LOOPBACK_HOST,
        api_key_file: str | PathLike[str] | None = None,
        concurrency: int = 8,
        tokenizer: Any = None,
        model_name: str | None = None,
        access: Access | None = None,
    ) -> Self:
        """Start a server, and return once it listens. The default tokenizer is that of `source`.

        `access` replaces the port, host and key, if those have been read already.
        """
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InputError(f"Choose a concurrency from 1 to {MAX_CONCURRENCY}.")
        key_file = Path(api_key_file).expanduser() if api_key_file else None
        access = access or Access.of(host, port, key_file)
        vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        if vocabulary is None and source:
            # A model that writes no text may have no tokenizer, and then it takes arrays.
            with suppress(*(() if decoder else (InputError,))):
                vocabulary = Vocabulary.load(source)
        writer = None
        if decoder:
            # This import loads `transformers`, which a model that takes tensors does not need.
            from node.web.inference.writer import TextWriter

            if vocabulary is None:
                raise InputError("A language model needs its tokenizer. Pass it as tokenizer=.")
            writer = TextWriter(decoder, vocabulary, concurrency)
        served = ServedModel(model_name or name, forward, vocabulary, writer)
        return cls(served, access, concurrency)

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def wait(self) -> None:
        """Wait until the server is closed, or until Ctrl-C."""
        with suppress(KeyboardInterrupt):
            self._ended.result()

    def close(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._closing.set)
        self._ended.exception()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Api({self.name!r} at {self.url})"

    def _run(self, app: App, access: Access) -> None:
        try:
            with ungrouped():
                trio.run(self._serve, app, access)
        except Exception as error:  # noqa: BLE001 - it is raised again in the thread that waits
            (self._ended if self._started.done() else self._started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, app: App, access: Access) -> None:
        async with trio.open_nursery() as nursery:
            address = await nursery.start(serve_http, app, access.address, access.names, _refuse)
            self._started.set_result((address, trio.lowlevel.current_trio_token()))
            await self._closing.wait()
            with trio.move_on_after(_CLOSE_SECONDS):
                await app.close()
            nursery.cancel_scope.cancel()


def _refuse(status: int, message: str) -> Any:
    return ApiError(message, status).response()
