"""Turns labels into class numbers."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Context, Decimal
from pathlib import Path

import numpy as np

from market.compute.program.tensors import Array
from node.poster.data.faults import MAX_CLASSES, DataError, quote, quote_all
from node.poster.data.names import tidy
from node.poster.data.numbers import Mark, plain_number
from node.poster.data.problems import SHOWN_PLACES, Problems
from node.poster.data.spool import Spool

_MISSING = {"", "?", "-", "na", "n/a", "nan", "null", "<na>", "inf", "-inf"}
_SPREADSHEET_ERRORS = {"#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"}
_MANY_CLASSES = 20
_SOME_CLASSES = 8
_RARE_SHARE = 0.1
"""Quantities thin out toward their ends, where at least this share of the values occurs once."""
_ROWS_OF_A_CLASS = 10
_UNUSED_SHARE = 0.1
"""A numbering of classes may skip a few numbers."""
_AMOUNT = re.compile(r"(?P<before>-?[$€£¥₹] ?|)[+-]?\d[\d.,' ]*+(?P<after>\D{0,8})")
"""This matches a number, which may have a currency sign or a unit."""

STATE_THE_LOSS = (
    'Set [model] loss = "mse" to predict a number, or [model] loss = "cross_entropy" for a class.'
)


class SpooledLabels:
    """Labels on disk, each kept as the number of its spelling until all classes are known."""

    def __init__(self, scratch: Path, place: Callable[[int], str]) -> None:
        """`place` says where a position that was given to `add` is in the file."""
        self.spool = Spool(scratch)
        self.spellings: dict[str, int] = {}
        self._counts = np.zeros(0, np.int64)
        self._first_positions: list[int] = []
        self._place = place

    def add(self, spellings: Sequence[str], choices: Array, positions: Array) -> None:
        """Add the labels `spellings[choices]`, among which every spelling must occur."""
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

    def are_quantities(self, mark: Mark, *, named_as_classes: bool) -> bool:
        """Tell whether a job that states no loss should predict these labels as numbers."""
        counts: Counter[float] = Counter()
        for spelling, count in zip(self.spellings, self._counts.tolist(), strict=True):
            if (number := plain_number(spelling, mark)) is None:
                return False
            counts[float(number)] += count
        return are_quantities(counts, named_as_classes=named_as_classes)

    def number(self, mark: Mark, known: tuple[str, ...] | None) -> tuple[str, ...]:
        """Make the spool give class numbers: those of the `known` classes, or in sorted order."""
        self._refuse_missing()
        names, numeric = _class_names(list(self.spellings), mark, known)
        classes = known or tuple(sorted(set(names.values()), key=Decimal if numeric else str))
        if known is None:
            self._refuse_stray_word(mark)
            _check_classes(classes, numeric, int(self._counts.sum()))
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := [spelling for spelling, name in names.items() if name not in numbers]:
            self._refuse(unknown, unknown_class(names[unknown[0]], classes))
        self.spool.numbers = np.array([numbers[name] for name in names.values()], np.int64)
        return classes

    def refuse_quantities_as_text(self, mark: Mark) -> None:
        """Refuse labels that are text only for their unit, or for a few words among them."""
        self._refuse_missing()
        words = [spelling for spelling in self.spellings if plain_number(spelling, mark) is None]
        if words and count_units(self.spellings) > max(_MANY_CLASSES, len(self.spellings) / 2):
            self._refuse(
                words,
                f"{quote(words[0])} is not a plain number, but the labels look like quantities.\n"
                "Write plain numbers, with no unit. If they are classes, set "
                '[model] loss = "cross_entropy".',
            )

    def _refuse_missing(self) -> None:
        if faulty := list(filter(_fault, self.spellings)):
            self._refuse(faulty, str(_fault(faulty[0])))

    def _refuse(self, spellings: list[str], fault: str) -> None:
        """Raise `fault`, which is that of the first spelling, and say where the others are."""
        shown = spellings[:SHOWN_PLACES]
        places = [self._place(self._first_positions[self.spellings[text]]) for text in shown]
        quoted = [f"{quote(text)} ({place})" for text, place in zip(shown, places, strict=True)]
        problems = Problems()
        problems.add(self, f"{places[0]}: {fault}", quoted, len(spellings))
        problems.refuse()

    def _refuse_stray_word(self, mark: Mark) -> None:
        """Refuse a rare word among numbers. It is a typo, and would reorder every class."""
        words = [spelling for spelling in self.spellings if plain_number(spelling, mark) is None]
        if words and self.count(words) <= max(1, self._counts.sum() // 100):
            self._refuse(
                words,
                f"{quote(words[0])} is text, but nearly all other labels are numbers. Correct it, "
                "or give this class a number too.",
            )


def are_quantities(counts: Mapping[float, int], *, named_as_classes: bool = False) -> bool:
    """Tell quantities from classes by how often each number occurs. Raise if either could be."""
    values, rows = len(counts), sum(counts.values())
    if has_one_row_per_class(values, rows):
        return True
    is_whole = all(value.is_integer() for value in counts)
    gaps = max(counts) - min(counts) + 1 - values if min(counts) in (0, 1) else math.inf
    if is_whole and (named_as_classes or not gaps):
        return False
    if values <= _MANY_CLASSES:
        return values > max(rows / 2, 2)
    rare = sum(count == 1 for count in counts.values())
    if not is_whole or rows < _ROWS_OF_A_CLASS * values or rare >= _RARE_SHARE * values:
        return True
    if gaps <= _UNUSED_SHARE * values:
        return False
    raise DataError(
        f"The labels are {values:,} whole numbers from {min(counts):.0f} to {max(counts):.0f}, "
        f"which could be quantities or the codes of classes.\n{STATE_THE_LOSS}"
    )


def count_units(texts: Iterable[str]) -> int:
    """Count the texts that are numbers with the commonest unit or currency sign, or with none."""
    amounts = (found for text in texts if (found := _AMOUNT.fullmatch(tidy(text))))
    units = Counter((found["before"].strip("- "), found["after"]) for found in amounts)
    return max(units.values(), default=0)


def has_one_row_per_class(classes: int, rows: int) -> bool:
    """Tell whether most classes have one example, from which no classifier can learn."""
    return classes > max(_MANY_CLASSES, rows / 2) or classes >= max(_SOME_CLASSES, 0.9 * rows)


def class_numbers(spellings: Sequence[str], mark: Mark, classes: tuple[str, ...]) -> Array:
    """Return each label's number among `classes`, in any letter case, or NaN if it has none."""
    names, _ = _class_names(list(dict.fromkeys(spellings)), mark, classes)
    numbers = {tidy(name): number for number, name in enumerate(classes)}
    folded = {name.casefold(): number for name, number in numbers.items() if len(name) > 1}
    found = (names[spelling] for spelling in spellings)
    return np.array(
        [numbers.get(name, folded.get(name.casefold(), np.nan)) for name in found], float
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
    """Return the class of each spelling, and whether all are numbers, so that 01 is 1.0."""
    numbers = {spelling: plain_number(spelling, mark) for spelling in spellings}
    if known is None:
        numeric = all(numbers.values())
    else:
        numeric = all(plain_number(name, ".") for name in known)
    names = {
        spelling: shortest_decimal(number) if numeric and number else tidy(spelling)
        for spelling, number in numbers.items()
    }
    return names, numeric


def shortest_decimal(number: str) -> str:
    value = Decimal(number).normalize(Context(prec=len(number)))
    return f"{value:f}" if value else "0"


def _check_classes(classes: tuple[str, ...], numeric: bool, examples: int) -> None:
    if len(classes) == 1:
        raise DataError(
            f"Every example has the label {quote(classes[0])}. Give at least two classes; an empty "
            "label is no class."
        )
    if has_one_row_per_class(len(classes), examples):
        found = f"The {examples:,} examples have {len(classes):,} different labels"
        if numeric:
            raise DataError(
                f'{found}, which look like quantities and not classes. Set [model] loss = "mse".'
            )
        raise DataError(
            f"{found}, such as {quote(classes[0])}, so these are not classes. A label is a class "
            "or a plain number: a job cannot learn to write one.\nChoose another label. Or, for "
            "a language model, join each prompt and its answer in one text, and give no label."
        )
    seen, problems = dict[str, str](), Problems()
    for name in classes:
        other = seen.setdefault(name.casefold().rstrip(".,;"), name)
        if other != name and len(name) > 1:
            fault = (
                f"The labels {quote(other)} and {quote(name)} differ only in letter case or "
                "punctuation. Spell them alike, or rename one if they are two classes."
            )
            problems.add(classes, fault, [f"{quote(other)} with {quote(name)}"])
    problems.refuse()
