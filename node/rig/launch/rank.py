"""torchrun starts this for each rank. It runs the user's command, and reports how that failed."""

import ctypes
import io
import json
import os
import re
import runpy
import signal
import sys
import traceback
from pathlib import Path

from node.rig.launch.messages import COMMAND_VARIABLE, report

_PR_SET_PDEATHSIG = 1
_LOST_PEER = re.compile(r"gloo/transport.*(closed|reset|pipe)|remote process exit", re.IGNORECASE)


def run(command: list[str]) -> None:
    """Run the command. Python code runs in this process, where its exception can be seen."""
    match command:
        case [sys.executable, "-m", module, *_]:
            sys.argv = command[2:]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [sys.executable, script, *_] if not script.startswith("-"):
            sys.argv = command[1:]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        case _:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execvp(command[0], command)


def main() -> None:
    if sys.platform == "linux":
        # Even if torchrun is killed, no rank is left behind.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        # Write whole lines, so that those of different ranks do not mix.
        stream.reconfigure(line_buffering=True, write_through=False)
    rank = int(os.environ["RANK"])
    try:
        run(json.loads(os.environ.pop(COMMAND_VARIABLE)))
    except SystemExit as stop:
        if stop.code:
            is_code = isinstance(stop.code, int)
            report("raised", f"It exited with code {stop.code}." if is_code else str(stop), rank)
        raise
    except Exception as error:  # noqa: BLE001 - the script's own, whatever it is
        is_abandoned = bool(_LOST_PEER.search(str(error)))
        if not is_abandoned or os.environ.get("TENSORBID_DEBUG") == "1":
            _show(error)
        report("abandoned" if is_abandoned else "raised", f"{type(error).__name__}: {error}", rank)
        sys.exit(1)


def _show(error: Exception) -> None:
    frames = error.__traceback__
    while frames and id(frames.tb_frame.f_globals) in (id(globals()), id(vars(runpy))):
        frames = frames.tb_next
    if sys.excepthook is sys.__excepthook__:
        sys.stderr.write("".join(traceback.format_exception(type(error), error, frames)))
    else:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.stderr.flush()


if __name__ == "__main__":
    main()
