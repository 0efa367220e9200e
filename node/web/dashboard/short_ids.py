"""Finds the job or the account that the start of an id names, since commands print only that."""

import re
from collections.abc import Collection
from http import HTTPStatus
from typing import Annotated

from fastapi import HTTPException
from pydantic import AfterValidator, ValidatorFunctionWrapHandler, WrapValidator

from market.base.errors import InputError
from market.base.record import Digest
from market.settings.network import TypedAddress
from node.web.dashboard.sources import Sources

_JOB_DIGITS, _ADDRESS_DIGITS = 64, 40
_LEAST_DIGITS = 4


def _hex_digits(typed: str, most: int) -> str | None:
    digits = typed.strip().lower().removeprefix("0x")
    return f"0x{digits}" if re.fullmatch(f"[0-9a-f]{{{_LEAST_DIGITS},{most}}}", digits) else None


def _parse_job(typed: str) -> str:
    if (start := _hex_digits(typed, _JOB_DIGITS)) is None:
        raise ValueError(f"give a job's id, or at least its first {_LEAST_DIGITS} hex digits")
    return start


def _parse_address(typed: str, parse_whole: ValidatorFunctionWrapHandler) -> str:
    return _hex_digits(typed, _ADDRESS_DIGITS - 1) or str(parse_whole(typed))


JobStart = Annotated[str, AfterValidator(_parse_job)]
AddressStart = Annotated[TypedAddress, WrapValidator(_parse_address)]


def find_job(sources: Sources, own: Collection[Digest], start: str) -> Digest:
    """Return the whole id. The home's `own` jobs come first, as they do for its commands."""
    if len(start) == len("0x") + _JOB_DIGITS:
        return start
    found = [job for job in own if job.startswith(start)]
    return _only("job", start, found or sources.books.reports.jobs_starting(start, 2))


def find_account(sources: Sources, start: str) -> str:
    if len(start) == len("0x") + _ADDRESS_DIGITS:
        return start
    nodes = (*sources.poller.online, *sources.network.committee)
    found = {address for address in nodes if address.lower().startswith(start)}
    return _only("address", start, found.union(sources.books.reports.accounts_starting(start, 2)))


def _only(noun: str, start: str, found: Collection[str]) -> str:
    if len(found) > 1:
        raise InputError(f"{noun}: more than one starts with {start}. Give more of its digits.")
    if not found:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"No {noun} in the books starts with {start}.")
    return next(iter(found))
