"""Requests between processes, which may be lost, late, repeated, reordered or cut off."""

from market.base.errors import PeerError, TaskError, TensorbidError
from market.protocol.wire import RefusedError


class Request:
    """One request. `finish` is called once, with its answer or an error."""

    __slots__ = ("body", "finish", "method", "receiver", "sender", "world")

    def __init__(self, sender, to, method, body, seconds, finish):
        world = self.world = sender.world
        self.sender, self.receiver = sender, world.hosts[to]
        self.method, self.body, self.finish = method, body, finish
        world.clock.after(seconds, self.end, "it did not answer in time")
        self._travel(self._arrive)
        if world.is_unlucky():
            world.clock.after(world.random.uniform(0, 10), self._arrive, True)

    def end(self, result):
        if self.finish and self.sender.is_alive:
            finish, self.finish = self.finish, None
            finish(PeerError(result) if isinstance(result, str) else result)

    def answer(self, result):
        if isinstance(result, TensorbidError):
            result = RefusedError(str(result), blames_task=isinstance(result, TaskError))
        self._travel(self.end, result)

    def _travel(self, arrive, *arguments):
        world = self.world
        seconds = 0.01 + 0.1 * world.random.random()
        if world.is_unlucky() or not world.can_reach(self.sender.host, self.receiver):
            # The caller may learn that from a broken connection, or only from its time-out.
            if world.random.random() < 0.7:
                world.clock.after(1 + seconds, self.end, "the connection broke")
            return
        if world.is_unlucky():
            seconds += world.random.uniform(0, 6)
        world.clock.after(seconds, arrive, *arguments)

    def _arrive(self, is_repeat=False):
        if process := self.receiver.process:
            process.receive(self, is_repeat)
        elif not is_repeat:
            self.world.clock.after(0.3, self.end, "it cannot be dialled")
