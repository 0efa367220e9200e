"""What generation needs of a language model, wherever its layers are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig


class Request(Protocol):
    """One sequence, with no padding, and its KV cache. One thread uses it at a time."""

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """Appends the tokens, and gives the last position's logits as a vector."""

    def close(self) -> None:
        """Frees the cache. It neither waits nor raises, even when the model has failed."""


class Decoder(Protocol):
    """Many threads may each use a request at once."""

    @property
    def config(self) -> "PreTrainedConfig": ...

    @property
    def generation_config(self) -> "GenerationConfig": ...

    @property
    def room(self) -> int:
        """How many tokens the stages have memory for, in all open requests together."""

    def open(self) -> Request: ...
