"""These are small tools for waiting in trio."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import ParamSpec, TypeVar

import trio

from market.base.errors import TensorbidError
from node.system.heap import finish_loading

P = ParamSpec("P")
T = TypeVar("T")


class Signal:
    """Tasks wait here for a condition on shared state. Whoever changes the state notifies."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = trio.Event()

    async def changed(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed()


def backing_off(first: float) -> Iterator[float]:
    """Yield endless pauses between tries, which grow to 30 times the first."""
    pause = first
    while True:
        yield pause
        pause = min(1.5 * pause, 30 * first)


def shielded(seconds: float) -> trio.CancelScope:
    """Return a scope that nothing but its own deadline can cancel."""
    return trio.CancelScope(deadline=trio.current_time() + seconds, shield=True)


async def blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run web3, SQL or file work in a thread. Cancelling waits for it, so its effect is known."""
    return await trio.to_thread.run_sync(partial(function, *args, **kwargs))


async def each(calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T | TensorbidError]:
    """Run `calls` concurrently, and return each one's answer or expected error, in order."""
    outcomes: dict[int, T | TensorbidError] = {}

    async def run(index: int, call: Callable[[], Awaitable[T]]) -> None:
        try:
            outcomes[index] = await call()
        except TensorbidError as error:
            outcomes[index] = error

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return [outcomes[index] for index in sorted(outcomes)]


async def every(calls: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run `calls` as `each` does, and then raise the first error if there is one."""
    answers = []
    for outcome in await each(calls):
        if isinstance(outcome, TensorbidError):
            raise outcome
        answers.append(outcome)
    return answers


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise an expected error from a nursery as itself, and not inside an exception group."""
    try:
        yield
    except BaseExceptionGroup as group:
        expected, unexpected = group.split((TensorbidError, KeyboardInterrupt))
        if expected is None or unexpected is not None:
            raise
        first: BaseException = expected
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None


def run_trio(main: Callable[[], Awaitable[T]]) -> T:
    if _is_in_asyncio():
        # A notebook does this. Two loops in one thread would contend for its signals.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: run_trio(main)).result()
    finish_loading()
    with ungrouped():
        # Ctrl-C must arrive at a checkpoint, not half way through a write to a stream or the books.
        return trio.run(main, restrict_keyboard_interrupt_to_checkpoints=True)


def _is_in_asyncio() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
