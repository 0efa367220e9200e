"""Finds a batch job's inputs, and gives each the name under which its output will be written."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from market.base.errors import InputError
from node.poster.batch.plan import OWN_FOLDER, is_safe
from node.poster.data.files import files_under

MAX_INPUTS = 1_000_000
MAX_INPUT_BYTES = 1 << 30


@dataclass(frozen=True)
class Input:
    name: str
    size: int
    content: Path | bytes

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        try:
            with self.content.open("rb") as file:
                data = file.read(self.size + 1)
        except OSError as error:
            raise _unreadable(error) from None
        if len(data) != self.size:
            raise InputError(f"{self.content} changed while it was read. Try again.")
        return data


def find_inputs(patterns: Sequence[Path]) -> list[Input]:
    """Find the files of absolute `patterns`, named from the deepest folder that they all share."""
    roots, sizes = set(), dict[Path, int]()
    try:
        for pattern in patterns:
            root, matches = _match(pattern)
            if not (files := sorted(islice(matches, MAX_INPUTS + 1))):
                raise InputError(f"No file matches {pattern}. Check task.inputs.")
            sizes |= {_tidy(file): file.stat().st_size for file in files}
            roots.add(_tidy(root))
            _validate_count(len(sizes))
    except OSError as error:
        raise _unreadable(error) from None
    base = os.path.commonpath([*roots, *{file.parent for file in sizes}])
    return _checked([Input(str(f.relative_to(base)), size, f) for f, size in sizes.items()])


def given_inputs(contents: Mapping[str, bytes]) -> list[Input]:
    _validate_count(len(contents))
    return _checked([Input(name, len(data), data) for name, data in contents.items()])


def _match(pattern: Path) -> tuple[Path, Iterator[Path]]:
    """Return the pattern's folder and files. A path that exists is literal, even with * or [."""
    root = next(path for path in (pattern, *pattern.parents) if os.path.lexists(path))
    if not root.is_dir():
        return root.parent, iter([root] if root == pattern else [])
    rest = pattern.relative_to(root)
    if any("**" in part and part != "**" for part in rest.parts):
        raise InputError(f'In {pattern}, ** must stand alone, as in "pages/**/*.txt".')
    wants_hidden, depth = _is_hidden(rest.parts), len(root.parts)
    matches = root.glob(str(rest)) if rest.parts else [root]
    shown = (each for each in matches if wants_hidden or not _is_hidden(each.parts[depth:]))
    return root, _files(root, shown)


def _is_hidden(parts: Sequence[str]) -> bool:
    return any(part.startswith(".") for part in parts)


def _files(root: Path, matches: Iterable[Path]) -> Iterator[Path]:
    """Replace each folder with the files under it, and skip earlier jobs' output folders."""

    @cache
    def is_output(folder: Path) -> bool:
        return folder != root and ((folder / OWN_FOLDER).exists() or is_output(folder.parent))

    for match in matches:
        if match.is_dir():
            found = [match.joinpath(*parts) for parts in files_under(match)]
        else:
            found = [match] if match.is_file() or not match.exists() else []
        yield from (file for file in found if not is_output(file.parent))


def _tidy(path: Path) -> Path:
    """Remove `..` from a path. A link keeps its own name unless `..` comes after it."""
    if ".." not in path.parts:
        return path
    last = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:last]).resolve().joinpath(*path.parts[last:])


def _checked(inputs: list[Input]) -> list[Input]:
    names = {each.name for each in inputs}
    for each in inputs:
        if not is_safe(each.name):
            raise InputError(
                f"{each.name!r:.80} cannot name a file inside the output folder. Rename that input."
            )
        if each.size > MAX_INPUT_BYTES:
            raise InputError(
                f"The input {each.name!r} is over the limit of {MAX_INPUT_BYTES >> 30} GiB. "
                "Split it."
            )
        folder = each.name
        while folder := folder.rpartition("/")[0]:
            if folder in names:
                raise InputError(f"{folder!r} names both an input and a folder. Rename one.")
    return inputs


def _validate_count(count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        fix = "Split them over several jobs" if count else "Give some"
        raise InputError(f"A job takes from 1 to {MAX_INPUTS:,} inputs. {fix}.")


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Mend it, or leave it out.")
