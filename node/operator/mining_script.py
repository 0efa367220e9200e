"""Finds the command that an operator's `mining_script` names."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from market.base.errors import InputError
from node.operator.config import NodeFiles


def script_command(files: NodeFiles) -> list[str]:
    """Return the command of `mining_script`, which is a file or a command line.

    Its paths are relative to the config.
    """
    text, folder = (files.config.mining_script or "").strip(), files.path.parent
    with suppress(ValueError, OSError, RuntimeError):
        is_path = (folder / Path(text).expanduser()).is_file()
        program, *arguments = [text] if is_path else shlex.split(text)
        if (path := folder / Path(program).expanduser()).is_file():
            return [*_interpreter(path), str(path), *arguments]
        if found := shutil.which(program):
            return [found, *arguments]
    raise InputError(
        f"mining_script is {text!r:.100}, which is not a file in {folder} or a command. "
        f"Correct it in {files.path}, or set mining to false."
    )


def _interpreter(script: Path) -> list[str]:
    """Return the script's interpreter, so that it needs neither `chmod` nor a `#!` line."""
    with script.open("rb") as file:
        first = file.readline(256)
    if first.startswith(b"#!"):
        return os.fsdecode(first[2:]).strip().split(maxsplit=1)
    if b"\0" in first:
        return []
    return [sys.executable] if script.suffix == ".py" else ["/bin/sh"]
