"""Who may spend the budget: whoever has the key, or with no key, programs on this machine."""

import hmac
import os
import re
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Self

from starlette.datastructures import Headers

from market.errors import InputError
from market.text import read_text
from node.inference.refusals import Refusal
from node.web.address import HttpAddress
from node.web.server import ANY_NAME

KEY_VARIABLE = "TENSORBID_API_KEY"
_KEY = re.compile("[!-~]{16,256}")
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
        key = _read_key(key_file)
        if key is None and not address.is_loopback:
            raise InputError(
                f"Whoever reaches {address.host} could spend your budget, so it needs an API key. "
                f"Put one in {KEY_VARIABLE}, or in a file: `openssl rand -hex 32` makes one."
            )
        return cls(address, key)

    @property
    def names(self) -> tuple[str, ...]:
        """A page that points its own name at this machine still lacks the key."""
        return (ANY_NAME,) if self.key else ()

    def validate(self, headers: Headers) -> None:
        if self.key is not None:
            scheme, _, shown = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(shown.strip().encode(), self.key.encode())
            if scheme.lower() != "bearer" or not is_right:
                advice = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise Refusal(advice, HTTPStatus.UNAUTHORIZED, "invalid_api_key")
        elif "origin" in headers:
            advice = "Web pages may not use this server. Call it from a program."
            raise Refusal(advice, HTTPStatus.FORBIDDEN, "origin_not_allowed")


def _read_key(file: Path | None) -> str | None:
    text = read_text(file, _MAX_FILE_BYTES) if file else os.environ.get(KEY_VARIABLE)
    if text is None:
        return None
    if not _KEY.fullmatch(text.strip()):
        raise InputError(
            f"The API key in {file or KEY_VARIABLE} must be one word of 16 to 256 ASCII "
            "characters. `openssl rand -hex 32` makes one."
        )
    return text.strip()
