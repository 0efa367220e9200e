"""Parses and prints the address at which an HTTP server listens."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator

LOOPBACK_HOST = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(\[[^\]]+\]|[^:\[\]]+):)?([0-9]{1,5})")


@dataclass(frozen=True)
class HttpAddress:
    host: str
    """The host is an IP address, and never a name."""
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        if not 0 <= port < 2**16:
            raise ValueError(f"{port} is not a port. Choose one up to 65535")
        try:
            found = ip_address(LOOPBACK_HOST if host.lower() == "localhost" else host.strip("[]"))
        except ValueError:
            raise ValueError(
                f"{host!r:.60} is not an IP address. Write 127.0.0.1 for this machine alone, "
                "or 0.0.0.0 for any that can reach it"
            ) from None
        return cls(str(found), port)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `HOST:PORT`. A port alone means that port on loopback."""
        match = _ADDRESS.fullmatch(text.strip())
        if match is None:
            raise ValueError(f'{text!r:.60} is not a host and port. Write it like "127.0.0.1:9464"')
        return cls.of(match[1] or LOOPBACK_HOST, int(match[2]))

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


HttpAddressText = Annotated[
    str, BeforeValidator(str), AfterValidator(lambda text: str(HttpAddress.parse(text)))
]
