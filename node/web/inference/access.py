"""Decides who may spend the budget: whoever has the key, or with no key, the owner's programs."""

import os
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Self

from starlette.datastructures import Headers
from starlette.types import Scope

from market.base.errors import InputError
from market.base.text import read_text
from node.operator.web_address import HttpAddress
from node.web.callers import is_from_owner, parse_key, shows_key
from node.web.inference.refusals import ApiError
from node.web.server import ANY_NAME

KEY_VARIABLE = "TENSORBID_API_KEY"
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Access:
    address: HttpAddress
    key: str | None = field(repr=False)

    @classmethod
    def of(cls, host: str, port: int, key_file: Path | None) -> Self:
        try:
            address = HttpAddress.of(host, port)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        text = read_text(key_file, _MAX_FILE_BYTES) if key_file else os.environ.get(KEY_VARIABLE)
        key = None if text is None else parse_key(text, key_file or KEY_VARIABLE)
        if key is None and not address.is_loopback:
            raise InputError(
                f"Whoever reaches {address.host} could spend your budget, so it needs an API key. "
                f"Put one in {KEY_VARIABLE}, or in a file: `openssl rand -hex 32` makes one."
            )
        return cls(address, key)

    @property
    def names(self) -> tuple[str, ...]:
        """Allow any host name if there is a key, since a page that rebinds its name lacks it."""
        return (ANY_NAME,) if self.key else ()

    async def validate(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self.key is not None:
            if not shows_key(headers, self.key):
                advice = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise ApiError(advice, HTTPStatus.UNAUTHORIZED, "invalid_api_key")
        elif "origin" in headers:
            advice = "Web pages may not use this server. Call it from a program."
            raise ApiError(advice, HTTPStatus.FORBIDDEN, "origin_not_allowed")
        elif not await is_from_owner(scope):
            advice = (
                "Only the user who started this server may call it. To let others in, that user "
                f"starts it with a key in {KEY_VARIABLE}, and they send that as their API key."
            )
            raise ApiError(advice, HTTPStatus.FORBIDDEN, "not_owner")
