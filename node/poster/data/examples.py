"""These types hold a poster's examples as training takes them, from a file of any format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, cast

import numpy as np
from blake3 import blake3

from market.base.record import Digest
from market.compute.program.tensors import Array, Arrays, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

BLOCK_BYTES = 32 << 20
UNIQUE_ID = "a unique id"
"""This is the reason given for a column that is left out although its user did not ask."""

Format = Literal["CSV or TSV", "JSON", "Parquet", "Excel", "plain text", "images", "arrays"]


def rows_per_block(columns: Sequence[TensorSpec]) -> int:
    return max(BLOCK_BYTES // max(sum(column.bytes for column in columns), 1), 1)


class Tokenizer(Protocol):
    size: int
    """Every token is below this."""
    padding: int
    separator: Sequence[int]
    """These tokens follow each text when texts are joined."""
    limit: int | None
    """The model reads at most this many tokens at once, if it states a limit."""

    @property
    def start(self) -> Sequence[int]:
        """The tokenizer puts these tokens before every prompt."""

    def decode(self, tokens: list[int]) -> str:
        """Return the text of the tokens, with the special ones shown."""

    def encode(self, texts: list[str], limit: int | None) -> Sequence[Sequence[int]]:
        """With a `limit`, each text is one input: marked as the model expects, and cut to fit."""


@dataclass(frozen=True)
class Reading:
    """This says how a job's files are read. `DataSection` explains the fields that it shares."""

    categorical: bool | None = None
    """This says whether labels are classes. With None they are, if that changes no number."""
    chooses_task: bool = False
    """The job states no loss, so labels are classes unless they look like quantities."""
    encoding: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    sheet: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    label: str | None = None
    text: str | None = None
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    """A table to predict from has these columns, and its others do not matter."""
    own_module: bool = False
    """The model is the user's own, so nothing adds features that the user would not count."""
    context: int | None = None
    tokenizer: Tokenizer | None = None
    """By default, a text's tokens are its UTF-8 bytes."""
    image_size: int | None = None
    resize: Callable[["Image"], Array] | None = None
    """A model may bring this in place of `image_size`. It gives uint8 (3, height, width)."""


@dataclass(frozen=True, eq=False)
class Examples:
    count: int
    columns: tuple[TensorSpec, ...]
    """These give the name, type and shape of each part of a row. Class numbers are int64."""
    blocks: Callable[[], Iterator[Arrays]]
    """Each call yields all rows in the file's order, a few tens of megabytes at a time."""
    features: tuple[str, ...] | None = None
    """These are a table's column names, in the order of `x`."""
    classes: tuple[str, ...] | None = None
    """These name the class numbers, unless the file itself held class numbers."""
    preprocessing: Mapping[str, object] = field(default_factory=dict)
    """This JSON tells how a text or an image became a row."""
    format: Format = "arrays"
    left_out: Mapping[str, str] = field(default_factory=dict)
    """This maps each column, array or file that is not used to the reason."""
    decisions: Mapping[str, str] = field(default_factory=dict)
    """This says what was made of each column that is not used as it stands."""
    truncated: int = 0
    """This many examples lost tokens."""
    decode: Callable[[list[int]], str] | None = None
    """This turns a text example's tokens back into text, with the special ones shown."""

    @property
    def ids(self) -> list[str]:
        """Return the columns that are left out because they only identify a row."""
        return [name for name, reason in self.left_out.items() if reason == UNIQUE_ID]

    @property
    def context(self) -> int | None:
        """Return the number of tokens in one example, if the examples are text."""
        return cast(int | None, self.preprocessing.get("context"))

    def has(self, column: str) -> bool:
        return any(spec.name == column for spec in self.columns)

    def digest(self) -> Digest:
        """Hash the values alone, whatever the format and the spelling of a table's names."""
        hashers = {c.name: blake3(c.encode()) for c in self.columns}
        for block in self.blocks():
            for name, hasher in hashers.items():
                hasher.update(np.ascontiguousarray(block[name]).reshape(-1).view(np.uint8).data)
        parts = b"".join(hasher.digest() for hasher in hashers.values())
        return "0x" + blake3(parts, derive_key_context="tensorbid examples 1").hexdigest()
