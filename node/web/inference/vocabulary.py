"""Lets many threads share a model's tokenizer and chat template."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from torch import Tensor

from market.base.errors import InputError
from market.base.text import printable
from node.poster.usercode import user_errors
from node.web.inference.refusals import ApiError

_NO_TOKENIZER = "{} has no tokenizer. Save one there with save_pretrained."


def validate_has_tokenizer(folder: Path) -> None:
    """Refuse the folder of a model that reads tokens and was saved without its tokenizer."""
    config = folder / "config.json"
    reads_tokens = config.is_file() and b'"vocab_size"' in config.read_bytes()
    if reads_tokens and not any([*folder.glob("tokenizer*"), *folder.glob("vocab*")]):
        raise InputError(_NO_TOKENIZER.format(folder))


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A tokenizer stores each call's options, so it is not thread-safe.
        self._lock = threading.Lock()

    @classmethod
    def load(cls, source: str) -> Self:
        """Load the tokenizer of a Hugging Face name or folder."""
        from transformers import AutoTokenizer

        validate_has_tokenizer(Path(source))
        shown = printable(source)
        fix = "Check the model's name or folder. One that needs its own code is not supported."
        with user_errors(f"Loading the tokenizer of {shown}", fix):
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            raise InputError(_NO_TOKENIZER.format(shown))
        return cls(tokenizer)

    @property
    def end(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    @property
    def longest(self) -> int:
        return int(self._tokenizer.model_max_length)

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return list(self._tokenizer.encode(text, verbose=False))

    def tensors(self, text: str) -> dict[str, Tensor]:
        with self._lock:
            return dict(self._tokenizer(text, return_tensors="pt", verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        with self._lock:
            return str(self._tokenizer.decode(list(tokens), **options))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Apply the chat template in Jinja's sandbox. Control tokens in messages stay text."""
        if not self._tokenizer.chat_template:
            message = "This model has no chat template. Use /v1/completions."
            raise ApiError(message, param="messages")
        try:
            with self._lock:
                encoded = self._tokenizer.apply_chat_template(
                    list(messages),
                    add_generation_prompt=True,
                    sanitize_control_tokens=True,
                    tokenizer_kwargs={"verbose": False},
                )
        except TemplateError as error:
            reason = printable(str(error)).rstrip(".")
            raise ApiError(f"The chat template refused: {reason}.", param="messages") from None
        return list(encoded["input_ids"])
