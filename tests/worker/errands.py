"""This worker has one more kind of task, an errand, which runs the test's own Python inside it."""

import errno

from market.protocol.kinds import KINDS, TaskKind
from market.protocol.task import Finished
from node.worker.__main__ import main


class Errand:
    inputs = ()

    def __init__(self, work, read_blob, device):
        self.source = work.decode()

    def run(self, task, state):
        """The output is the errand's `said`, or the name of the error that stopped it."""
        names = {"said": "done"}
        try:
            exec("import ctypes, fcntl, mmap, os, resource, signal, socket, subprocess", names)
            exec(self.source, names)
        except OSError as error:
            names["said"] = errno.errorcode[error.errno]
        return Finished(str(names["said"]).encode(), b"", bytes(32))

    def open(self, state):
        return Session()


class Session:
    """A session runs each message as Python, and keeps its variables for the next."""

    def __init__(self):
        self.names = {"said": "done"}

    def answer(self, message, units):
        exec(message.decode(), self.names)
        return str(self.names["said"]).encode(), units


if __name__ == "__main__":
    KINDS["errand"] = TaskKind("__main__:Errand")
    main()
