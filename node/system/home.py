"""Where Tensorbid keeps its state."""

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


@dataclass(frozen=True)
class Home:
    """A folder of keys, jobs and books. Naming it closes it to the machine's other users."""

    root: Path

    def __post_init__(self) -> None:
        make_private(self.root)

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

    @property
    def network(self) -> Path:
        return self.root / "network.toml"

    @property
    def wallet(self) -> Path:
        return self.root / "wallet.json"

    @property
    def dashboard_key(self) -> Path:
        return self.root / "dashboard.key"

    @property
    def node_config(self) -> Path:
        return self.root / "node.toml"

    @property
    def poster_data(self) -> Path:
        return self.root / "poster"

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    @property
    def testnet(self) -> Path:
        return self.root / "testnet"

    @property
    def demo(self) -> Path:
        return self.root / "demo"

    @property
    def tools(self) -> Path:
        return self.root / "tools"


def _default_root() -> Path:
    named = os.environ.get(HOME_VARIABLE)
    return Path(named).expanduser().absolute() if named else user_data_path("tensorbid")
