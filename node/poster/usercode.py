"""Runs the poster's own Python files, in the poster's own process."""

import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from market.base.errors import InputError, TensorbidError
from market.base.text import printable

_OUR_PACKAGES = ("cli", "ledger", "market", "node")
_OUR_FOLDERS = [f"{Path(__file__).parents[2] / name}/" for name in _OUR_PACKAGES]
_LIBRARIES = (sysconfig.get_path("stdlib"), *_OUR_FOLDERS, "<")


class TooLittleMemoryError(InputError):
    """The user's code is not at fault, so only the caller knows what could be made smaller."""


@contextmanager
def user_errors(doing: str, fix: str) -> Iterator[None]:
    """Report whatever the user's code raises in one line, with its file and line number."""
    try:
        # Standard output is kept for the command's own result.
        with redirect_stdout(sys.stderr):
            yield
    except TensorbidError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code may raise anything
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        if isinstance(error, MemoryError) or "can't allocate memory" in reason:
            raise TooLittleMemoryError(f"{doing} needs more memory than is free here.") from None
        reason = printable(reason.strip().partition("\n")[0].rstrip("."), 300)
        name = type(error).__name__
        raise InputError(f"{doing} failed{_place(error)}: {name}: {reason}. {fix}") from None


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {error.filename}, line {error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARIES) and "-packages" not in frame.filename:
            return f" at {frame.filename}, line {frame.lineno}"
    return ""


def _advice(folder: Path) -> str:
    for name in _OUR_PACKAGES:
        if name in sys.modules and (folder / f"{name}.py").exists():
            return f"Mend that line. `import {name}` finds Tensorbid's, so rename your {name}.py."
    return "Mend that line."


class UserFiles(AbstractContextManager["UserFiles"]):
    """An importer of files by path. They can import their siblings until the `with` block ends."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._folders: list[Path] = []
        self._imported_before = set(sys.modules)

    def __exit__(self, *_: object) -> None:
        # Forget the siblings, so that another job's files of the same names are read afresh.
        for name in set(sys.modules) - self._imported_before:
            top = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            own = (file == f / f"{top}.py" or file.is_relative_to(f / top) for f in self._folders)
            if name.startswith("_tensorbid_job_file_") or any(own):
                del sys.modules[name]
        for folder in self._folders:
            if str(folder) in sys.path:
                sys.path.remove(str(folder))

    def function(self, reference: str) -> Callable[..., Any]:
        """Return the function that "file.py:function" names."""
        file, _, name = reference.rpartition(":")
        path = Path(file).absolute()
        if path not in self._modules:
            self._modules[path] = self._import(path)
        function: Callable[..., Any] | None = getattr(self._modules[path], name, None)
        if not callable(function):
            raise InputError(f"{path} has no function {name!r}. Add it, or mend the job file.")
        return function

    def _import(self, path: Path) -> ModuleType:
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the path in the job file.")
        self._folders.append(path.parent)
        sys.path.insert(0, str(path.parent))
        importlib.invalidate_caches()
        name = f"_tensorbid_job_file_{len(self._modules)}"
        loader = SourceFileLoader(name, str(path))
        spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
        spec.has_location = True
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        with user_errors(f"Importing {path.name}", _advice(path.parent)):
            # Cached bytecode would hide an edit of the same length within the same second.
            exec(loader.source_to_code(path.read_bytes(), path), vars(module))
        return module
