"""Version 1 of the API. Each handler runs in a thread, and its docstring goes into OpenAPI."""

import time
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from pydantic import AfterValidator

from ledger.books import PaymentKind
from market.settings.network import TypedAddress
from node.web.dashboard import parties
from node.web.dashboard.answers import (
    Account,
    Audits,
    Earnings,
    Failure,
    Job,
    Lease,
    Miner,
    Network,
    Page,
    Payment,
    Slash,
)
from node.web.dashboard.paging import Paging
from node.web.dashboard.sources import Sources
from node.web.dashboard.work import JobViews, Scope

PREFIX = "/api/v1"
MAX_LIMIT = 100
MAX_PERIODS = 400
_JOB_ID = r"^0x[0-9a-fA-F]{64}$"
_DAY = 86_400

router = APIRouter(
    prefix=PREFIX,
    generate_unique_id_function=lambda route: route.name,
    responses={
        "4XX": {"model": Failure, "description": "The request is wrong, or names nothing."},
        "503": {"model": Failure, "description": "The books cannot be read."},
    },
)


async def _sources(request: Request) -> Sources:
    sources: Sources = request.app.state.sources
    await sources.lookout.attend()
    return sources


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 25,
    cursor: Annotated[str | None, Query(description="The `next` of the last page.")] = None,
) -> Paging:
    return Paging(limit, cursor)


Read = Annotated[Sources, Depends(_sources)]
Paged = Annotated[Paging, Depends(_paging)]
JobId = Annotated[str, AfterValidator(str.lower)]
OfJob = Annotated[JobId | None, Query(pattern=_JOB_ID)]


@router.get("/network")
def get_network(sources: Read) -> Network:
    """The deployment, its totals, and whether the chain and the verifiers answer."""
    return parties.describe_network(sources)


@router.get("/miners")
def list_miners(sources: Read, paging: Paged) -> Page[Miner]:
    """Those online, cheapest first. Then the others that have a record, most finished first."""
    return parties.list_miners(sources, paging)


@router.get("/jobs")
def list_jobs(
    sources: Read, paging: Paged, scope: Scope = "all", poster: TypedAddress | None = None
) -> Page[Job]:
    """Newest first. `open` jobs can still hire, and `posted` ones are this home's own."""
    return JobViews(sources).jobs(paging, scope, poster)


@router.get("/jobs/{job}")
def get_job(sources: Read, job: Annotated[JobId, Path(pattern=_JOB_ID)]) -> Job:
    """One job, with a finer curve than the list gives."""
    if found := JobViews(sources).job(job):
        return found
    raise HTTPException(HTTPStatus.NOT_FOUND, "The books show no such job. Check its id.")


@router.get("/leases")
def list_leases(
    sources: Read, paging: Paged, job: OfJob = None, miner: TypedAddress | None = None
) -> Page[Lease]:
    """Newest first."""
    return JobViews(sources).leases(paging, miner, [job] if job else None)


@router.get("/audits")
def list_audits(sources: Read, paging: Paged) -> Audits:
    """How many of each lease's tasks were replayed, newest lease first."""
    return JobViews(sources).audits(paging)


@router.get("/slashes")
def list_slashes(sources: Read, paging: Paged, miner: TypedAddress | None = None) -> Page[Slash]:
    """Newest first."""
    return JobViews(sources).slashes(paging, miner)


@router.get("/payments")
def list_payments(
    sources: Read,
    paging: Paged,
    kind: Annotated[list[PaymentKind] | None, Query(max_length=len(PaymentKind))] = None,
    account: TypedAddress | None = None,
    job: OfJob = None,
) -> Page[Payment]:
    """Every movement of tokens in the market, newest first. `kind` may be given several times."""
    kinds = sorted(set(kind or PaymentKind))
    return JobViews(sources).payments(paging, kinds, account, [job] if job else None)


@router.get("/earnings")
def list_earnings(
    sources: Read,
    account: TypedAddress | None = None,
    step: Annotated[int, Query(ge=1, le=366 * _DAY, description="In seconds.")] = _DAY,
    periods: Annotated[int, Query(ge=1, le=MAX_PERIODS)] = 30,
    until: Annotated[int | None, Query(ge=0, lt=2**40, description="In Unix seconds.")] = None,
) -> Earnings:
    """What one account, or everyone, was credited in each period. The last holds now by default."""
    end = (int(time.time()) // step + 1) * step if until is None else until
    return parties.list_earnings(sources, account, range(end - periods * step, end + 1, step))


@router.get("/accounts/{address}")
def get_account(sources: Read, address: TypedAddress) -> Account:
    """What any address can claim, has earned and has staked."""
    return parties.describe_account(sources, address)
