"""Turns labels into class numbers."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Context, Decimal
from pathlib import Path

import numpy as np

from market.work.readers.faults import MAX_CLASSES, DataError, quote, quote_all
from market.work.readers.names import tidy
from market.work.readers.numbers import Mark, plain_number
from market.work.readers.spool import Spool
from market.work.tensors import Array

_MISSING = {"", "?", "-", "na", "n/a", "nan", "null", "<na>", "inf", "-inf"}
_SPREADSHEET_ERRORS = {"#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"}
_MANY_CLASSES = 20


class Labels:
    """Spools each label as the number of its spelling, until all the classes are known."""

    def __init__(self, scratch: Path, place: Callable[[int], str]) -> None:
        """`place` says where a position that was given to `add` is in the file."""
        self.spool = Spool(scratch)
        self.spellings: dict[str, int] = {}
        self._counts = np.zeros(0, np.int64)
        self._first_positions: list[int] = []
        self._place = place

    def add(self, spellings: Sequence[str], choices: Array, positions: Array) -> None:
        """The labels are `spellings[choices]`, and every spelling is among them."""
        firsts = np.unique(choices, return_index=True)[1]
        for index in np.argsort(firsts).tolist():
            if spellings[index] not in self.spellings:
                self.spellings[spellings[index]] = len(self.spellings)
                self._first_positions.append(int(positions.flat[firsts[index]]))
        if len(self.spellings) > MAX_CLASSES:
            raise DataError(f"There are over {MAX_CLASSES:,} classes. Is this the right label?")
        numbers = np.array([self.spellings[spelling] for spelling in spellings], np.int64)[choices]
        counts = np.bincount(numbers.reshape(-1), minlength=len(self.spellings))
        counts[: len(self._counts)] += self._counts
        self._counts = counts
        self.spool.add(numbers)

    def count(self, spellings: Iterable[str]) -> int:
        return sum(int(self._counts[self.spellings[spelling]]) for spelling in spellings)

    def number(self, mark: Mark, known: tuple[str, ...] | None) -> tuple[str, ...]:
        """Make the spool give class numbers: those of the `known` classes, or in sorted order."""
        for spelling in self.spellings:
            if fault := _fault(spelling):
                raise DataError(f"{self._first_place(spelling)}: {fault}")
        names, numeric = _class_names(list(self.spellings), mark, known)
        classes = known or tuple(sorted(set(names.values()), key=Decimal if numeric else str))
        if known is None:
            self._refuse_stray_word(mark)
            _check_classes(classes, numeric, int(self._counts.sum()))
        numbers = {name: number for number, name in enumerate(classes)}
        for spelling, name in names.items():
            if name not in numbers:
                raise DataError(f"{self._first_place(spelling)}: {unknown_class(name, classes)}")
        self.spool.renumber(np.array([numbers[name] for name in names.values()], np.int64))
        return classes

    def _first_place(self, spelling: str) -> str:
        return self._place(self._first_positions[self.spellings[spelling]])

    def _refuse_stray_word(self, mark: Mark) -> None:
        """A rare word among numbers is a slip, and would change the order of every class."""
        words = [spelling for spelling in self.spellings if plain_number(spelling, mark) is None]
        if words and self.count(words) <= max(1, self._counts.sum() // 100):
            raise DataError(
                f"{self._first_place(words[0])}: {quote(words[0])} is text, but nearly all other "
                "labels are numbers. Correct it, or give this class a number too."
            )


def unknown_class(name: str, classes: Sequence[str]) -> str:
    return (
        f"the class {quote(name)} is not in the training data, which has {quote_all(classes)}.\n"
        "Correct the label or remove the example."
    )


def _fault(label: str) -> str | None:
    if "\n" in label.strip():
        return f"the label {quote(label)} spans lines. Look for a quote that is never closed."
    name = tidy(label).lower()
    if not name:
        return "the label is empty. Fill it in or remove the example."
    if name in _MISSING or name in _SPREADSHEET_ERRORS:
        return (
            f"{quote(label)} stands for a missing label. Fill it in or remove the example; "
            "if it is a class, rename it."
        )
    return None


def _class_names(
    spellings: list[str], mark: Mark, known: tuple[str, ...] | None
) -> tuple[dict[str, str], bool]:
    """The class that each spelling names. Among numbers, 1, 01 and 1.0 are one class."""
    numbers = {spelling: plain_number(spelling, mark) for spelling in spellings}
    if known is None:
        numeric = all(numbers.values())
    else:
        numeric = all(plain_number(name, ".") for name in known)
    names = {
        spelling: shortest(number) if numeric and number else tidy(spelling)
        for spelling, number in numbers.items()
    }
    return names, numeric


def shortest(number: str) -> str:
    value = Decimal(number).normalize(Context(prec=len(number)))
    return f"{value:f}" if value else "0"


def _check_classes(classes: tuple[str, ...], numeric: bool, examples: int) -> None:
    if len(classes) == 1:
        raise DataError(
            f"Every example has the label {quote(classes[0])}. Give at least two classes."
        )
    fractional = numeric and any("." in name for name in classes)
    if fractional and len(classes) > max(_MANY_CLASSES, examples // 2):
        raise DataError(
            f"The labels are {len(classes):,} different numbers, so they look like quantities and "
            'not classes. Set loss = "mse" under [model].'
        )
    seen: dict[str, str] = {}
    for name in classes:
        other = seen.setdefault(name.casefold().rstrip(".,;"), name)
        if other != name and len(name) > 1:
            raise DataError(
                f"The labels {quote(other)} and {quote(name)} differ only in letter case or "
                "punctuation. Spell them alike, or rename one if they are two classes."
            )
