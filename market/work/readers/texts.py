"""Text to tokens: a padded row for each text, or a language model's rows from all texts joined."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from market.work.examples import INPUT, LABEL, MASK, TOKENS, Examples, Reading, Tokenizer
from market.work.readers.faults import DataError
from market.work.readers.spool import Spool, spooled
from market.work.tensors import Array

PIECE_CHARACTERS = 1 << 16
_CALL_SIZE = 1 << 18
"""About how many characters or tokens one call to a tokenizer handles."""
# Tokenizers start a new token at a lone space, or at a lone line feed, whatever came before.
_SAFE_CUTS = [re.compile(rf".*\S(?={gap}\S)", re.DOTALL) for gap in (" ", "\n")]


class Utf8Bytes:
    size = 256
    padding = 0
    separator = b"\n"

    def encode(self, texts: list[str], limit: int | None) -> list[bytes]:
        return [text[:limit].encode()[:limit] for text in texts]


class PaddedTexts:
    def __init__(self, reading: Reading, scratch: Path) -> None:
        self.spools = {INPUT: Spool(scratch), MASK: Spool(scratch)}
        self.preprocessing = _preprocessing(reading)
        self._tokenizer: Tokenizer = reading.tokenizer or Utf8Bytes()
        self._context = reading.context

    def add(self, texts: list[str]) -> None:
        size = max(_CALL_SIZE // self._context, 1)
        for start in range(0, len(texts), size):
            encoded = self._tokenizer.encode(texts[start : start + size], self._context)
            mask = np.arange(self._context) < np.array([[len(tokens)] for tokens in encoded])
            rows = np.full(mask.shape, self._tokenizer.padding, np.int32)
            rows[mask] = np.concatenate([_array(tokens) for tokens in encoded])
            self.spools[INPUT].add(rows)
            self.spools[MASK].add(mask)

    def examples(self, labels: Spool, classes: tuple[str, ...] | None) -> Examples:
        """Return the texts as rows of one width, each with its mask and its label."""
        spools = {**self.spools, LABEL: labels}
        return spooled(spools, classes=classes, preprocessing=self.preprocessing)


def language_model_rows(
    documents: Iterable[Iterable[str]], reading: Reading, scratch: Path
) -> Examples:
    """Each document may come in any number of parts. A row ends with the next row's first token."""
    tokenizer: Tokenizer = reading.tokenizer or Utf8Bytes()
    context, spool = reading.context, Spool(scratch)
    tokens: Array = np.zeros(0, np.uint8 if tokenizer.size <= 256 else np.int32)
    for more in _tokens(documents, tokenizer):
        tokens = np.concatenate([tokens, more.astype(tokens.dtype)])
        if len(tokens) > context:
            rows = sliding_window_view(tokens, context + 1)[::context]
            spool.add(rows)
            tokens = tokens[len(rows) * context :]
    if not spool.count:
        raise DataError(
            f"The text has {len(tokens):,} tokens, and one example takes {context + 1:,}. "
            "Add more text, or lower context under [data]."
        )
    return spooled({TOKENS: spool}, preprocessing=_preprocessing(reading))


def _tokens(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[Array]:
    separator = _array(tokenizer.separator)
    for group in _groups(piece for parts in documents for piece in _pieces(parts)):
        encoded = tokenizer.encode([text for text, _ in group], None)
        parts = []
        for tokens, (_, is_last) in zip(encoded, group, strict=True):
            parts += [_array(tokens), separator] if is_last else [_array(tokens)]
        yield np.concatenate(parts)


def _pieces(parts: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """A document's pieces, and whether each is its last. The cuts do not depend on the parts."""
    text, was_cut = "", False
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > PIECE_CHARACTERS:
            end = start + PIECE_CHARACTERS
            cuts = (pattern.match(text, start, end) for pattern in _SAFE_CUTS)
            end = next((cut.end() for cut in cuts if cut), end)
            yield text[start:end], False
            start, was_cut = end, True
        text = text[start:]
    text = text.rstrip("\n\x1a")  # the separator takes the place of the last line end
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


def _preprocessing(reading: Reading) -> dict[str, object]:
    named: dict[str, object] = {} if reading.tokenizer else {"tokenizer": "utf-8 bytes"}
    return {**named, "context": reading.context}
