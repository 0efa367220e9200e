"""These job commands spend nothing and need no key."""

import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import Json
from cli.output import console, emit, emit_json, note, say
from market.base.errors import InputError
from node.system.home import Home

if TYPE_CHECKING:
    from node.poster.output.replay import Replayed
    from node.poster.records.folder import JobFolder

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or the start of it.")]
_WATCH_SECONDS = 0.5
_PROGRESS_SECONDS = 10


def find_job(job: str, keystore: Path | None = None, rpc_url: str | None = None) -> "JobFolder":
    from node.poster.records import history

    return history.find_job(Home.default(), job, keystore, rpc_url)


def follow(folder: "JobFolder", with_coordinator: bool = False) -> None:
    """Show a job that another process runs, until that process stops running it."""
    from cli.jobview import live_view
    from node.poster.records.history import job_summary

    def show_now() -> None:
        show(network, job_summary(Home.default(), folder))

    network = folder.record().network
    with live_view() as show:
        if with_coordinator and folder.is_held:
            from node.poster.handoff.following import follow_coordinator

            follow_coordinator(Home.default(), folder, show_now)
        while folder.is_running():
            show_now()
            time.sleep(_WATCH_SECONDS)


def show_status(folder: "JobFolder", as_json: bool) -> None:
    """Print a job's summary. If it is paused, also say why, and what can be done."""
    from cli.jobview import emit_summary
    from node.poster.records.advice import how_to_fetch, next_steps, pause_reason
    from node.poster.records.history import job_summary
    from node.poster.submit.background import Background

    home = Home.default()
    emit_summary(as_json, folder.record().network, summary := job_summary(home, folder))
    if summary.state == "paused":
        steps = next_steps(folder, folder.stop(), partial(Background(home).spell, folder))
        note(f"{pause_reason(folder)}\n{steps}")
    elif folder.is_held and summary.state.is_over:
        note(how_to_fetch(folder, partial(Background(home).spell, folder)))


def status(job: JobId, as_json: Json = False) -> None:
    """Show a job's progress and money."""
    if (folder := find_job(job)).is_held:
        from node.poster.handoff.following import ask_coordinator

        ask_coordinator(Home.default(), folder)
    show_status(folder, as_json)


def watch(job: JobId, as_json: Json = False) -> None:
    """Follow a running job until it stops. Ctrl-C leaves it running."""
    folder = find_job(job)
    follow(folder, with_coordinator=True)
    show_status(folder, as_json)
    if folder.current_progress().state != "done":
        raise typer.Exit(1)


def list_jobs(as_json: Json = False) -> None:
    """List the jobs posted from this home, and any others that hold its wallet's money."""
    from cli.jobview import jobs_table
    from node.poster.records.advice import LOST_RECORD
    from node.poster.records.history import all_jobs, job_summary

    home = Home.default()
    jobs = [(folder.record(), job_summary(home, folder)) for folder in all_jobs(home)]
    if as_json:
        emit_json([summary.model_dump(mode="json") for _, summary in jobs])
    elif not jobs:
        say("No jobs yet. `tensorbid job new table my-job` writes one to start from.")
    else:
        console().print(jobs_table((record.network, summary) for record, summary in jobs))
    for record, summary in jobs:
        if record.is_stand_in and not summary.state.is_over:
            job = summary.job[:10]
            note(f"{job}: {LOST_RECORD} `tensorbid job cancel {job}` returns its unspent money.")


def receipt(
    job: JobId,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print it as receipt.csv has it.")] = False,
    as_json: Json = False,
) -> None:
    """List a job's leases and every payment, as the chain recorded them."""
    from cli.jobview import emit_receipt
    from node.poster.records.history import job_receipt
    from node.poster.records.receipt import receipt_table

    if as_csv and as_json:
        raise InputError("A receipt has one format. Give either --csv or --json.")
    folder = find_job(job)
    found = job_receipt(Home.default(), folder)
    if as_csv:
        typer.echo(receipt_table(found), nl=False)
    else:
        emit_receipt(as_json, folder.record().network, found)


def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A job's output folder.")],
    replay: Annotated[
        Path | None,
        typer.Option(metavar="JOB_FILE", help="Also replay the job's tasks here, from its data."),
    ] = None,
    sample: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Replay only this share of the tasks.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check, with no network, that a job's output follows from its signed record."""
    from node.poster.output.verify import verify_any

    if replay is None and sample is not None:
        raise InputError("--sample chooses which tasks to replay. Add --replay JOB_FILE.")
    found = verify_any(folder) if replay is None else _replay(folder, replay, sample)
    emit(as_json, asdict(found), str(found))


def _replay(folder: Path, job_file: Path, sample: float | None) -> "Replayed":
    from node.poster.output.replay import replay_output

    shown = time.monotonic()

    def show(done: int, count: int) -> None:
        nonlocal shown
        if time.monotonic() > shown + _PROGRESS_SECONDS:
            shown = time.monotonic()
            note(f"Replayed {done} of {count} tasks.")

    return replay_output(folder, job_file, 1 if sample is None else sample, show)
