"""Each fine-tuning task says how an example becomes tokens, and how those become a row."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from market.compute.program.tensors import Array, Arrays
from market.compute.training.columns import IGNORED_LABEL, INPUT, LABEL
from market.compute.training.metrics import Labels
from node.poster.data import conversations
from node.poster.data.faults import DataError, quote_all
from node.poster.data.objects import Fields
from node.poster.models.tuning.sequences import Parts, RowLayout, Sequences, padded
from node.poster.models.tuning.templates import ChatEncoder, Scored

IDS, POSITIONS, ATTENTION_MASK = (
    f"{INPUT}.{key}" for key in ("input_ids", "position_ids", "attention_mask")
)
DECODER_IDS = f"{INPUT}.decoder_input_ids"
_TOKEN, _TARGET = 0, 1
"""These are the columns of a sequence."""
_WORDS = ("tokens", "words")
_TAGS = ("ner tags", "tags", "labels", "ner", "pos tags", "upos")
MOST_TAGS = 1000

Widening = Callable[[int], int]
"""Given the narrowest that a packed row may be, this returns its width."""


@dataclass
class TuningTask(ABC):
    head: ClassVar[str]
    """This is the end of the name of its `AutoModelFor` class."""
    labels: ClassVar[Labels]

    tokenizer: Any
    limit: int
    """A sequence is cut to this many tokens."""
    module: Callable[[], Any]
    truncated: int = 0

    @abstractmethod
    def used_keys(self, fields: Fields) -> set[str]: ...

    @abstractmethod
    def encode(self, fields: Fields) -> Parts | None:
        """Return an example's sequences, or None if cutting it leaves nothing to learn."""

    @abstractmethod
    def layout(self, every: Sequence[Sequences], widen: Widening) -> RowLayout: ...

    @abstractmethod
    def show(self, parts: Parts) -> dict[str, str]:
        """Decode an example, for the poster to check."""

    def _fills(self) -> dict[int, int]:
        return {_TOKEN: self.tokenizer.pad_token_id or 0, _TARGET: IGNORED_LABEL}

    def _decode(self, tokens: Array) -> str:
        return str(self.tokenizer.decode(tokens[tokens != IGNORED_LABEL].tolist()))

    def _masked(self, sequence: Array, width: int) -> Arrays:
        row = padded(sequence, width, self._fills())
        return {IDS: row[:, _TOKEN], ATTENTION_MASK: np.arange(width) < len(sequence)}


class Chat(TuningTask):
    head = "CausalLM"
    labels: ClassVar[Labels] = "tokens"

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def used_keys(self, fields: Fields) -> set[str]:
        return conversations.used_keys(fields)

    def encode(self, fields: Fields) -> Parts | None:
        return self._shifted([self.encoder.encode(conversations.read_answered(fields))])

    def layout(self, every: Sequence[Sequences], widen: Widening) -> RowLayout:
        longest = max(each.longest() for each in every)
        if self._keeps_examples_apart():
            width = widen(longest)
            return RowLayout(partial(self._packed, width), width, is_packed=True)
        return self._padded_layout(every)

    def show(self, parts: Parts) -> dict[str, str]:
        tokens, targets = parts[0].T
        whole = np.append(tokens, targets[-1])
        return {"input": self._decode(whole), "label": self._decode(targets)}

    def _shifted(self, sides: Sequence[Scored]) -> Parts | None:
        """Pair each token with the next one if that is scored, up to the last that is."""
        parts, is_cut = [], False
        for side in sides:
            is_cut |= bool(side.is_scored[self.limit :].any())
            targets = np.where(side.is_scored, side.tokens, IGNORED_LABEL)[1 : self.limit]
            if not len(scored := np.flatnonzero(targets != IGNORED_LABEL)):
                self.truncated += 1
                return None
            parts.append(np.stack([side.tokens[: len(targets)], targets], 1)[: scored[-1] + 1])
        self.truncated += is_cut
        return parts

    def _packed(self, width: int, examples: Sequence[Parts]) -> Arrays:
        """Join examples into a row. The model tells them apart by positions that restart at 0."""
        parts = [part for example in examples for part in example]
        row = padded(np.concatenate(parts), width, self._fills())
        positions = np.concatenate([np.arange(len(part), dtype=np.int32) for part in parts])
        positions = np.pad(positions, (0, width - len(positions)))
        return {IDS: row[:, _TOKEN], POSITIONS: positions, LABEL: row[:, _TARGET].astype(np.int64)}

    def _padded_layout(self, every: Sequence[Sequences]) -> RowLayout:
        width = max(each.longest() for each in every)

        def to_row(examples: Sequence[Parts]) -> Arrays:
            row = padded(examples[0][0], width, self._fills())
            return {IDS: row[:, _TOKEN], LABEL: row[:, _TARGET].astype(np.int64)}

        return RowLayout(to_row, width)

    def _keeps_examples_apart(self) -> bool:
        """Whether the model gives a packed sequence the logits that it gives that one alone."""
        import torch

        module = self.module()
        first, second = torch.arange(1, 9).reshape(2, 1, 4)
        packed = {"input_ids": torch.cat([first, second], 1), "use_cache": False}
        with torch.no_grad():
            alone = module(input_ids=second, use_cache=False).logits
            try:
                both = module(**packed, position_ids=torch.arange(8)[None] % 4).logits
            except (TypeError, ValueError, RuntimeError, IndexError):
                return False
        return bool((both[:, 4:] - alone).abs().max() <= 1e-4 * alone.abs().max())


class Preference(Chat):
    """A label has a token's target, and the number of its sequence within the row."""

    labels = "pairs"

    def encode(self, fields: Fields) -> Parts | None:
        return self._shifted(list(map(self.encoder.encode, conversations.read_pair(fields))))

    def show(self, parts: Parts) -> dict[str, str]:
        chosen, rejected = (super(Preference, self).show([part]) for part in parts)
        return {"input": chosen["input"], "chosen": chosen["label"], "rejected": rejected["label"]}

    def _packed(self, width: int, examples: Sequence[Parts]) -> Arrays:
        row = super()._packed(width, examples)
        lengths = [len(part) for example in examples for part in example]
        numbers = np.repeat(np.arange(len(lengths)), lengths)
        numbers = np.pad(numbers, (0, width - len(numbers)), constant_values=-1)
        return row | {LABEL: np.stack([row[LABEL], numbers], -1)}

    def _padded_layout(self, every: Sequence[Sequences]) -> RowLayout:
        width = max(each.longest(side) for each in every for side in (0, 1))

        def to_row(examples: Sequence[Parts]) -> Arrays:
            rows = np.stack([padded(part, width, self._fills()) for part in examples[0]])
            numbers = np.broadcast_to(np.arange(2)[:, None], (2, width))
            return {IDS: rows[..., _TOKEN], LABEL: np.stack([rows[..., _TARGET], numbers], -1)}

        return RowLayout(to_row, 2 * width)


class Seq2Seq(TuningTask):
    head, labels = "Seq2SeqLM", "tokens"

    def used_keys(self, fields: Fields) -> set[str]:
        return conversations.used_keys(fields)

    def encode(self, fields: Fields) -> Parts:
        source, target = source_and_target(conversations.read_answered(fields))
        sides, is_cut = [], False
        for key, text in (("text", source), ("text_target", target)):
            encode = partial(self.tokenizer, **{key: text}, verbose=False)
            if len(tokens := encode()["input_ids"]) > self.limit:
                tokens, is_cut = encode(truncation=True, max_length=self.limit)["input_ids"], True
            sides.append(tokens)
        self.truncated += is_cut
        return [np.array([tokens, tokens], np.int32).T for tokens in sides]

    def layout(self, every: Sequence[Sequences], widen: Widening) -> RowLayout:
        import torch

        widths = [max(each.longest(side) for each in every) for side in (0, 1)]
        module = self.module()

        def to_row(examples: Sequence[Parts]) -> Arrays:
            source, target = examples[0]
            labels = padded(target, widths[1], self._fills())[:, _TARGET].astype(np.int64)
            shifted = module.prepare_decoder_input_ids_from_labels(torch.from_numpy(labels[None]))
            return self._masked(source, widths[0]) | {
                DECODER_IDS: shifted[0].numpy(),
                LABEL: labels,
            }

        return RowLayout(to_row, sum(widths))

    def show(self, parts: Parts) -> dict[str, str]:
        source, target = (self._decode(part[:, _TOKEN]) for part in parts)
        return {"input": source, "label": target}


def source_and_target(example: conversations.Answered) -> tuple[str, str]:
    if isinstance(example, conversations.Completion):
        return example.prompt, example.completion
    *asked, answer = example.messages
    if list(example.scored) != [len(asked)] or answer.get("tool_calls"):
        raise DataError(
            "A sequence-to-sequence model gives one answer, at the end. Split the chat, or choose "
            "a causal language model."
        )
    return "\n\n".join(message["content"] for message in asked), answer["content"]


@dataclass
class Tagging(TuningTask):
    """A word's first token is scored on the word's tag."""

    head, labels = "TokenClassification", "tags"
    tags: dict[str, int] = field(default_factory=dict)
    """This numbers the tags as they are met."""
    outputs: Array | None = None
    """Once the classes are in order, this has the model's output for each of those numbers."""

    def used_keys(self, fields: Fields) -> set[str]:
        return set(tagged_keys(fields) or ())

    def encode(self, fields: Fields) -> Parts | None:
        words, tags = words_and_tags(fields)
        encode = partial(self.tokenizer, words, is_split_into_words=True, verbose=False)
        if len((encoded := encode())["input_ids"]) > self.limit:
            encoded = encode(truncation=True, max_length=self.limit)
            self.truncated += 1
        numbers = [self.tags.setdefault(tag, len(self.tags)) for tag in tags]
        if len(self.tags) > MOST_TAGS:
            raise DataError(f"There are over {MOST_TAGS:,} tags. Check the column of tags.")
        owners = encoded.word_ids()
        targets = [
            IGNORED_LABEL if word in (None, before) else numbers[word]
            for before, word in zip([None, *owners], owners, strict=False)
        ]
        is_scored = max(targets, default=IGNORED_LABEL) >= 0
        return [np.array([encoded["input_ids"], targets], np.int32).T] if is_scored else None

    def layout(self, every: Sequence[Sequences], widen: Widening) -> RowLayout:
        width = max(each.longest() for each in every)

        def to_row(examples: Sequence[Parts]) -> Arrays:
            assert self.outputs is not None
            met = padded(examples[0][0], width, self._fills())[:, _TARGET]
            labels = np.where(met < 0, IGNORED_LABEL, self.outputs[np.maximum(met, 0)])
            return self._masked(examples[0][0], width) | {LABEL: labels.astype(np.int64)}

        return RowLayout(to_row, width)

    def show(self, parts: Parts) -> dict[str, str]:
        tokens, targets = parts[0].T
        tags = " ".join(list(self.tags)[number] for number in targets[targets >= 0])
        return {"input": self._decode(tokens), "label": tags}


def tagged_keys(fields: Fields) -> tuple[str, str] | None:
    words, tags = (next((k for k in keys if k in fields), None) for keys in (_WORDS, _TAGS))
    return (words, tags) if words and tags else None


def words_and_tags(fields: Fields) -> tuple[list[str], list[str]]:
    if not (keys := tagged_keys(fields)):
        raise DataError(
            f"This example has only {quote_all(sorted(fields)) or 'empty values'}. Give each a list"
            ' of "tokens" and a list of "tags", or remove it.'
        )
    words, tags = (read_list(fields[key]) for key in keys)
    if len(words) != len(tags):
        raise DataError("The words and the tags differ in number. Give each word one tag.")
    return words, [tag.strip() for tag in tags]


def read_words(fields: Fields) -> tuple[list[str], list[str] | None]:
    """Return a sentence to tag, and its tags if it has them."""
    if tagged_keys(fields):
        return words_and_tags(fields)
    if not (key := next((key for key in (*_WORDS, "text") if key in fields), None)):
        raise DataError('Give each example a list of "tokens", or name theirs with [data] text.')
    if not (words := read_list(fields[key])):
        raise DataError("This example has no words. Remove it.")
    return words, None


def read_list(value: object) -> list[str]:
    """Read a list of words or tags. A table's cell holds it as JSON, or with spaces between."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith("[") else value.split()
        except (ValueError, RecursionError):
            raise DataError('A list is not valid JSON. Write it like ["a", "b"].') from None
    if not isinstance(value, list) or any(type(each) not in (str, int) for each in value):
        raise DataError('Write the words and the tags as two lists, like ["a", "b"].')
    return [str(each).encode(errors="replace").decode() for each in value]


TASKS: dict[str, type[TuningTask]] = {
    "chat": Chat,
    "preference": Preference,
    "seq2seq": Seq2Seq,
    "token-classification": Tagging,
}
