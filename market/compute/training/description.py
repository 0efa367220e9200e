"""What a training job made of its data, for its poster to check before any money moves."""

from typing import Literal

from market.base.record import Record

TaskKind = Literal["classification", "regression", "language-model", "custom"]


class Description(Record):
    task: TaskKind
    classes: tuple[str, ...] | None
    """The name of each class, in the order of the model's outputs."""
    features: tuple[str, ...] | None
    """A table's features, in the order of the model's inputs."""
    left_out: dict[str, str]
    """Each column, array or file that the job does not use, with the reason."""
    held_out: int
    """How many examples are scored and not trained on."""
    context: int | None
    """The tokens in one example of text."""
    truncated: int
    """How many examples lost tokens, those of an eval file included."""
    example: dict[str, str]
    """The first example, decoded from the numbers that the model will receive."""
