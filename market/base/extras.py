"""Says how to install an optional library."""

import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec

from market.base.errors import InputError


def require_extra(extra: str, module: str, user: str) -> None:
    """Raise unless `module` is installed. `user` names what needs it, and starts the message."""
    if find_spec(module) is not None:
        return
    # The command names the extra's libraries, so that it works wherever Tensorbid came from.
    marked = (line.partition(";") for line in requires("tensorbid") or ())
    wanted = [name.strip() for name, _, marker in marked if re.search(f"[\"']{extra}[\"']", marker)]
    install = [sys.executable, "-m", "pip", "install"]
    if find_spec("pip") is None:  # uv makes environments with no pip.
        install = ["uv", "pip", "install", "--python", sys.executable]
    command = shlex.join(install + wanted)
    raise InputError(f"{user} needs Tensorbid's {extra} extra. Install it with:\n{command}")
