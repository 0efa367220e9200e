"""Keeps the garbage collector away from the libraries that our own programs load.

They are hundreds of thousands of objects that never die. Searching them again and again, as they
load and once more at exit, is a fifth of what a short command costs.
"""

import atexit
import gc

_USUAL = gc.get_threshold()
_WHILE_LOADING = (200_000, *_USUAL[1:])


def start_loading() -> None:
    """For a program's first line. A library must leave the collector to its host."""
    gc.set_threshold(*_WHILE_LOADING)
    atexit.register(gc.freeze)


def finish_loading() -> None:
    """Before long work, whose garbage may hold large blobs. Does nothing unless started."""
    if gc.get_threshold() == _WHILE_LOADING:
        gc.freeze()
        gc.set_threshold(*_USUAL)
