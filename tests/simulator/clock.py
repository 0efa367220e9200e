"""A virtual clock, and coroutines that run on it."""

from heapq import heappop, heappush
from itertools import count

from market.base.errors import TensorbidError


class Clock:
    def __init__(self):
        self.now = 0.0
        self._queue, self._order = [], count()

    def after(self, seconds, function, *arguments):
        heappush(self._queue, (self.now + seconds, next(self._order), function, arguments))

    def at(self, time, function, *arguments):
        heappush(self._queue, (max(time, self.now), next(self._order), function, arguments))

    def run(self, until, is_over):
        queue = self._queue
        while queue and queue[0][0] <= until and not is_over():
            self.now, _, function, arguments = heappop(queue)
            function(*arguments)


class Wait:
    """Awaiting this calls `begin(resume)`, and gives or raises what `resume` is called with."""

    def __init__(self, begin):
        self._begin = begin

    def __await__(self):
        result = yield self._begin
        if isinstance(result, TensorbidError):
            raise result
        return result


class Task:
    """Runs a coroutine for as long as its process lives, and tells `finish` its value or error."""

    def __init__(self, process, coroutine, finish):
        self._process, self._coroutine, self._finish = process, coroutine, finish
        self._resume(None)

    def cancel(self):
        self._coroutine = None

    def _resume(self, result):
        if self._coroutine is None or not self._process.is_alive:
            return
        try:
            begin = self._coroutine.send(result)
        except StopIteration as stop:
            self._finish(stop.value)
        except TensorbidError as error:
            self._finish(error)
        else:
            begin(self._resume)
