"""Admits the dashboard's owner, and whoever the owner has given its key."""

import secrets
from http import HTTPStatus
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from market.base.files import PRIVATE_FILE, write_file
from market.base.text import read_text
from node.web.callers import is_from_owner, parse_key, shows_key
from node.web.server import error_response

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


class Gate:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if shows_key(Headers(scope=scope), self._key) or await is_from_owner(scope):
            await self._app(scope, receive, send)
        else:
            refusal = error_response(HTTPStatus.UNAUTHORIZED, _ADVICE)
            refusal.headers["WWW-Authenticate"] = 'Basic realm="Tensorbid dashboard"'
            await refusal(scope, receive, send)
