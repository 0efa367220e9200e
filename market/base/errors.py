"""The errors that Tensorbid expects. Each says whose fault it is, and how to mend it."""


class TensorbidError(Exception):
    """A failure whose message names the cause and the fix, and is all that a user needs to see."""


class InputError(TensorbidError):
    """The user's own file, flag or setting is wrong."""


class PeerError(TensorbidError):
    """A peer is unreachable, refused a request, or sent something that breaks the protocol."""


class TaskError(TensorbidError):
    """A task cannot be computed from its inputs, or what it gave is unusable."""


class WorkerError(TensorbidError):
    """This machine failed to compute. It says nothing about the task or its miner."""


class OutOfMemoryError(WorkerError):
    """The call needs more than the worker's limit."""
