"""Sends JSON-RPC over HTTP, retries after brief faults, and gives up on a dead endpoint.

web3's own retries ignore `Retry-After` and errors in a JSON body, have no deadline, and treat a
refused connection like a time-out.
"""

import json
import random
import re
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

import requests
from requests.utils import get_netrc_auth
from urllib3.exceptions import ProtocolError
from web3 import HTTPProvider
from web3.exceptions import BadResponseFormat, TooManyRequests, Web3Exception
from web3.types import RPCEndpoint, RPCResponse

_TRANSIENT_RETRIES = 2
"""A gateway's error, a dropped connection or a lagging server may last, so it gets few retries."""
_RATE_LIMIT = re.compile(r"rate.?limit|rate exceeded|too many requests|request limit|per second")
_LIMIT_EXCEEDED = -32005
_UNKNOWN_BLOCK = re.compile(
    r"unknown block|(block|header|resource).* not (be )?found|beyond .*head"
    r"|block ?(is )?out ?of ?range"
)
_BLOCK_OUT_OF_RANGE = -32019
_CREDITS = {"eth_getLogs": 255}
_USUAL_CREDITS = 80
"""This and `_CREDITS` are Infura's prices. Other providers weigh requests much alike."""


class UnknownBlockError(Web3Exception):
    """The server that answered lacks a block that was named."""


class QuotaError(Web3Exception):
    """The API key's plan is used up, so trying again soon is of no use."""


@dataclass(frozen=True)
class Retries:
    """All of these times are in seconds."""

    connect: float = 5
    answer: float = 15
    first_pause: float = 0.25
    deadline: float = 40
    """No try starts later than this after the first."""


class Endpoint(HTTPProvider):
    def __init__(self, url: str, retries: Retries) -> None:
        timeouts = {"timeout": (retries.connect, retries.answer)}
        super().__init__(url, timeouts, _open_session(url), exception_retry_configuration=None)
        # A contract could otherwise answer a read by making us fetch a URL of its choice.
        self.global_ccip_read_enabled = False
        self.credits_spent = 0
        self._retries = retries

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        """Retry a read. Retry anything else only if the endpoint says that it did nothing."""
        is_read = method.startswith("eth_") and not method.startswith("eth_send")
        deadline = time.monotonic() + self._retries.deadline
        pause, faults = self._retries.first_pause, 0
        while True:
            try:
                return self._ask(method, params)
            except (TooManyRequests, UnknownBlockError, requests.RequestException) as error:
                faults += _is_transient(error)
                may_pass = isinstance(error, requests.ReadTimeout) or (
                    _is_transient(error) and faults <= _TRANSIENT_RETRIES
                )
                if not isinstance(error, TooManyRequests) and not (is_read and may_pass):
                    raise
                # Nodes that share an API key must not all come back at once.
                wait = max(pause * random.uniform(0.5, 1), _asked_pause(error))
                if time.monotonic() + wait > deadline:
                    raise
            time.sleep(wait)
            pause *= 2

    def _ask(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        self.credits_spent += _CREDITS.get(method, _USUAL_CREDITS)
        try:
            answer = _parse(self._make_request(method, self.encode_rpc_request(method, params)))
        except requests.HTTPError as error:
            answer = _refusal(error)
        fault = answer.get("error")
        if not isinstance(fault, dict) or fault.get("code") == 3 or "revert" in str(fault).lower():
            return cast(RPCResponse, answer)
        message, fault["message"] = str(fault.get("message")).lower(), _error_text(fault)
        if fault.get("code") == HTTPStatus.PAYMENT_REQUIRED:
            raise QuotaError(fault["message"])
        # For logs, the standard code also means that the range is too wide.
        limits = (429,) if method == "eth_getLogs" else (429, _LIMIT_EXCEEDED)
        if fault.get("code") in limits or _RATE_LIMIT.search(message):
            raise TooManyRequests(fault["message"])
        if fault.get("code") == _BLOCK_OUT_OF_RANGE or _UNKNOWN_BLOCK.search(message):
            raise UnknownBlockError
        # web3 takes any failed call that has `data`, even null, for a contract's refusal.
        fault.pop("data", None)
        return cast(RPCResponse, answer)


def _open_session(url: str) -> requests.Session:
    """Read proxies, certificates and .netrc once, which saves a third of each request's cost."""
    session = requests.Session()
    found = session.merge_environment_settings(url, {}, None, None, None)
    session.proxies, session.verify = found["proxies"], found["verify"]
    session.auth, session.trust_env = get_netrc_auth(url), False
    return session


def _parse(body: bytes) -> dict[str, Any]:
    try:
        answer = json.loads(body.decode())
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise BadResponseFormat
    return answer


def _refusal(error: requests.HTTPError) -> dict[str, Any]:
    """Return the JSON-RPC error in a response with an HTTP error status, whose body web3 drops."""
    response = error.response
    if response is None or _is_transient(error):
        raise error
    try:
        fault = _parse(response.content).get("error")
    except BadResponseFormat:
        fault = None
    text = _error_text(fault) if isinstance(fault, dict) else ""
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise TooManyRequests(text) from error
    if response.status_code == HTTPStatus.PAYMENT_REQUIRED:
        raise QuotaError(text)
    if not isinstance(fault, dict):
        if response.status_code != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            raise error
        fault = {"code": response.status_code, "message": "the request is too large"}
    return {"jsonrpc": "2.0", "id": None, "error": fault}


def _error_text(fault: dict[str, Any]) -> str:
    """Return an error's message, and the `details` in which some providers give the cause."""
    parts = (fault.get(key) for key in ("message", "details"))
    return ": ".join(part for part in parts if isinstance(part, str) and part)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
    is_dropped = any(isinstance(cause, ProtocolError) for cause in error.args)
    return is_dropped or isinstance(error, UnknownBlockError)


def _asked_pause(error: Exception) -> int:
    cause = error.__cause__
    if not isinstance(cause, requests.HTTPError) or cause.response is None:
        return 0
    seconds = cause.response.headers.get("Retry-After", "")
    return int(seconds) if re.fullmatch(r"[0-9]{1,9}", seconds) else 0
