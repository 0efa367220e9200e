"""Says how to install an optional library."""

import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec

from market.base.errors import InputError


def require_extra(extra: str, module: str, user: str) -> None:
    """Raise unless `module` is installed. `user` names what needs it, and starts the message."""
    if find_spec(module) is None:
        raise InputError(
            f"{user} needs Tensorbid's {extra} extra. Install it with:\n{install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """Name the extra's libraries, so that the command works wherever Tensorbid came from."""
    marked = (line.partition(";") for line in requires("tensorbid") or ())
    wanted = [name.strip() for name, _, marker in marked if re.search(f"[\"']{extra}[\"']", marker)]
    # uv makes environments with no pip.
    if find_spec("pip") is None:
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
