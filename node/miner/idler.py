"""Runs the operator's `mining_script` while the miner has no job."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress

import trio

from market.base.text import printable
from node.miner import process_reaper
from node.operator.config import NodeFiles
from node.operator.mining_script import script_command
from node.system.processes import last_words
from node.system.waiting import Signal, shielded

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 600
_HEALTHY_SECONDS = 60
"""A run this long resets the count of the script's failures."""
_MAX_LOG_BYTES = 1 << 20
_LOG_CHECK_SECONDS = 5


class Idler:
    def __init__(self, files: NodeFiles, delay: float) -> None:
        """The script starts again `delay` seconds after a job, in case another follows."""
        self.is_running = False
        self.trouble: str | None = None
        self._command = script_command(files)
        self._folder = files.path.parent
        self._log = files.data / "mining.log"
        self._delay = delay
        self._is_wanted = False
        self._failures = 0
        self._signal = Signal()

    def want(self, is_wanted: bool) -> None:
        if is_wanted != self._is_wanted:
            self._is_wanted = is_wanted
            self._signal.notify()

    async def make_way(self) -> None:
        """Stop the script, and wait until its processes have ended and freed what they held."""
        self.want(False)
        await self._signal.until(lambda: not self.is_running)

    async def run(self) -> None:
        while True:
            await self._signal.until(lambda: self._is_wanted)
            await trio.sleep(await self._run_once())

    async def _run_once(self) -> float:
        """Run the script once, and return the pause before the next run."""
        self.is_running = True
        try:
            code = await self._supervise()
            if not self._is_wanted:
                log.info("Stopped mining_script.")
                return self._delay
            cause = f"ended with status {code} ({printable(last_words(self._log))})"
        except OSError as error:
            cause = f"could not start ({error.strerror})"
        finally:
            self.is_running = False
            self._signal.notify()
        self._failures += 1
        pause: float = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1))
        if self._failures > 1:
            self.trouble = (
                f"mining_script keeps stopping: it {cause}. The next try is {pause:g} s after the "
                f"last. Its output is in {self._log}."
            )
            if self._failures == 2:
                log.warning("%s", self.trouble)
        return pause

    async def _supervise(self) -> int | None:
        with self._log.open("ab") as output:
            process = await trio.lowlevel.open_process(
                [sys.executable, "-P", process_reaper.__file__, *self._command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                # The reaper must outlive whatever ends the node's process group.
                start_new_session=True,
            )
        if not self._failures:
            log.info("Started mining_script.")
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._monitor, nursery.cancel_scope)
                await process.wait()
                nursery.cancel_scope.cancel()
        finally:
            await _stop_reaper(process)
        return process.returncode

    async def _monitor(self, run: trio.CancelScope) -> None:
        started = trio.current_time()
        while self._is_wanted:
            if trio.current_time() - started > _HEALTHY_SECONDS:
                self._failures, self.trouble = 0, None
            with suppress(OSError):
                if self._log.stat().st_size > _MAX_LOG_BYTES:
                    os.truncate(self._log, 0)
            with trio.move_on_after(_LOG_CHECK_SECONDS):
                await self._signal.changed()
        run.cancel()


async def _stop_reaper(process: trio.Process) -> None:
    assert process.stdin is not None
    with shielded(5 * process_reaper.GRACE_SECONDS):
        await process.stdin.aclose()
        await process.wait()
    if process.returncode is None or process.returncode < 0:
        # The reaper is stuck or was killed. Its group is all that can still be found.
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
