"""The job commands that move a job's money."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.job.drafting import drafted, takes_job, with_quoted_budget
from cli.job.reading import JobId, find_job, follow, status
from cli.options import Json, Keystore, PasswordFile, RpcUrl, Yes, confirm, open_poster
from cli.output import note, warn
from market.errors import InputError, TensorbidError

if TYPE_CHECKING:
    from market.request import Request
    from node.connection import Connection
    from node.poster.folder import JobFolder

Listen = Annotated[str, typer.Option(help="The multiaddr at which miners reach this machine.")]
_LOOPBACK = "/ip4/127.0.0.1/tcp/0"


@takes_job
def submit(
    request: "Request",
    yes: Yes = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run it in the background.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Where the output goes.", show_default="out/ID, beside any FILE"),
    ] = None,
    listen: Listen = _LOOPBACK,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Escrow a job's budget, run it on the market and get its output. Ctrl-C cancels it."""
    from market.request import ANY_BUDGET, output_folder
    from node.config import load_network, validate_listen
    from node.home import Home
    from node.poster.background import Background
    from node.poster.draft import file_job

    home, job = Home.default(), request.job
    background = Background(home, listen, keystore, password_file)
    validate_listen(listen)
    if detach:
        background.validate()
    network = load_network(home, rpc_url=rpc_url)
    connection = open_poster(network, keystore, password_file)
    has_budget = job.pay.budget != ANY_BUDGET
    if has_budget:
        connection.account.validate_balance(job.pay.escrow(network))
    with drafted(job, network) as draft:
        if not has_budget:
            draft = with_quoted_budget(draft, network)
            connection.account.validate_balance(draft.job.pay.escrow(network))
        quote, budget = draft.quote(network, home), draft.job.pay.escrow(network)
        if budget:
            note(
                f"The job costs at most {network.show(quote.max_cost(budget))}, and likely "
                f"{network.show(quote.likely_cost)}. The rest of its budget comes back."
            )
        for line in quote.notes():
            warn(line)
        if budget and not yes:
            confirm(f"Escrow {network.show(budget)}?", "Nothing was escrowed.")
        place = partial(output_folder, out, request.folder)
        folder = file_job(home, draft, connection, request.name, place)
    if detach:
        background.start(folder)
        note(f"`tensorbid job watch {folder.path.name[:10]}` follows the job.")
        status(folder.path.name, as_json)
    else:
        _run(folder, connection, listen, as_json)


def resume(
    job: JobId,
    listen: Listen = _LOOPBACK,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Carry a paused job on from where it stopped."""
    from node.config import validate_listen, with_rpc_url

    folder = find_job(job)
    validate_listen(listen)
    network = with_rpc_url(folder.record().network, rpc_url)
    _run(folder, open_poster(network, keystore, password_file), listen, as_json)


def cancel(
    job: JobId,
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """End a job, and get its output so far and its unspent money."""
    from node.config import with_rpc_url

    folder = find_job(job)
    if folder.is_running():
        folder.cancel_flag.touch()
        follow(folder)
    if folder.progress().state.is_over:
        status(job, as_json)
        return
    connection = open_poster(
        with_rpc_url(folder.record().network, rpc_url), keystore, password_file
    )
    folder.cancel_flag.touch()
    _run(folder, connection, _LOOPBACK, as_json, wanted="cancelled")


def _run(
    folder: "JobFolder", connection: "Connection", listen: str, as_json: bool, wanted: str = "done"
) -> None:
    from cli.jobview import emit_summary, live_view
    from node.poster.job import run_job

    job = folder.path.name[:10]
    try:
        with live_view() as show, _ctrl_c_cancels(folder) as pause:
            summary = run_job(folder, connection, listen, partial(show, connection.network), pause)
    except InputError:
        raise
    except TensorbidError as error:
        raise TensorbidError(
            f"{error}\nThe job is paused. `tensorbid job resume {job}` carries "
            f"on, and `tensorbid job cancel {job}` returns the unspent money."
        ) from None
    emit_summary(as_json, connection.network, summary)
    if summary.error:
        warn(f"Error: {summary.error}")
    if summary.state not in (wanted, "done"):
        raise typer.Exit(1)


@contextmanager
def _ctrl_c_cancels(folder: "JobFolder") -> Iterator[threading.Event]:
    """A second Ctrl-C, or `kill`, sets the event that pauses the job instead."""

    def interrupt(number: int, _frame: object) -> None:
        if number == signal.SIGINT and not folder.cancel_flag.exists():
            folder.cancel_flag.touch()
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
