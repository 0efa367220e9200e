"""Defines what generation needs from a language model, wherever its layers are."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig


class DecodingRequest(Protocol):
    """A request is one unpadded sequence and its KV cache. One thread uses it at a time."""

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """Append the tokens, and return the last position's logits as a vector."""

    def close(self) -> None:
        """Free the cache. This neither waits nor raises, even when the model has failed."""


class Decoder(Protocol):
    """Many threads may each use a request at once."""

    @property
    def config(self) -> "PreTrainedConfig": ...

    @property
    def generation_config(self) -> "GenerationConfig": ...

    @property
    def room(self) -> int:
        """Return how many tokens the stages have memory for, over all open requests."""

    def open(self) -> DecodingRequest: ...
