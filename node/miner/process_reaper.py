"""Runs the command in its arguments until stdin closes, then ends all that the command started.

The node holds the other end of stdin, so this also happens when the node is killed.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 2
_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 127


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def _end_all_when_told(told: int) -> None:
    select.select([sys.stdin, told], [], [])
    _signal_all(signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    # They may fork while they are killed, so go on until the main thread has reaped the last.
    while True:
        _signal_all(signal.SIGKILL)
        time.sleep(0.05)


def _reap_all(script: int) -> int:
    """Return the script's exit code once every process has ended, background ones included."""
    code = 0
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == script:
                code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def main() -> int:
    if sys.platform == "linux":
        # Orphans then become our children, whatever session they have moved to.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    told, tell = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(tell, b"."))
    try:
        script = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {sys.argv[1]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN
    threading.Thread(target=_end_all_when_told, args=(told,), daemon=True).start()
    return _reap_all(script.pid)


if __name__ == "__main__":
    sys.exit(main())
