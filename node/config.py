"""A node's files: `node.toml`, the key and data beside it, and the network that it joins."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import ByteSize, Field, model_validator

from ledger.keys import new_key, save_key
from market.errors import InputError
from market.files import write_file
from market.messages import DEVICE_NAME
from market.network import Network, TypedAddress
from market.settings import (
    AmountText,
    RelativePath,
    Section,
    SettingsFile,
    Size,
    load_settings,
    validate_settings,
)
from node.home import Home
from node.worker.profiles import Profile

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
TCP_ADDRESS = r"^/(ip4|ip6|dns4|dns6)/[^/\s]+/tcp/\d{1,5}$"


class Limits(Section):
    memory: Annotated[Size, Field(ge=512 << 20)] | None = None
    """For the worker process."""
    cache: Annotated[Size, Field(ge=0)] = ByteSize(10 << 30)
    """For inputs that are kept after their job, such as frozen weights."""


class NodeConfig(SettingsFile):
    role: Literal["miner", "verifier"] = "miner"
    wallet: TypedAddress | None = None
    rate: AmountText | None = None
    """A miner's price for 10^12 operations. By default, the network's going rate."""
    device: Annotated[str, Field(pattern=DEVICE_NAME)] = "cpu"
    classes: Annotated[tuple[Profile, ...], Field(min_length=1)] = ("native", "portable")
    """The arithmetic classes that the node offers."""
    sandbox: bool = True
    listen: Annotated[str, Field(pattern=TCP_ADDRESS)] = LOOPBACK
    network: RelativePath | None = None
    keystore: RelativePath | None = None
    books: Annotated[str | None, Field(repr=False)] = None
    """The URL of a PostgreSQL database. By default the books are a file in the data folder."""
    mining: bool = False
    mining_script: str | None = None
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role == "miner" and self.wallet is None:
            raise ValueError('a miner needs wallet = "0x...", the address that rewards go to')
        if self.role == "verifier" and self.wallet is not None:
            raise ValueError("a verifier's fees go to its own key. Remove wallet")
        if self.mining:
            raise ValueError("this version cannot run mining_script. Set mining to false")
        return self


@dataclass(frozen=True)
class NodeFiles:
    """A config, and the paths that follow from where it lies."""

    path: Path
    config: NodeConfig

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(
                f"There is no node config at {path}. Write one with "
                "`tensorbid node init --wallet ADDRESS`, or name yours with --config."
            )
        return cls(path.absolute(), load_settings(path, NodeConfig))

    @property
    def keystore(self) -> Path:
        return self.config.keystore or self.path.with_suffix(".key.json")

    def payout(self, node: str) -> str:
        """Where the node with this address is paid."""
        return self.config.wallet or node

    @property
    def data(self) -> Path:
        return self.path.with_suffix(".data")


def init_node(path: Path, values: dict[str, object]) -> NodeFiles:
    """Write the config and make the node's key. What already exists is kept."""
    if path.exists():
        files = NodeFiles.load(path)
        for key, value in values.items():
            if str(getattr(files.config, key)).lower() != str(value).lower():
                raise InputError(f"{path} exists with another {key}. Edit it, or use --config.")
    else:
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} does not exist. New configs are TOML, so name it node.toml.")
        config = validate_settings(values, NodeConfig, source="node init", folder=path.parent)
        written = config.model_dump(mode="json", include={"version", "role", *values})
        write_file(path, tomli_w.dumps(written).encode())
        files = NodeFiles.load(path)
    if not files.keystore.exists():
        save_key(new_key(), files.keystore, password=None)
    return files


def validate_listen(listen: str) -> None:
    if not re.match(TCP_ADDRESS, listen):
        raise InputError(f"{listen!r:.80} is not a TCP multiaddr. Write it like {LOOPBACK}.")


def load_network(home: Home, path: Path | None = None, rpc_url: str | None = None) -> Network:
    path = path or home.network
    if not path.exists():
        raise InputError(
            f"There is no network file at {path}. Put your network's network.toml there, "
            "or start a local one with `tensorbid testnet up`."
        )
    return with_rpc_url(load_settings(path, Network), rpc_url)


def with_rpc_url(network: Network, rpc_url: str | None) -> Network:
    if rpc_url is None:
        return network
    values = {**network.model_dump(), "rpc_url": rpc_url}
    return validate_settings(values, Network, source="--rpc-url", folder=Path())
