"""Reads the TOML and JSON files that people write, with errors that name the key and the fix."""

import difflib
import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from market.base.amounts import parse_amount
from market.base.errors import InputError
from market.base.text import printable, read_text, unique_keys

MAX_SETTINGS_BYTES = 1 << 20
MAX_KEY_PARTS = 16

_HINTS = (
    ("[\u201c\u201d\u2018\u2019]", 'Use straight quotes ("), not curly ones.'),
    ("\u00a0", "The file has no-break spaces, as web pages do. Retype the spaces there."),
    ("^```", "Remove the ``` lines around it."),
    (r"^\s*(//|/\*)", "Remove the // and /* comments."),
    (r"\\", "Mend that line; write paths with / and not \\."),
    (r"^[\w ]+= *(True|False)\b", "Write true and false in small letters."),
    (r"^[\w ]+= *(?!true\b|false\b)[A-Za-z./~]", 'Put a text in quotes, like "text".'),
    ("", "Mend that line."),
)
"""A file that does not parse gets the first of these hints whose pattern its faulty line holds."""
_FAULTY_LINE = re.compile(r"\bline (\d+),? column \d+")
_LAST_COMMA = re.compile(r",\s*+\}")
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^\\]|\\.?)*?(?:"{3,5}|\Z)|"(?:[^"\\\n]|\\.)*+"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_DEEP_KEY = re.compile(rf"(?:\.[^.,=\n]*+){{{MAX_KEY_PARTS}}}")
_SIZE = re.compile(r"\d+(\.\d+)? ?([kmgtp]i?b|b)?", re.IGNORECASE | re.ASCII)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_as_number(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("true and false do not fit here. Give it a value")
        return value


class SettingsFile(Section):
    latest_version: ClassVar[int] = 1
    version: int = 1

    @model_validator(mode="before")
    @classmethod
    def _known_version(cls, values: Any) -> Any:
        found = values.get("version", 1) if isinstance(values, dict) else None
        if found is not None and str(found) not in map(str, range(1, cls.latest_version + 1)):
            raise ValueError(
                f"it has version {found!r:.20} and this Tensorbid reads version "
                f"{cls.latest_version}. Upgrade Tensorbid"
            )
        return values


def beside_file(path: Path, info: ValidationInfo) -> Path:
    """Resolve a path against the folder of the file that names it.

    A backslash separates folders as a slash does, so a file from Windows means the same here.
    """
    text = str(path).replace("\\", "/")
    if re.search("[\b\t\n\f\r]", text.strip()):  # TOML and JSON read the \t of "a\tb" as a tab.
        raise ValueError(f"{text!r:.80} holds a control character. Write paths with / and not \\")
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / Path(text).expanduser()


def _amount_text(value: object) -> object:
    if isinstance(value, float):
        raise ValueError(f'put the amount in quotes, like "{value}", so that it stays exact')
    if isinstance(value, bool) or not isinstance(value, int | str):
        return value
    try:
        parse_amount(str(value), 18)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return str(value).strip()


def _size_text(value: object) -> object:
    """Check the whole text, as pydantic reads only its start and takes "4,5 GB" for 4 bytes."""
    value = " ".join(value.split()) if isinstance(value, str) else value
    if not isinstance(value, int) and not _SIZE.fullmatch(str(value)):
        raise ValueError(f'{value!r:.40} is not a size. Write it like "4.5 GB" or "512 MiB"')
    return value


Size = Annotated[ByteSize, BeforeValidator(_size_text)]
RelativePath = Annotated[Path, AfterValidator(beside_file)]
AmountText = Annotated[str, BeforeValidator(_amount_text)]
"""This is an amount in tokens. The number of base units depends on the network's token."""

S = TypeVar("S", bound=Section)


def load_settings(path: Path, model: type[S]) -> S:
    values = read_settings(path)
    return validate_settings(values, model, source=str(path), folder=path.absolute().parent)


def read_settings(path: Path) -> object:
    text = read_text(path, MAX_SETTINGS_BYTES)
    is_json = path.suffix.lower() == ".json"
    try:
        if is_json:
            return json.loads(text, object_pairs_hook=unique_keys)
        # The time that `tomllib` takes grows with the square of the number of a key's parts.
        if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("", text)):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Is it the right file?") from None
    except ValueError as error:
        kind, reason = "JSON" if is_json else "TOML", printable(str(error))
        raise InputError(f"{path} is not valid {kind}: {reason}. {_hint(text, error)}") from None


def _hint(text: str, error: ValueError) -> str:
    """Suggest a fix for the line that the parser stopped at."""
    if not text.strip():
        return "The file is empty. Add its settings."
    found, lines = _FAULTY_LINE.search(str(error)), text.rstrip().split("\n")
    number = min(int(found[1]), len(lines)) if found else len(lines)
    if _LAST_COMMA.search("".join(lines[max(number - 2, 0) : number])):
        return "Remove the comma before the closing }."
    return next(hint for pattern, hint in _HINTS if re.search(pattern, lines[number - 1]))


def validate_settings(values: object, model: type[S], *, source: str, folder: Path) -> S:
    try:
        return model.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        # A mistyped key is also a missing one, and the suggestion is the better message.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise InputError(f"{source}: {printable(_explain(first, model))}") from None


def _explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    names = [part for part in error["loc"] if isinstance(part, str)]
    key = ".".join(names)
    if error["type"] == "extra_forbidden":
        return f"unknown key {key!r}. {_suggest(names, model)}"
    if error["type"] == "missing":
        return f"{key!r} is missing. Add it."
    if error["type"] == "value_error":
        reason = error["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}." if key else f"{reason}."
    reason = error["msg"].replace("Input should", "it should")
    if error["type"] == "model_type":
        reason = "it should be a table of keys and values"
    return f"{key or 'the file'} is {error['input']!r:.60}, but {reason}."


def _suggest(names: list[str], model: type[BaseModel]) -> str:
    *tables, key = names
    keys = _keys(model)
    here = [path[-1] for path in keys if list(path[:-1]) == tables]
    elsewhere = [path for path in keys if path[-1] == key]
    if elsewhere:
        table = ".".join(elsewhere[0][:-1])
        return f"Move it under [{table}]." if table else "Move it above the first table."
    close = difflib.get_close_matches(key.strip().lower(), here, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys here are: {', '.join(here)}."


def _keys(model: type[BaseModel]) -> list[tuple[str, ...]]:
    keys: list[tuple[str, ...]] = []
    for name, field in model.model_fields.items():
        keys.append((name,))
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                keys += [(name, *path) for path in _keys(inner)]
    return keys
