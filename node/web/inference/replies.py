"""Collects the answers to a request, and formats them for each of the three routes."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from node.web.inference.bodies import Sampling

Json = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """A choice is one of the answers that a request asks for."""

    index: int
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    is_sampling: bool
    is_chat: bool

    @property
    def size(self) -> int:
        return len(self.prompt) + self.max_tokens


@dataclass(frozen=True)
class TokenText:
    """This is the text of one token, which may be empty."""

    index: int
    text: str
    ending: Literal["stop", "length"] | None


class ApiReply:
    """Collects a request's tokens. This base class formats them for /v1/completions."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, choices: Sequence[Choice], prompt_tokens: int, echoes: Sequence[str] = ()
    ) -> None:
        self.id = f"{self._PREFIX}-{secrets.token_hex(12)}"
        self.choices = choices
        self.prompt_tokens = prompt_tokens
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._echoes = echoes or [""] * len(choices)
        self._pieces: list[list[TokenText]] = [[] for _ in choices]

    @property
    def written_tokens(self) -> int:
        return sum(map(len, self._pieces))

    def add(self, piece: TokenText) -> None:
        self._pieces[piece.index].append(piece)

    def whole(self) -> Json:
        choices = [
            _choice(index, self._message(self._text(index)), pieces[-1].ending)
            for index, pieces in enumerate(self._pieces)
        ]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def chunks(self, piece: TokenText) -> Iterator[Json]:
        """Yield the events of a stream for the token that was added last."""
        if self.written_tokens == 1:
            # OpenAI's client needs the choices to first appear in their order.
            for index in range(len(self.choices)):
                if opening := self._opening(index):
                    yield self._chunk([_choice(index, opening)])
        if piece.text:
            yield self._chunk([_choice(piece.index, self._delta(piece.text))])
        if piece.ending:
            yield self._chunk([_choice(piece.index, self._delta(""), piece.ending)])

    def usage_chunk(self) -> Json:
        return {**self._chunk([]), "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": choices, "usage": None}

    def _text(self, index: int) -> str:
        return self._echoes[index] + "".join(piece.text for piece in self._pieces[index])

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.written_tokens,
            "total_tokens": self.prompt_tokens + self.written_tokens,
        }

    def _message(self, text: str) -> Json:
        return {"text": text}

    def _opening(self, index: int) -> Json:
        return {"text": self._echoes[index]} if self._echoes[index] else {}

    def _delta(self, text: str) -> Json:
        return {"text": text}


class ChatReply(ApiReply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _message(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}


class InferReply(ApiReply):
    _PREFIX = "infer"

    def whole(self) -> Json:
        ending = self._pieces[0][-1].ending
        return {"outputs": self._text(0), "finish_reason": ending, "usage": self._usage()}


def _choice(index: int, content: Json, ending: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": ending}
