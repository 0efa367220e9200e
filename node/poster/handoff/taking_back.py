"""Takes a job back from its coordinator, as a paused job that `run_job` carries on or ends.

Fetching, resuming and cancelling all go this way, and differ in what they can do without.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Literal

from market.base.errors import InputError, PeerError, TensorbidError
from market.base.record import Digest
from market.protocol import coordinator_wire as wire
from market.settings.network import Network
from node.blobs.store import DamagedBlobError
from node.poster.handoff.checking import Checked
from node.poster.handoff.contents import read_journal
from node.poster.handoff.link import Link, asking, open_link
from node.poster.handoff.other_verifiers import OtherVerifiers
from node.poster.records.folder import DamagedJobError, Heard, JobFolder, JobState, Progress
from node.poster.records.history import checked_view
from node.poster.training.run import TrainingPlan
from node.runtime.connection import open_books
from node.system.home import Home
from node.system.waiting import blocking, run_trio

log = logging.getLogger(__name__)

Purpose = Literal["fetch", "resume", "take over", "cancel"]
_TURN_SECONDS = 60
_ANSWER_SECONDS = 15
_UNPROVED_STOP = "The coordinator stopped early, which the scores computed here have not borne out."


class FalseRecordError(TensorbidError):
    """A coordinator calls a job done, and its journal does not bear that out."""


def take_back(home: Home, network: Network, folder: JobFolder, purpose: Purpose) -> None:
    """Copy and check the coordinator's work, and make it the job's own. It needs no wallet.

    After an error the job is still held, and nothing that was copied is lost.
    """
    if not folder.is_held:
        return
    with asking(folder, _TURN_SECONDS):
        if folder.is_held and not folder.record().is_stand_in:
            try:
                run_trio(partial(_take_back, home, network, folder, purpose))
            except (DamagedJobError, DamagedBlobError) as error:
                if purpose != "cancel":
                    raise
                log.warning("A file of the job is lost, so none of its work is kept: %s", error)
        folder.custody.remove()


async def _take_back(home: Home, network: Network, folder: JobFolder, purpose: Purpose) -> None:
    view, job = await blocking(checked_view, network), folder.path.name
    async with open_link(home, network, folder) as link:
        heard = await link.hear(wire.JOB_STATUS)
        is_open = await blocking(view.is_job_open, job)
        _validate_purpose(purpose, heard, is_open, job)
        # A closed job can hire nobody, so work that is left behind now is lost for good.
        needs_all = is_open is False and purpose != "cancel"
        if not heard.is_silent and not heard.state.is_over and not needs_all:
            heard = await link.hear(wire.STOP)
        if (missing := await _copy_rest(link, heard)) and needs_all:
            raise TensorbidError(missing)
        books = await blocking(open_books, home.poster_data, network)
        if is_open is not None:
            await blocking(books.reader(view).find_job, job)
        others = OtherVerifiers(link, await blocking(books.leases_of_job, job))
        copy = await blocking(folder.custody.journal)
        checked = await others.check(await blocking(read_journal, link.record.spec, copy))
        if (missing or checked.fault) and is_open is not None and not needs_all:
            checked = await others.extend(checked)
            noun = "rounds" if link.record.rounds else "inputs"
            kept = f"This machine and the other verifiers have {checked.done} of the job's {noun}."
            log.warning("%s", f"{missing} {kept}" if missing else kept)
        await blocking(_adopt, folder, checked, needs_all)
        if not missing:
            with suppress(PeerError):
                await link.call(wire.FORGET, link.name, _ANSWER_SECONDS)


def _validate_purpose(purpose: Purpose, heard: Heard, is_open: bool | None, job: Digest) -> None:
    is_running = not heard.trouble and not heard.state.is_over
    watch = f"`tensorbid job watch {job[:10]}` follows it"
    if is_running and (purpose == "fetch" or (is_open is False and purpose != "cancel")):
        raise TensorbidError(f"The job is still running at its coordinator. {watch}.")
    if is_running and purpose == "resume":
        raise InputError(
            f"The job is running at its coordinator, and {watch}. To run the rest on this machine "
            "all the same, add --take-over."
        )
    if purpose == "fetch" and is_open is not False:
        unfinished = "The coordinator calls the job over, but the chain shows it still open."
        raise TensorbidError(heard.trouble or unfinished)


async def _copy_rest(link: Link, heard: Heard) -> str | None:
    """Return why the copy of the journal may not be whole, if it may not."""
    if heard.is_copied and heard.progress.state.is_over:
        return None
    if heard.is_silent:
        return heard.trouble
    try:
        await link.copy_journal()
    except PeerError as error:
        return (await link.note_failure(error)).trouble
    return None


def _adopt(folder: JobFolder, checked: Checked, needs_all: bool) -> None:
    heard, record = folder.heard(), folder.record()
    told, fault = heard.progress, checked.fault
    total, noun = (record.rounds, "rounds") if record.rounds else (record.inputs, "inputs")
    plan = folder.plan(TrainingPlan) if record.rounds else None
    is_short = not fault and checked.done < total and told.state is JobState.DONE
    # The poster's own scores will tell whether it was right to stop.
    has_stopped = is_short and plan and plan.patience and 0 < checked.done == told.rounds_done
    if is_short and not has_stopped:
        fault = f"its journal bears out only {checked.done} of the {total} {noun}"
    if fault and needs_all and told.state is JobState.DONE:
        trouble = f"The coordinator's record is false: {fault}. No output was written."
        folder.write_heard(heard.model_copy(update={"trouble": trouble, "is_refused": True}))
        raise FalseRecordError(trouble)
    if fault:
        log.warning("Some of the coordinator's work is left out: %s.", fault)
    if checked.bounded:
        log.warning("The coordinator clipped or left out %d of the updates.", checked.bounded)
    # The poster computes each score that judges the model, chooses it or ends the job.
    shown = () if plan and plan.needs_scores else told.curve
    curve = tuple(score for score in shown if 0 < score.round <= checked.done)
    error = _UNPROVED_STOP if has_stopped and needs_all else told.error
    kept = {"error": error, "train_seconds": told.train_seconds, "traffic": told.traffic}
    folder.write_journal(checked.lines)
    done = checked.done if record.rounds else 0
    folder.write_progress(Progress(curve=curve, rounds_done=done).model_copy(update=kept))
