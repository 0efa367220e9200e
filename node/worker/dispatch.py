"""Inside the worker, this reads the node's calls and answers each with its kind's runner."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from market.base.blobs import digest_of
from market.base.errors import TaskError
from market.base.record import Digest
from market.protocol.kinds import KINDS
from market.protocol.runs import KeptSessions, RunOfCalls
from market.protocol.task import Finished, Session
from node.worker import calls
from node.worker.calls import MESSAGE_FILE, REPLY_FILE, Answer, WorkerCall

_OPTIONAL = {
    calls.Anticipate: "anticipate",
    calls.MeasureHarm: "harm",
    calls.Derive: "derive",
    calls.Pool: "pool",
    calls.Review: "review",
    calls.Evaluate: "score",
    calls.Open: "open",
}
"""Each of these actions needs a method that the runners of some kinds lack."""


class _DamagedError(BaseException):
    """This is not an `Exception`, so that no runner can mistake a bad disk for a bad task."""


class Dispatcher:
    def __init__(self, folder: Path, device: str) -> None:
        self._folder = folder
        self._device = device
        self._runner = lru_cache(maxsize=4)(self._build)
        self._sessions: dict[Digest, Session] = {}
        self._replayed = KeptSessions()

    def answer(self, call: WorkerCall) -> Answer:
        try:
            return self._perform(call)
        except TaskError as error:
            return Answer(rejected=str(error))
        except _DamagedError as error:
            return Answer(damaged=str(error))
        except MemoryError:
            if not self._replayed.give_up():
                return Answer(is_out_of_memory=True)
        return self.answer(call)

    def _perform(self, call: WorkerCall) -> Answer:
        runner = self._runner(call.kind, call.work)
        if not all((self._folder / "in" / blob).exists() for blob in runner.inputs):
            raise TaskError("the job's spec does not list all the blobs that its tasks need")
        if (method := _OPTIONAL.get(type(call.action))) and not hasattr(runner, method):
            raise TaskError(f"{call.kind} tasks have no `{call.action.action}`")
        is_live = KINDS[call.kind].is_live
        match call.action:
            case calls.Run(task=task, state=state, takes_shortcuts=False) if is_live:
                carried = self._read(state) if state else None
                return self._hand_over(runner.run(task, carried, takes_shortcuts=False))
            case calls.Anticipate(task=task, state=left):
                runner.anticipate(task, self._read(left))
                return Answer()
            case calls.Run(task=task, state=state):
                return self._hand_over(runner.run(task, self._read(state) if state else None))
            case calls.Measure(task=task):
                return Answer(numbers={"effort": runner.effort(task)})
            case calls.Screen(output=output):
                sizes = runner.screen(self._read(output))
                return Answer(numbers={str(index): size for index, size in enumerate(sizes)})
            case calls.MeasureHarm(task=task, output=output):
                return Answer(numbers={"harm": runner.harm(task, self._read(output))})
            case calls.Compare(output=output, reference=reference):
                distance = runner.distance(self._read(output), self._read(reference))
                return Answer(numbers={"distance": distance})
            case calls.Derive(base=base, steps=steps):
                return self._write({"target": runner.derive(self._read(base), steps)})
            case calls.Pool(step=step):
                return self._write({"part": runner.pool(step)})
            case calls.Review(tasks=tasks, updates=updates, earlier=earlier, is_strict=is_strict):
                return Answer(findings=runner.review(tasks, updates, earlier, is_strict=is_strict))
            case calls.Evaluate(action=action, checkpoint=checkpoint, holdout=holdout):
                blobs = self._read(checkpoint), self._read(holdout)
                if action == "export":
                    return self._write(runner.export(*blobs))
                return Answer(numbers=runner.score(*blobs, glance=action == "glance"))
            case _:
                return self._serve_session(runner, call.action)

    def _serve_session(self, runner: RunOfCalls, action: calls.Live) -> Answer:
        """Act on a live session. One that fails is dropped, since it may be half changed."""
        session = self._sessions.pop(action.session, None)
        answer = Answer()
        match action:
            case calls.Open(state=state):
                del session
                session = runner.open(self._read(state) if state else None)
            case calls.Ask(units=units) if session is not None:
                message = (self._folder / "in" / MESSAGE_FILE).read_bytes()
                answer = self._write({REPLY_FILE: session.answer(message, units)[0]})
            case calls.Save() if session is not None:
                answer = self._write({"state": session.state()})
            case calls.Drop():
                session = None
        if session is not None:
            self._sessions[action.session] = session
        return answer

    def _build(self, kind: str, work: Digest) -> Any:
        if kind not in KINDS:
            raise TaskError(f"this node does not run {kind} tasks")
        runner = resolve_name(KINDS[kind].runner)(self._read(work), self._read, self._device)
        return RunOfCalls(runner, self._read, self._replayed) if KINDS[kind].is_live else runner

    def _read(self, blob: Digest) -> bytes:
        try:
            data = (self._folder / "in" / blob).read_bytes()
        except FileNotFoundError:
            raise TaskError(f"blob {blob[:10]} is not among the task's inputs") from None
        if digest_of(data) != blob:
            raise _DamagedError(blob)
        return data

    def _hand_over(self, finished: Finished, **numbers: int) -> Answer:
        files = self._write({"output": finished.output, "state": finished.state}).files
        return Answer(files=files, numbers={**numbers}, secret="0x" + finished.secret.hex())

    def _write(self, files: dict[str, bytes]) -> Answer:
        for name, data in files.items():
            (self._folder / "out" / name).write_bytes(data)
        return Answer(files=tuple(files))


def listen_to_node(use_threads: Callable[[int], None] = lambda _: None) -> Callable[[], bytes]:
    """Read stdin on a new thread, and return a function that waits for the next record."""

    def listen() -> None:
        for line in sys.stdin.buffer:
            if line[:1].isdigit():
                use_threads(int(line))
            else:
                lines.put(line)
        # The node is gone, perhaps killed, and its worker must not compute on alone.
        os._exit(0)

    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=listen, daemon=True).start()
    return lines.get


def give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
