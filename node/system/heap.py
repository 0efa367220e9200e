"""This module keeps the garbage collector away from the libraries that our own programs load.

They are hundreds of thousands of objects that never die. Searching them again and again, as they
load and once more at exit, is a fifth of what a short command costs.
"""

import atexit
import gc
import sys

_USUAL = gc.get_threshold()
_WHILE_LOADING = (200_000, *_USUAL[1:])


def start_loading() -> None:
    """Make collections rare. Call this on a program's first line, and never from a library."""
    gc.set_threshold(*_WHILE_LOADING)
    atexit.register(_prepare_to_exit)


def _prepare_to_exit() -> None:
    # A CUDA build of torch loads Triton, which prints a page of leaks unless it is collected.
    (gc.unfreeze if sys.modules.get("triton") else gc.freeze)()


def finish_loading() -> None:
    """Undo `start_loading`, if it ran, before long work whose garbage may hold large blobs."""
    if gc.get_threshold() == _WHILE_LOADING:
        gc.freeze()
        gc.set_threshold(*_USUAL)
