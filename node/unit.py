"""Fills in the systemd unit that runs a node."""

import getpass
import json
import sys
from importlib.resources import files as package_files
from math import ceil
from string import Template

from node.config import NodeFiles
from node.home import HOME_VARIABLE, Home

_SPARE_STOP_SECONDS = 15


def systemd_unit(home: Home, files: NodeFiles) -> str:
    """For this user, this installation and this config."""
    command = (sys.executable, "-P", "-m", "cli", "node", "run", "--config", str(files.path))
    folders = dict.fromkeys((home.root, files.path.parent))
    return Template((package_files("node") / "tensorbid.service").read_text()).substitute(
        role=files.config.role,
        user=getpass.getuser(),
        environment=_quoted(f"{HOME_VARIABLE}={home.root}"),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        stop_seconds=ceil(files.config.limits.drain) + _SPARE_STOP_SECONDS,
        folders=" ".join(_quoted(f"-{folder}") for folder in folders),
    )


def _quoted(word: str) -> str:
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
