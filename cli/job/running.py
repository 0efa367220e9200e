"""These job commands move a job's money."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.job.checking import estimates, note_description
from cli.job.drafting import HandOff, drafted, takes_job
from cli.job.reading import JobId, find_job, follow, show_status
from cli.opening import open_network, open_poster, unlock
from cli.options import LOOPBACK, Json, Keystore, Listen, PasswordFile, RpcUrl, Yes, confirm
from cli.output import note, warn
from market.base.amounts import format_amount
from market.base.errors import InputError, TensorbidError
from node.system.home import Home

if TYPE_CHECKING:
    from market.settings.request import Request
    from node.poster.handoff.taking_back import Purpose
    from node.poster.hiring.quote import Quote
    from node.poster.records.folder import JobFolder
    from node.poster.scheduler import Draft
    from node.poster.submit.background import Background
    from node.runtime.connection import Connection

_TRANSACTIONS_IN_TURN = 6
"""A job approves, opens, hires, has its leases closed, closes, and claims its refund."""

NewOut = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the output here instead.")]


@takes_job
def submit(
    request: "Request",
    yes: Yes = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run it in the background.")] = False,
    hand_off: HandOff = False,
    again: Annotated[
        bool, typer.Option("--again", help="Post a new job, even if the same one was interrupted.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Where the output goes.", show_default="out/ID, beside any FILE"),
    ] = None,
    listen: Listen = LOOPBACK,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Escrow a job's budget, run it on the market and get its output. Ctrl-C cancels it."""
    from market.settings.request import ANY_BUDGET, output_folder
    from node.operator.config import validate_listen
    from node.poster.submit.background import Background
    from node.poster.submit.draft import file_job
    from node.poster.submit.submission import Submission, submitting

    home, job = Home.default(), request.job
    background = Background(home, listen, keystore, password_file, rpc_url)
    validate_listen(listen)
    if detach and not hand_off:
        background.validate()
    (network := open_network(rpc_url)).validate_current()
    connection = open_poster(network, keystore, password_file)
    network = connection.network
    submission = Submission(request, out, connection, hand_off)
    # An interrupted job's escrow may be where the wallet's tokens went.
    if job.pay.budget != ANY_BUDGET and not hand_off and (again or not submission.interrupted()):
        connection.account.validate_balance(job.pay.escrow(network))
    quote = None
    with ExitStack() as stack:
        with drafted(job, network, hand_off) as draft:
            note_description(draft)
            same = None if again else submission.twin(draft)
            for other in submission.interrupted():
                _note_interrupted(other, other == same, background)
            if (folder := same) is None:
                coordinator = _choose_coordinator(draft, connection) if hand_off else None
                agreed, quote = _agree_to_pay(draft, connection, yes, request.wording)
                place = partial(output_folder, out, request.folder)
                folder = file_job(home, agreed, connection, request.name, place, coordinator)
            stack.enter_context(submitting(folder, detached=detach or folder.is_held))
            submission.note(folder, draft)
        folder.withdraw_cancel()
        if folder.is_held:
            _hand_off(folder, connection, background, as_json)
        elif detach:
            _detach(folder, background, as_json)
        else:
            follow(folder)
            _run(folder, connection, background, as_json, wording=request.wording, quote=quote)


def fetch(
    job: JobId,
    out: NewOut = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Collect and verify a handed-off job's output, and take its unspent money."""
    from node.poster.submit.background import Background

    background = Background(Home.default(), LOOPBACK, keystore, password_file, rpc_url)
    folder = find_job(job, keystore, rpc_url)
    if not folder.record().hand_off:
        status = f"`tensorbid job status {folder.path.name[:10]}`"
        raise InputError(f"The job was not handed off, and writes its own output. See {status}.")
    connection = _connect(folder, background, out)
    is_here = not (folder.is_held or folder.record().is_stand_in)
    if is_here and connection.view.is_job_open(folder.path.name):
        raise InputError(
            "The job was taken back from its coordinator, and runs on this machine. "
            f"{background.spell(folder, 'resume')} carries on if it is paused."
        )
    _take_back(folder, connection, background, "fetch")
    _run(folder, connection, background, as_json)


def resume(
    job: JobId,
    out: NewOut = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Run it here even though its coordinator runs it.")
    ] = False,
    listen: Listen = LOOPBACK,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Continue a paused job from where it stopped, or one whose coordinator is gone."""
    from node.operator.config import validate_listen
    from node.poster.submit.background import Background

    background = Background(Home.default(), listen, keystore, password_file, rpc_url)
    folder = find_job(job, keystore, rpc_url)
    validate_listen(listen)
    connection = _connect(folder, background, out)
    folder.withdraw_cancel()
    if folder.cancel_flag.exists() and folder.current_progress().state == "paused":
        warn("The job's cancellation had begun and cannot be undone, so this finishes it.")
    purpose: Purpose = "take over" if take_over else "resume"
    _take_back(folder, connection, background, "cancel" if folder.cancel_flag.exists() else purpose)
    _run(folder, connection, background, as_json)


def cancel(
    job: JobId,
    out: NewOut = None,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """End a job, and get its output so far and its unspent money."""
    from node.poster.submit.background import Background

    background = Background(Home.default(), LOOPBACK, keystore, password_file, rpc_url)
    with _refunding_on_a_full_disk(job, background):
        folder = find_job(job, keystore, rpc_url)
        if folder.is_running() and not out:
            folder.cancel_flag.touch()
            follow(folder)
        if folder.progress().state.is_over and not out:
            show_status(folder, as_json)
            return
        connection = _connect(folder, background, out)
        folder.request_cancel()
        _take_back(folder, connection, background, "cancel")
        _run(folder, connection, background, as_json, wanted="cancelled")


@contextmanager
def _refunding_on_a_full_disk(job: str, background: "Background") -> Iterator[None]:
    """Refund the job's unspent money if the block fails while the home's disk is full."""
    from node.poster.records.folder import JobFolder
    from node.poster.records.history import job_network
    from node.poster.refund import find_room, refund_from
    from node.system.disk import lack_of_room

    home = background.home
    try:
        yield
    except (TensorbidError, OSError) as error:
        trouble = None if isinstance(error, InputError) else lack_of_room(home.root)
        if not trouble or not (place := find_room()):
            raise
        if (folder := JobFolder.find(home, job)).current_progress().state != "paused":
            raise
        key = unlock(background.keystore or home.wallet, background.password_file)
        _validate_poster(folder, key.address)
        refund_from(place, folder, job_network(home, folder, background.rpc_url), key)
        raise TensorbidError(
            f"{trouble}\nThe job's unspent money is back. Once there is room, "
            f"{background.spell(folder, 'cancel')} writes its output."
        ) from None


def _agree_to_pay(
    draft: "Draft", connection: "Connection", yes: bool, wording: Mapping[str, str]
) -> "tuple[Draft, Quote]":
    """Show the quote and ask for consent. The draft that is returned has the budget to escrow."""
    from rich.filesize import decimal

    from market.settings.request import ANY_BUDGET, reword
    from node.poster.hiring.quote import show_seconds

    network = connection.network
    if draft.job.pay.budget == ANY_BUDGET:
        # A job that states no budget escrows the most that it can cost.
        most = format_amount(draft.max_cost(network), network.decimals)
        pay = draft.job.pay.model_copy(update={"budget": most})
        draft = replace(draft, job=draft.job.model_copy(update={"pay": pay}))
    connection.account.validate_balance(budget := draft.escrow(network))
    quote = draft.quote(network, connection.home)
    if budget:
        note(
            f"The job costs at most {network.show(quote.max_cost(budget))}, and likely "
            f"{network.show(quote.likely_cost)}. The rest of its budget comes back."
        )
    if budget and draft.hands_off:
        note(f"That includes the coordinator's fee of {network.show(quote.coordinator_fee)}.")
    note(
        f"It runs for about {show_seconds(quote.train_seconds)}, and this machine uploads about "
        f"{decimal(quote.upload_bytes)}."
    )
    if network.confirmations:
        chain = connection.view.chain
        each = chain.block_seconds(chain.block()) * (network.confirmations + 1)
        waits = show_seconds(_TRANSACTIONS_IN_TURN * each)
        note(f"Escrow, hiring and the refund also wait about {waits} for the chain's blocks.")
    for line in quote.notes():
        warn(reword(line, wording))
    if budget and not yes:
        confirm(f"Escrow {network.show(budget)}?", "Nothing was escrowed.")
    return draft, quote


def _choose_coordinator(draft: "Draft", connection: "Connection") -> str:
    from node.poster.handoff.giving import choose_coordinator
    from node.poster.hiring.quote import show_seconds

    coordinator, seconds = choose_coordinator(connection.home, connection.network, draft)
    note(
        f"The verifier {coordinator} will run the job. It gets all of the data, held-out rows "
        f"included, and keeps the output for {show_seconds(seconds)} after the job ends."
    )
    return coordinator


def _hand_off(
    folder: "JobFolder", connection: "Connection", background: "Background", as_json: bool
) -> None:
    from node.poster.handoff.following import ask_coordinator
    from node.poster.handoff.giving import hand_over

    with _advising(folder, background):
        hand_over(folder, connection)
    ask_coordinator(background.home, folder, background.rpc_url)
    note(
        "The coordinator holds the job, so this machine may stop. "
        f"`tensorbid job watch {folder.path.name[:10]}` follows the job, and "
        f"{background.spell(folder, 'fetch')} collects it."
    )
    show_status(folder, as_json)


def _take_back(
    folder: "JobFolder", connection: "Connection", background: "Background", purpose: "Purpose"
) -> None:
    if folder.is_held:
        from node.poster.refund import take_back_with_wallet

        with _advising(folder, background):
            take_back_with_wallet(folder, connection, purpose)


def _note_interrupted(folder: "JobFolder", is_same: bool, background: "Background") -> None:
    job = folder.path.name[:10]
    if is_same:
        note(
            f"This is job {job}, whose command was interrupted. It carries on, and its budget is "
            "escrowed only once. To post a second job like it, add --again."
        )
    elif not folder.progress().state.is_over:
        warn(
            f"Job {job} has the same settings and is not over. This is a new job beside it. "
            f"{background.spell(folder, 'cancel')} returns the earlier one's unspent money."
        )


def _connect(folder: "JobFolder", background: "Background", out: Path | None) -> "Connection":
    """Open the job's own wallet, and only then change where its output goes."""
    from node.poster.output.destination import redirect_output
    from node.poster.records.history import job_network

    network = job_network(background.home, folder, background.rpc_url)
    connection = open_poster(network, background.keystore, background.password_file)
    _validate_poster(folder, connection.key.address)
    if out:
        redirect_output(folder, out)
    return connection


def _validate_poster(folder: "JobFolder", address: str) -> None:
    if address != (poster := folder.record().payer):
        raise InputError(f"The job belongs to {poster}. Give that wallet with --keystore.")


def _detach(folder: "JobFolder", background: "Background", as_json: bool) -> None:
    if folder.current_progress().state == "paused":
        with _advising(folder, background):
            background.start(folder)
            if stop := folder.stop():
                raise TensorbidError(stop.reason)
    note(f"`tensorbid job watch {folder.path.name[:10]}` follows the job.")
    show_status(folder, as_json)


def _run(
    folder: "JobFolder",
    connection: "Connection",
    background: "Background",
    as_json: bool,
    wanted: str = "done",
    wording: Mapping[str, str] | None = None,
    quote: "Quote | None" = None,
) -> None:
    from cli.jobview import emit_summary, live_view
    from market.settings.request import reword
    from node.poster.job import run_job

    with _advising(folder, background), live_view() as show, _ctrl_c_cancels(folder) as pause:
        shown = partial(show, connection.network)
        summary = run_job(folder, connection, background.listen, shown, pause)
    if summary.error and wording:
        summary = summary.model_copy(update={"error": reword(summary.error, wording)})
    quoted = {"quote": estimates(quote)} if quote else {}
    emit_summary(as_json, connection.network, summary, **quoted)
    if summary.error:
        warn(f"Error: {summary.error}")
    if summary.state not in (wanted, "done"):
        raise typer.Exit(1)


@contextmanager
def _advising(folder: "JobFolder", background: "Background") -> Iterator[None]:
    """Add the user's next steps to any error that leaves the job paused."""
    from node.poster.records.advice import next_steps, stop_for

    try:
        yield
    except TensorbidError as error:
        if folder.current_progress().state != "paused":
            raise
        stop = folder.stop() or stop_for(folder, error)
        steps = next_steps(folder, stop, partial(background.spell, folder))
        kind = InputError if isinstance(error, InputError) else TensorbidError
        raise kind(f"{error}\nThe job is paused. {steps}") from None


@contextmanager
def _ctrl_c_cancels(folder: "JobFolder") -> Iterator[threading.Event]:
    """Cancel the job at Ctrl-C. A second Ctrl-C, or `kill`, sets the event that pauses it."""

    def interrupt(number: int, _frame: object) -> None:
        if number == signal.SIGINT and not folder.cancel_flag.exists():
            folder.request_cancel()
        else:
            pause.set()

    pause = threading.Event()
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    numbers = [number for number in stops if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield pause
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
