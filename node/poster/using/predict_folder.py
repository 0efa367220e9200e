"""Read what an output folder says about its model's inputs. The folder may be a stranger's."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from market.base.errors import InputError
from market.base.text import printable, read_text
from market.compute.program.tensors import DType, Name, Shape, TensorSpec, Version
from market.compute.training.columns import LABEL, TOKENS
from node.poster.data.faults import MAX_COLUMNS, MAX_EXAMPLE_BYTES
from node.poster.data.recipe import Ingredient
from node.poster.records.model_folder import DESCRIPTION_FILE, HeldOutSplit

_MAX_DESCRIPTION_BYTES = 256 << 20


class _Column(BaseModel):
    dtype: DType
    shape: Shape


class _Scaling(BaseModel):
    mean: Any
    std: Any


class _Table(BaseModel):
    label: str | None = None
    text: str | None = None
    numbered_columns: Annotated[int, Field(ge=1, le=MAX_COLUMNS)] | None = None
    """The training file had no header, and this many columns."""


class Preprocessing(BaseModel):
    """This is `preprocessing.json`."""

    version: Version
    task: str | None = None
    columns: dict[Name, _Column]
    features: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    normalization: _Scaling | None = None
    categories: dict[str, tuple[str, ...]] = {}
    recipe: tuple[Ingredient, ...] | None = None
    table: _Table = _Table()
    context: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    layout: str | None = None
    """Only a job on a folder of images states this."""
    huggingface: str | None = None
    token_limit: Annotated[int, Field(ge=1)] | None = None
    """The model reads at most this many tokens, whatever the job's `context` was."""
    plain_prompts: bool = False
    """The model learnt to go on from prompts with no chat template."""
    class_weights: tuple[float, ...] | None = None
    split: HeldOutSplit | None = None

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not (path := folder / DESCRIPTION_FILE).is_file():
            cause = f"{folder} has no {path.name}" if folder.is_dir() else f"{folder} is no folder"
            raise InputError(f"{cause}. Give a training job's output folder.")
        try:
            found = cls.model_validate_json(read_text(path, _MAX_DESCRIPTION_BYTES))
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(path, " ".join((*map(str, first["loc"]), first["msg"]))) from None
        if not found.inputs or not all(0 < spec.bytes <= MAX_EXAMPLE_BYTES for spec in found.specs):
            raise damaged(path, "its columns are empty or too large")
        if found.features and math.prod(found.inputs[0].shape) != len(found.features):
            raise damaged(path, "its features are not those of its columns")
        if found.features and found.features != tuple(
            name for each in found.ingredients for name in each.features
        ):
            raise damaged(path, "its features are not those of its recipe")
        return found

    @property
    def task_name(self) -> str | None:
        """Return the task. The first release stated none, so its language models are recognised."""
        return "language-model" if TOKENS in self.columns else self.task

    @property
    def specs(self) -> list[TensorSpec]:
        return [TensorSpec(name=n, dtype=c.dtype, shape=c.shape) for n, c in self.columns.items()]

    @property
    def inputs(self) -> list[TensorSpec]:
        return [spec for spec in self.specs if spec.name != LABEL]

    @property
    def label(self) -> TensorSpec | None:
        return next((spec for spec in self.specs if spec.name == LABEL), None)

    @property
    def ingredients(self) -> tuple[Ingredient, ...]:
        """Return a table's recipe. A folder that has none names only numbers and categories."""
        if self.recipe is not None:
            return self.recipe
        found = (Ingredient(name=n, kind="category", values=v) for n, v in self.categories.items())
        owners = {name: each for each in found for name in each.features}
        ingredients = (owners.get(name) or Ingredient(name=name) for name in self.features or ())
        return tuple(dict.fromkeys(ingredients))


def damaged(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path} is damaged, or from a later Tensorbid ({printable(str(reason), 200)}). "
        "Copy the whole output folder again, or upgrade."
    )
