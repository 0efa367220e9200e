"""Turns texts into tokens: a padded row for each, or a language model's rows from all joined."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.training.batches import cut
from market.compute.training.columns import INPUT, LABEL, MASK, TOKENS
from node.poster.data.examples import Examples, Reading, Tokenizer, rows_per_block
from node.poster.data.faults import DataError
from node.poster.data.spool import Spool, spooled

DEFAULT_CONTEXT = 128
LONGEST_DEFAULT_CONTEXT = 8192
"""A labelled text is cut here if neither the job nor the model states a limit."""
PIECE_CHARACTERS = 1 << 16
_CALL_SIZE = 1 << 18
"""One call to a tokenizer handles about this many characters."""
# Tokenizers start a new token at a lone space, or at a lone line feed, whatever came before.
_SAFE_CUTS = [re.compile(rf".*\S(?={gap}\S)", re.DOTALL) for gap in (" ", "\n")]


class Utf8Bytes:
    size = 256
    padding = 0
    limit: int | None = None
    start = b""
    separator: Sequence[int] = b"\n"

    def encode(self, texts: list[str], limit: int | None) -> list[bytes]:
        return [text[:limit].encode()[:limit] for text in texts]

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class PaddedTexts:
    """Texts that stay unpadded on disk, since the longest of them decides the width of a row."""

    def __init__(self, reading: Reading, scratch: Path) -> None:
        self._reading = reading
        self._tokenizer = _tokenizer(reading)
        self._limit = reading.context or self._tokenizer.limit or LONGEST_DEFAULT_CONTEXT
        self._tokens, self._lengths = Spool(scratch), Spool(scratch)
        self.longest = self._truncated = 0

    def add(self, texts: list[str]) -> None:
        for group in _groups((text, True) for text in texts):
            encoded = [_array(tokens) for tokens in self._encode([text for text, _ in group])]
            self._tokens.add(np.concatenate(encoded, dtype=np.int32))
            self._lengths.add(np.array([len(tokens) for tokens in encoded], np.int64))
            self.longest = max(self.longest, *map(len, encoded))

    def examples(self, labels: Spool, classes: tuple[str, ...] | None) -> Examples:
        """Return the texts as rows of one width, each with its mask and its label."""
        # A module of the user's own gets no narrower rows than usual, as it may expect them.
        least = 2 if self._reading.tokenizer else DEFAULT_CONTEXT
        context = self._reading.context or max(self.longest, least)
        columns = (*_text_columns(context), labels.spec(LABEL))
        size = rows_per_block(columns)

        def blocks() -> Iterator[Arrays]:
            position = 0
            for start in range(0, labels.count, size):
                mask = np.arange(context) < self._lengths.read(start, size)[:, None]
                rows = np.full(mask.shape, self._tokenizer.padding, np.int32)
                rows[mask] = self._tokens.read(position, count := int(mask.sum()))
                position += count
                yield {INPUT: rows, MASK: mask, LABEL: labels.read(start, size)}

        return Examples(
            labels.count,
            columns,
            blocks,
            classes=classes,
            preprocessing=_preprocessing(self._reading, context),
            truncated=self._truncated,
            decode=self._tokenizer.decode,
        )

    def _encode(self, texts: list[str]) -> list[Sequence[int]]:
        """Encode with room for one token too many, which shows the texts that must be cut."""
        encoded = list(self._tokenizer.encode(texts, self._limit + 1))
        if long := [index for index, tokens in enumerate(encoded) if len(tokens) > self._limit]:
            self._truncated += len(long)
            shortened = self._tokenizer.encode([texts[index] for index in long], self._limit)
            for index, tokens in zip(long, shortened, strict=True):
                encoded[index] = tokens
        return encoded


def _widened(examples: Examples, context: int, reading: Reading) -> Examples:
    """Return labelled texts with their rows padded to `context` tokens."""
    if examples.context == context:
        return examples
    columns = (*_text_columns(context), *examples.columns[2:])
    fills = {INPUT: _tokenizer(reading).padding, MASK: False}

    def blocks() -> Iterator[Arrays]:
        for block in examples.blocks():
            for rows in cut(block, rows_per_block(columns)):
                more = ((0, 0), (0, context - rows[MASK].shape[1]))
                yield rows | {n: np.pad(rows[n], more, constant_values=v) for n, v in fills.items()}

    preprocessing = {**examples.preprocessing, "context": context}
    return replace(examples, columns=columns, blocks=blocks, preprocessing=preprocessing)


def with_one_context(
    source: Examples, held_out: Examples | None, reading: Reading
) -> tuple[Examples, Examples | None]:
    """Pad the training and the eval texts to the wider of the two. Other data is left alone."""
    if held_out is None or not source.has(MASK):
        return source, held_out
    context = max(examples.columns[0].shape[0] for examples in (source, held_out))
    return _widened(source, context, reading), _widened(held_out, context, reading)


def language_model_rows(
    documents: Iterable[Iterable[str]], reading: Reading, scratch: Path
) -> Examples:
    """Join the documents, each of which may come in any number of parts, and cut them into rows."""
    tokenizer = _tokenizer(reading)
    context = reading.context or min(DEFAULT_CONTEXT, tokenizer.limit or DEFAULT_CONTEXT)
    if context < len(tokenizer.start):
        raise DataError("The tokenizer's start tokens fill the context. Raise [data] context.")
    spool = Spool(scratch)
    tokens: Array = np.zeros(0, np.uint8 if tokenizer.size <= 256 else np.int32)
    start = _array(tokenizer.start).astype(tokens.dtype)
    for more in _tokens(documents, tokenizer):
        tokens = np.concatenate([tokens, more.astype(tokens.dtype)])
        if len(tokens) > context:
            rows, tokens = _windows(tokens, context, start)
            spool.add(rows)
    if not spool.count:
        raise DataError(
            f"The text has {len(tokens):,} tokens, and one example takes {context + 1:,}. "
            "Add more text, or lower [data] context."
        )
    examples, preprocessing = spooled({TOKENS: spool}), _preprocessing(reading, context)
    # With no start tokens, the rest begins with a token that the last row has predicted.
    dropped = len(tokens) - (not len(start))
    rest = "the last token" if dropped == 1 else f"the last {dropped:,} tokens"
    left_out = {rest: "less than a whole window"} if dropped else {}
    return replace(
        examples, preprocessing=preprocessing, decode=tokenizer.decode, left_out=left_out
    )


def _windows(tokens: Array, context: int, start: Array) -> tuple[Array, Array]:
    """Return rows of `context` + 1 tokens in which each token is predicted once, and the rest.

    A model sees its `start` tokens before every prompt, so every row begins with them. Where there
    are none, a row begins with the last token of the row before it.
    """
    if not len(start):
        whole = sliding_window_view(tokens, context + 1)[::context]
        return whole, tokens[len(whole) * context :]
    rows = []
    while len(tokens) > context:
        if np.array_equal(tokens[: len(start)], start):
            tokens = tokens[len(start) :]
        room = context + 1 - len(start)
        rows.append(np.concatenate([start, tokens[:room]]))
        tokens = tokens[room:]
    return np.stack(rows), tokens


def _tokens(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[Array]:
    """Yield the tokens of all documents, each between the tokenizer's start and its separator."""
    start, separator, is_first = _array(tokenizer.start), _array(tokenizer.separator), True
    for group in _groups(piece for parts in documents for piece in _pieces(parts)):
        encoded = tokenizer.encode([text for text, _ in group], None)
        parts = []
        for tokens, (_, is_last) in zip(encoded, group, strict=True):
            parts += [start, _array(tokens)] if is_first else [_array(tokens)]
            if is_last:
                parts.append(separator)
            is_first = is_last
        yield np.concatenate(parts)


def _pieces(parts: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield a document's pieces, and whether each is its last. No cut depends on the parts."""
    text, was_cut = "", False
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > PIECE_CHARACTERS:
            end = start + PIECE_CHARACTERS
            matches = (pattern.match(text, start, end) for pattern in _SAFE_CUTS)
            end = next((match.end() for match in matches if match), end)
            yield text[start:end], False
            start, was_cut = end, True
        text = text[start:]
    text = text.rstrip("\n\x1a")  # The separator takes the place of the last line end.
    if text or was_cut:
        yield text, True


def _groups(pieces: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    group: list[tuple[str, bool]] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece[0]) + 16
        if size >= _CALL_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _array(tokens: Sequence[int]) -> Array:
    if isinstance(tokens, bytes):
        return np.frombuffer(tokens, np.uint8)
    return np.array(tokens, np.int32)


def _tokenizer(reading: Reading) -> Tokenizer:
    return reading.tokenizer or Utf8Bytes()


def _text_columns(context: int) -> tuple[TensorSpec, TensorSpec]:
    return (
        TensorSpec(name=INPUT, dtype="int32", shape=(context,)),
        TensorSpec(name=MASK, dtype="bool", shape=(context,)),
    )


def _preprocessing(reading: Reading, context: int) -> dict[str, object]:
    named: dict[str, object] = {} if reading.tokenizer else {"tokenizer": "utf-8 bytes"}
    return {**named, "context": context}
