"""A table's recipe says how each column becomes features. A job and its predictions share it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from market.base.record import Record
from market.compute.program.tensors import Array

Kind = Literal["number", "boolean", "category", "date"]
DateOrder = Literal["dmy", "mdy"]
DatePart = Literal["days", "month", "weekday", "hour"]

OTHER = -1
"""This is the number of a category that has none of its own."""
_PERIODS = {"month": 12, "weekday": 7, "hour": 24}
_FIRST_WEEKDAY = 3
"""1970 began on a Thursday, and Monday is 0."""


class Ingredient(Record):
    """This is one column of a table, with what was learnt about it from the training rows."""

    name: str
    kind: Kind = "number"
    fill: float | None = None
    """A gap stands for this number, or for a date this many hours after 1970 began."""
    marks_gaps: bool = False
    values: tuple[str, ...] = ()
    """Each of these categories has a feature."""
    has_other: bool = False
    """All other categories share a feature."""
    parts: tuple[DatePart, ...] = ()
    order: DateOrder | None = None

    @property
    def features(self) -> list[str]:
        name = self.name
        if self.kind == "category":
            return [f"{name}={value}" for value in self.values] + [f"{name}:other"] * self.has_other
        own = [name]
        if self.kind == "date":
            ends = (("",) if part == "days" else (" sin", " cos") for part in self.parts)
            own = [f"{name}:{p}{e}" for p, each in zip(self.parts, ends, strict=True) for e in each]
        return own + [f"{name}:missing"] * self.marks_gaps


class Encoder:
    """This turns parsed cells, of which each is one float32 and a gap is NaN, into features."""

    def __init__(
        self,
        recipe: Mapping[int, Ingredient],
        categories: Mapping[int, Sequence[str]],
    ) -> None:
        """Both mappings are keyed by a column's index. `categories` lists its values by number."""
        self._recipe = recipe
        widths = [len(each.features) for each in recipe.values()]
        self.width = sum(widths)
        self._starts = dict(zip(recipe, np.cumsum([0, *widths]).tolist(), strict=False))
        numbers = [place for place, each in recipe.items() if each.kind in ("number", "boolean")]
        self._numbers = np.array(numbers, np.int64)
        self._targets = np.array([self._starts[place] for place in numbers], np.int64)
        self._fills = np.array([recipe[place].fill or 0 for place in numbers], np.float32)
        self._marked = [place for place, each in recipe.items() if each.marks_gaps]
        self._dates = [place for place, each in recipe.items() if each.kind == "date"]
        self._offsets = {
            place: _offsets(each, categories[place])
            for place, each in recipe.items()
            if each.kind == "category"
        }

    def encode(self, cells: Array) -> Array:
        gaps = np.isnan(cells)
        if self.width == len(self._numbers) == cells.shape[1] and not gaps.any():
            return cells
        x = np.zeros((len(cells), self.width), np.float32)
        x[:, self._targets] = np.where(gaps[:, self._numbers], self._fills, cells[:, self._numbers])
        for place in self._marked:
            x[:, self._starts[place] + len(self._recipe[place].features) - 1] = gaps[:, place]
        for place in self._dates:
            for offset, values in enumerate(_date_features(self._recipe[place], cells[:, place])):
                x[:, self._starts[place] + offset] = values
        for place, offsets in self._offsets.items():
            rows = np.flatnonzero(~gaps[:, place])
            chosen = offsets[cells[rows, place].astype(np.int64)]
            x[rows[chosen >= 0], self._starts[place] + chosen[chosen >= 0]] = 1
        return x


def date_parts(hours: Array) -> dict[DatePart, Array]:
    whole = hours.astype(np.int64)
    days = whole // 24
    return {
        "days": whole / 24,
        "month": days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12,
        "weekday": (days + _FIRST_WEEKDAY) % 7,
        "hour": whole % 24,
    }


def _date_features(ingredient: Ingredient, hours: Array) -> list[Array]:
    """Put each part that repeats on a circle, so that December is next to January."""
    gaps = np.isnan(hours)
    parts, features = date_parts(np.where(gaps, ingredient.fill or 0, hours)), []
    for part in ingredient.parts:
        if part == "days":
            features.append(parts[part])
            continue
        angles = np.arange(_PERIODS[part]) * 2 * np.pi / _PERIODS[part]
        # Rounding gives every machine the same bits, and adding zero turns -0 into 0.
        waves = (wave(angles).round(4) + 0 for wave in (np.sin, np.cos))
        features += [np.where(gaps, 0, wave[parts[part]]) for wave in waves]
    return features


def _offsets(ingredient: Ingredient, categories: Sequence[str]) -> Array:
    """Return the feature of each category and, last, that of `OTHER`. With -1 there is none."""
    own = {value: offset for offset, value in enumerate(ingredient.values)}
    other = len(own) if ingredient.has_other else -1
    return np.array([*(own.get(name, other) for name in categories), other], np.int64)
