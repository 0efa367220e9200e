"""What is stored about a batch job: which inputs make up each task, and which tasks are done."""

import os
from typing import Annotated, Literal
from urllib.parse import quote, unquote_to_bytes

from pydantic import AfterValidator, PlainSerializer, ValidationInfo

from market.base.record import Digest, Record
from market.protocol.lease import Contribution
from node.poster.batch.layout import is_safe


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
    version: Literal[1] = 1
    names: tuple[Name, ...]
    """The names are in the order in which the inputs were given."""
    groups: tuple[Group, ...]

    def names_in(self, group: int) -> list[str]:
        return [self.names[index] for index in self.groups[group].inputs]


class Finished(Record):
    """One line of a batch job's journal."""

    version: Literal[1] = 1
    group: int
    contribution: Contribution
