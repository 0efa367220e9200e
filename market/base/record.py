"""The base of everything that is hashed, stored or sent: immutable, bounded and strict JSON."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from market.base.errors import PeerError

Digest = Annotated[str, StringConstraints(pattern=r"^0x[0-9a-f]{64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, data: bytes | str) -> Self:
        """Parse bytes that a stranger may have written."""
        try:
            return cls.model_validate_json(data, strict=True)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            place = ".".join(str(part) for part in first["loc"])
            raise PeerError(f"malformed {cls.__name__} at {place!r:.80}: {first['msg']}") from None
