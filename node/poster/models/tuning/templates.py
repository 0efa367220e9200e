"""Turn a chat into tokens by the model's own template, and find those that the assistant writes.

Few templates mark the assistant's spans. So each of its messages is replaced by a placeholder, and
the span is what that changes in the text, up to the token that ends the turn.
"""

import json
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from market.base.text import printable
from market.compute.program.tensors import Array
from node.poster.data.conversations import Answered, Completion, Dialogue, Message
from node.poster.data.faults import DataError, quote

PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
"""A model that has no chat template gets this one, which is then saved with its tokenizer."""
_PLACEHOLDER = "\ue000\ue001"
_OTHER_TEMPLATE = "Choose another model, or give a template with [model] chat_template."


@dataclass(frozen=True)
class Scored:
    tokens: Array
    is_scored: Array


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._marks = {token.content: number for number, token in added if token.content.strip()}
        self.turn_ends: dict[int, None] = {}
        """These tokens have ended an answer, so the model must stop at them."""
        self.has_chats = False

    def encode(self, example: Answered) -> Scored:
        if isinstance(example, Completion):
            return self._completion(example)
        self.has_chats = True
        self._tokenizer.chat_template = self._tokenizer.chat_template or PLAIN_TEMPLATE
        text = self._render(example)
        _check_nothing_is_dropped(example, text)
        spans = [self._span(example, number, text) for number in example.scored]
        if example.scored[-1] == len(example.messages) - 1 and not spans[-1][2]:
            text = text[: spans[-1][1]] + self._end_of_text()
            spans[-1] = spans[-1][0], len(text), True
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        is_scored = np.zeros(len(starts), bool)
        for start, end, _ in spans:
            # A tokenizer may trim spaces from its offsets, and a lone space then has no width.
            is_scored |= (ends > start) & ((starts < end) | (ends <= end))
        return Scored(np.array(encoded["input_ids"], np.int32), is_scored)

    def prompt(self, example: Answered) -> list[int]:
        """Return the tokens from which the model writes the example's last answer."""
        if isinstance(example, Completion):
            tokens = self._tokenizer.encode(example.prompt, verbose=False)
            return list(tokens[:-1] if tokens[-1] == self._tokenizer.eos_token_id else tokens)
        if not (asked := list(example.messages[: example.scored[-1]])):
            raise DataError("The chat has no message to answer. Add the user's.")
        self._tokenizer.chat_template = self._tokenizer.chat_template or PLAIN_TEMPLATE
        text = self._render(example, asked, True)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _completion(self, example: Completion) -> Scored:
        """Encode a prompt and its completion, and score the tokens after the prompt's own."""
        end = self._end_of_text()
        whole = example.prompt + example.completion.removesuffix(end) + end
        prompt, tokens = self._tokenizer([example.prompt, whole], verbose=False)["input_ids"]
        if tokens[-2:] == [self._tokenizer.eos_token_id] * 2:  # The tokenizer adds one itself.
            tokens = tokens[:-1]
        shared = len(commonprefix([prompt, tokens]))  # noqa: RUF071 - these are not paths
        return Scored(np.array(tokens, np.int32), np.arange(len(tokens)) >= shared)

    def _end_of_text(self) -> str:
        if not (end := self._tokenizer.eos_token):
            raise DataError("The tokenizer has no token that ends an answer. Set its eos_token.")
        self.turn_ends[self._tokenizer.eos_token_id] = None
        return str(end)

    def _span(self, example: Dialogue, number: int, text: str) -> tuple[int, int, bool]:
        """Return where a message starts and ends in `text`, and whether a token ends its turn."""
        messages, message = list(example.messages), example.messages[number]
        blank = {"role": "assistant", "content": _PLACEHOLDER}
        changed = self._render(example, [*messages[:number], blank, *messages[number + 1 :]])
        before, found, after = changed.rpartition(_PLACEHOLDER)
        if not found:
            raise DataError(f"The chat template does not show an answer. {_OTHER_TEMPLATE}")
        start = _shared(text, before)
        end = max(len(text) - _shared(text[start:][::-1], after[::-1]), start)
        if not message.get("tool_calls") and text.startswith(content := message["content"], start):
            end = start + len(content)
        # What a template puts between its prompt and the content, the model must write too.
        if number and text.startswith(prompt := self._render(example, messages[:number], True)):
            start = min(start, len(prompt)) if before[len(prompt) :].strip() else start
        mark = self._turn_end(text, start, end)
        return (start, end, False) if mark is None else (start, mark, True)

    def _turn_end(self, text: str, start: int, end: int) -> int | None:
        """Return the end of the tokenizer's own mark that the message runs up to, or into."""
        after = len(text) - len(text[end:].lstrip())
        for first in (after, *range(end - 1, max(start, end - 40) - 1, -1)):
            marks = [mark for mark in self._starting(text, first) if first + len(mark) > end]
            if marks:
                mark = max(marks, key=len)
                self.turn_ends[self._marks[mark]] = None
                return first + len(mark)
        return None

    def _starting(self, text: str, place: int) -> list[str]:
        candidates = (text[place : place + size] for size in range(1, 41))
        return [each for each in candidates if each in self._marks]

    def _render(
        self, example: Dialogue, messages: list[Message] | None = None, prompts: bool = False
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages or example.messages,
                tools=example.tools,
                add_generation_prompt=prompts,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise DataError(
                f"The chat template refuses this example: {printable(str(error), 200).rstrip('.')}."
                " Mend the example, or give a template with [model] chat_template."
            ) from None
        return str(text)


def _shared(text: str, other: str) -> int:
    """Count the characters with which two texts both begin."""
    size = min(len(text), len(other))
    ours, theirs = (np.frombuffer(each[:size].encode("utf-32-le"), "<u4") for each in (text, other))
    return int(np.argmax(np.append(ours != theirs, True)))


def _check_nothing_is_dropped(example: Dialogue, text: str) -> None:
    """Refuse a template that left out part of the chat, as one does with a role it lacks."""

    def require(part: object, what: str) -> None:
        part = str(part).strip()
        if not any(each in text for each in (part, json.dumps(part, ensure_ascii=False)[1:-1])):
            raise DataError(f"The chat template leaves out {what}. {_OTHER_TEMPLATE}")

    for message in example.messages:
        # A template may rightly drop an earlier answer's reasoning, or escape a tool's reply.
        if message["role"] != "assistant" and (words := message["content"].split()):
            plain = [word for word in words if word.isalnum() and word.isascii()]
            for word in plain[:1] + plain[-1:]:
                require(word, f"messages of the role {quote(message['role'])}")
        for call in message.get("tool_calls", ()):
            require(call["function"]["name"], "tool calls")
    for tool in example.tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict):
            require(function.get("name", ""), 'the list of "tools"')
