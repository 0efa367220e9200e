"""These types say what each kind of prediction is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from node.poster.data.examples import Reading
from node.poster.using.predict_folder import Preprocessing

Cell = str | float | list[str]
WriteRow = Callable[[Sequence[Cell]], None]
"""The first row names the columns."""


@dataclass(frozen=True)
class PredictRequest:
    folder: Path
    about: Preprocessing
    data: Path
    reading: Reading
    """This is what the user said about `data`."""
    factory: str | None
    """The user names this function, like "model.py:build", to build the module."""
    max_tokens: int
    only_held_out: bool
    """`data` is the job's own table, and only the rows that it held out are wanted."""


@dataclass(frozen=True)
class Evaluation:
    scored: int = 0
    """This many examples have a label that the model could have given."""
    metrics: Mapping[str, float] = field(default_factory=dict)
