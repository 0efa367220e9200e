"""Serves the page, the API and the metrics to their owner, and to whoever has the key."""

import secrets
from collections.abc import Callable, Collection, Iterator
from http import HTTPStatus
from pathlib import Path

import trio
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ledger.books import BooksError, PaymentKind
from market.base.errors import InputError
from market.base.files import PRIVATE_FILE, write_file
from market.base.text import read_text
from node.operator.web_address import HttpAddress
from node.system.waiting import run_trio
from node.web.callers import is_from_owner, parse_key, shows_key
from node.web.dashboard import jobs, parties, work
from node.web.dashboard.answers import Failure
from node.web.dashboard.sources import CurrentSources, NoNetworkError, Sources
from node.web.metrics import PATH, Sample, metrics_response
from node.web.server import error_response, serve_http

PREFIX = "/api/v1"
_PAGE = Path(__file__).parent.parent / "static"
_MAX_KEY_BYTES = 4096
_ADVICE = (
    "Only the user who started this dashboard is let in without its key, which is in "
    "dashboard.key in that user's Tensorbid home. Give the key as the password, with any user "
    "name, or send `Authorization: Bearer KEY`."
)


def load_key(path: Path) -> str:
    """Read the dashboard's key, and make one if there is none yet."""
    if not path.exists() or not path.stat().st_size:
        write_file(path, secrets.token_hex(32).encode() + b"\n", mode=PRIVATE_FILE)
    return parse_key(read_text(path, _MAX_KEY_BYTES), path)


def run_dashboard(
    sources: CurrentSources,
    address: HttpAddress,
    names: Collection[str],
    key: str,
    announce: Callable[[HttpAddress], None],
) -> None:
    """Serve the dashboard until Ctrl-C."""

    async def admit(scope: Scope, receive: Receive, send: Send) -> None:
        if shows_key(Headers(scope=scope), key) or await is_from_owner(scope):
            await app(scope, receive, send)
        else:
            refusal = error_response(HTTPStatus.UNAUTHORIZED, _ADVICE)
            refusal.headers["WWW-Authenticate"] = 'Basic realm="Tensorbid dashboard"'
            await refusal(scope, receive, send)

    async def run() -> None:
        async with trio.open_nursery() as nursery:
            announce(await nursery.start(serve_http, admit, address, names))
            nursery.start_soon(sources.run)

    app = build_app(sources)
    # This call is slow the first time, and no request should have to wait for that.
    app.openapi()
    run_trio(run)


def build_app(sources: CurrentSources) -> FastAPI:
    app = FastAPI(
        title="Tensorbid dashboard",
        version="1",
        description="Read-only. Amounts are strings of base units, and times are Unix seconds.",
        openapi_url=f"{PREFIX}/openapi.json",
        # These pages would load scripts from other websites.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"model": Failure, "description": "The request is wrong, or names nothing."},
            "503": {"model": Failure, "description": "The network or its books cannot be read."},
        },
    )
    app.state.sources = sources
    app.include_router(parties.router, prefix=PREFIX)
    app.include_router(jobs.router, prefix=PREFIX)
    app.include_router(work.router, prefix=PREFIX)
    app.add_route(
        PATH, lambda _: metrics_response(_readings(sources.get())), include_in_schema=False
    )
    for expected in (RequestValidationError, HTTPException, InputError, BooksError, NoNetworkError):
        app.add_exception_handler(expected, _explain)
    app.mount("/", StaticFiles(directory=_PAGE, html=True))
    return app


async def _explain(_request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            return error_response(HTTPStatus.BAD_REQUEST, f"{first['loc'][1]}: {reason}.")
        case HTTPException():
            return error_response(error.status_code, error.detail)
        case InputError():
            return error_response(HTTPStatus.BAD_REQUEST, str(error))
    return error_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))


def _readings(sources: Sources) -> Iterator[Sample]:
    poller, reports = sources.poller, sources.books.reports
    counts, totals = reports.counts(), reports.totals()
    yield Sample("chain_up", "1 if the chain answers.", poller.chain.state == "up")
    yield Sample("chain_block", "The last block in the books.", reports.last_block() or 0)
    yield Sample("verifiers_up", "1 if a verifier answers.", poller.verifiers.state == "up")
    if poller.verifiers.state == "up":
        yield Sample("market_miners_online", "Miners that are listed.", len(poller.online))
    yield Sample("market_jobs_total", "Jobs opened.", counts.jobs)
    yield Sample("market_jobs_open", "Jobs that can still hire.", counts.open_jobs)
    yield Sample("market_leases_total", "Leases opened.", counts.leases)
    yield Sample("market_leases_open", "Leases not yet closed.", counts.open_leases)
    yield Sample("market_slashes_total", "Leases slashed.", counts.slashes)
    for kind in PaymentKind:
        tokens = totals.of(kind) / 10**sources.network.decimals
        yield Sample("market_payments_tokens_total", "Tokens moved.", tokens, {"kind": kind.value})
