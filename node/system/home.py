"""Tensorbid keeps its state in a home folder."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from platformdirs import user_data_path

from market.base.errors import TensorbidError
from market.base.files import make_private

HOME_VARIABLE = "TENSORBID_HOME"


@dataclass(unsafe_hash=True)
class Home:
    """A home holds keys, jobs and books. Making this object closes the folder to other users."""

    root: Path

    def __post_init__(self) -> None:
        make_private(self.root)
        self.network = self.root / "network.toml"
        self.wallet = self.root / "wallet.json"
        self.dashboard_key = self.root / "dashboard.key"
        self.node_config = self.root / "node.toml"
        self.poster_data = self.root / "poster"
        self.jobs = self.root / "jobs"
        self.locks = self.root / "locks"
        self.testnet = self.root / "testnet"
        self.demo = self.root / "demo"
        self.tools = self.root / "tools"

    @classmethod
    def default(cls) -> Self:
        return cls(_default_root())

    def in_commands(self, message: str) -> str:
        """Make the commands that `message` suggests act on this home, if they would not."""
        if self.root == _default_root():
            return message
        setting = f"{HOME_VARIABLE}={shlex.quote(str(self.root))}"
        return message.replace("`tensorbid ", f"`{setting} tensorbid ")

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Apply `in_commands` to any error that the block raises."""
        try:
            yield
        except TensorbidError as error:
            error.args = (self.in_commands(str(error)),)
            raise


def _default_root() -> Path:
    named = os.environ.get(HOME_VARIABLE)
    return Path(named).expanduser().absolute() if named else user_data_path("tensorbid")
