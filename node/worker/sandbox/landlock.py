"""Landlock has the kernel limit the files that a thread, and those that it starts, may open."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from node.worker.sandbox.syscalls import call, forgo_privileges

WRITE = 1 << 1
READ = 1 << 2
LIST = 1 << 3
REMOVE = 1 << 5
CREATE = 1 << 8
TRUNCATE = 1 << 14
CONTROL_DEVICE = 1 << 15

_FOR_FILES = WRITE | READ | TRUNCATE | CONTROL_DEVICE
_RIGHTS_IN_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}
_ALL_RIGHTS = 16
_ASK_VERSION = 1
_PATH_BENEATH = 1


def version() -> int:
    return call("landlock_create_ruleset", None, 0, _ASK_VERSION)


def restrict(grants: Iterable[tuple[Path, int]]) -> None:
    """Refuse everything but these rights, on these paths and below. A missing path is skipped."""
    known = (1 << _RIGHTS_IN_VERSION.get(version(), _ALL_RIGHTS)) - 1
    ruleset = call("landlock_create_ruleset", struct.pack("=Q", known), 8, 0)
    try:
        for path, rights in grants:
            _grant(ruleset, path, rights & known)
        forgo_privileges()
        call("landlock_restrict_self", ruleset, 0)
    finally:
        os.close(ruleset)


def _grant(ruleset: int, path: Path, rights: int) -> None:
    try:
        handle = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(handle).st_mode):
            rights &= _FOR_FILES
        call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
    finally:
        os.close(handle)
