"""Tell the owner of a paused job what to do next, from what the job's folder shows."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from market.base.errors import TensorbidError
from market.base.files import WriteError
from node.blobs.store import DamagedBlobError
from node.poster.records.folder import DamagedJobError, JobFolder, Stop

Verb = Literal["resume", "cancel", "fetch"]
Spell = Callable[[Verb, bool], str]
"""This writes a command as its user would type it. Given True, it also asks for a new --out."""

LOST_RECORD = "This home has no record of the job. It was lost, or another home posted the job."


def stop_for(folder: JobFolder, error: TensorbidError) -> Stop:
    """Classify an error that paused a job by what the job's owner can do about it."""
    if isinstance(error, DamagedJobError | DamagedBlobError):
        return Stop(reason=str(error), cause="damage")
    if isinstance(error, WriteError) and (path := error.path):
        out, home = Path(folder.record().out), folder.path.parents[1]
        is_home_file = home.is_relative_to(out) and path.is_relative_to(home)
        if path.is_relative_to(out) and not is_home_file:
            return Stop(reason=str(error), cause="output")
    return Stop(reason=str(error), cause="other")


def pause_reason(folder: JobFolder) -> str:
    if folder.record().is_stand_in:
        return LOST_RECORD
    if folder.is_held:
        return folder.heard().trouble or "Its coordinator has stopped."
    return stop.reason if (stop := folder.stop()) else "Its process has stopped."


def next_steps(folder: JobFolder, stop: Stop | None, spell: Spell) -> str:
    """Name only the commands that will work, given why the job stopped and how far it got."""
    resume, cancel = spell("resume", False), spell("cancel", False)
    if folder.is_held and folder.record().can_resume:
        return _steps_if_held(folder, spell)
    cause = stop and stop.cause
    is_cancelled = folder.is_closing and folder.cancel_flag.exists()
    if cause == "output":
        verb: Verb = "cancel" if is_cancelled else "resume"
        steps = (
            f"{spell(verb, True)} writes the output to another folder, and "
            f"{spell(verb, False)} tries this one again."
        )
        if folder.is_closing:
            return f"Its unspent money is back. {steps}"
        return f"{steps} {cancel} returns the unspent money."
    if cause == "damage" or not folder.record().can_resume:
        return f"It cannot carry on. {cancel} ends it and returns the unspent money."
    if is_cancelled:
        return f"Its cancellation has begun. {cancel} finishes that and returns the unspent money."
    if folder.is_closing:
        return f"Its work has ended. {resume} writes its output and returns the unspent money."
    return f"{resume} carries on, and {cancel} returns the unspent money."


def how_to_fetch(folder: JobFolder, spell: Spell) -> str:
    """Say how to collect a job that has ended at its coordinator."""
    fetch = f"{spell('fetch', False)} collects the output and the unspent money."
    if (until := folder.heard().kept_until) is None:
        return fetch
    when = datetime.fromtimestamp(until, UTC)
    return f"{fetch} The coordinator keeps the output until {when:%Y-%m-%d %H:%M} UTC."


def _steps_if_held(folder: JobFolder, spell: Spell) -> str:
    heard, cancel = folder.heard(), spell("cancel", False)
    ending = f"{cancel} writes what sound work is here and returns the unspent money."
    if heard.is_refused or folder.is_closing:
        return ending
    if heard.progress.state.is_over:
        return f"{spell('fetch', False)} tries again, and {ending}"
    return f"{spell('resume', False)} runs the rest on this machine, and {ending}"
