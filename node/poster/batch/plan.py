"""What is stored about a batch job: its tasks' inputs, which are done, and where outputs go."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote_to_bytes

from pydantic import AfterValidator, Field, PlainSerializer, ValidationInfo

from market.base.record import Digest, Record
from market.protocol.confirming import Claim, Claims, Confirm

OWN_FOLDER = ".tensorbid"
"""It holds everything but the outputs, so that `out/*` is the outputs alone."""
FAILURES = Path(OWN_FOLDER, "failures.jsonl")
RECORD = Path(OWN_FOLDER, "record.json")
_MAX_PART_BYTES = 255
_MAX_NAME_BYTES = 2048


def is_safe(name: str) -> bool:
    """Whether a file of this name stays inside an output folder, and out of its `OWN_FOLDER`."""
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    parts = encoded.split(b"/")
    return (
        len(encoded) <= _MAX_NAME_BYTES
        and b"\0" not in encoded
        and parts[0].lower() != OWN_FOLDER.encode()
        and all(part not in (b"", b".", b"..") and len(part) <= _MAX_PART_BYTES for part in parts)
    )


def _read_name(text: str, info: ValidationInfo) -> str:
    name = os.fsdecode(unquote_to_bytes(text)) if info.mode == "json" else text
    if not is_safe(name):
        raise ValueError("the name leads out of the output folder")
    return name


Name = Annotated[
    str,
    AfterValidator(_read_name),
    PlainSerializer(lambda name: quote(os.fsencode(name)), when_used="json"),
]
"""A name is percent-encoded in JSON, since a file's name need not be Unicode."""


class Group(Record):
    blob: Digest
    inputs: tuple[int, ...]
    """These are indices into the plan's `names`."""


class BatchPlan(Record):
    version: Literal[1, 2] = 2
    names: tuple[Name, ...]
    """The names are in the order in which the inputs were given."""
    groups: tuple[Group, ...]
    confirm: Confirm = Field(default="sample", exclude_if=lambda confirm: confirm == "sample")
    """A plan of version 1 has none, and its sealed record must encode as it did."""

    def names_in(self, group: int) -> list[str]:
        return [self.names[index] for index in self.groups[group].inputs]


class Finished(Claim):
    """One line of a batch job's journal. It holds a group's claims, and replaces earlier lines."""

    version: Literal[1, 2] = 2
    group: int
    second: Claim | None = None

    @classmethod
    def of(cls, group: int, claims: Claims) -> Self:
        return cls(**dict(claims[0]), group=group, second=claims[1] if claims[1:] else None)

    @property
    def claims(self) -> Claims:
        first = Claim(**{name: getattr(self, name) for name in Claim.model_fields})
        return (first, self.second) if self.second else (first,)
