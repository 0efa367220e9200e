"""Reads and writes a node's `node.toml`, and finds its key, its data and its network."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from ledger.keys import new_key, save_key
from market.base.errors import InputError
from market.base.files import write_file
from market.settings import reading
from market.settings.hours import Hours, WeekSpan
from market.settings.network import Network, TypedAddress
from node.net.places import LOOPBACK, TCP_ADDRESS
from node.net.presence import LEAST_BANDWIDTH, Presence
from node.operator.web_address import HttpAddressText
from node.system.home import Home
from node.worker.containers.settings import Containers
from node.worker.devices import device_name, is_cpu
from node.worker.rig.settings import RigSettings

LEAST_WORKER_MEMORY = 512 << 20
PUBLIC_HUB = "https://huggingface.co"
_UNIT_SECONDS = {"seconds": 1, "secs": 1, "minutes": 60, "mins": 60, "hours": 3600, "days": 86_400}
_MINERS_KEYS = {
    "min_rate",
    "hours",
    "inexact",
    "trusted_verifiers",
    "blocked_posters",
    "claim",
    "rig",
}
_RETIRED_CLASSES = ("native", "portable")
_MINERS_LIMITS = {"jobs", "lease", "drain"}


def _duration(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([a-z]+)", str(value).strip().lower())
    for unit, seconds in _UNIT_SECONDS.items():
        if match and unit.startswith(match[2]):
            return float(match[1]) * seconds
    raise ValueError(f'{value!r:.40} is not a length of time. Write it like "90s", "45m" or "6h"')


def _hub_address(value: object) -> object:
    if isinstance(value, bool):
        return value and PUBLIC_HUB
    if not re.fullmatch(r"https?://[^\s?#]+", str(value)):
        raise ValueError(f'give an address like "{PUBLIC_HUB}", or false')
    return value


def _span_text(text: str) -> str:
    WeekSpan.parse(text)
    return text


Duration = Annotated[float, BeforeValidator(_duration)]
"""A duration is a number of seconds, written like "90s"."""
_PerSecond = BeforeValidator(lambda v: v.strip().removesuffix("/s") if isinstance(v, str) else v)
Bandwidth = Annotated[reading.Size, Field(ge=LEAST_BANDWIDTH), _PerSecond]
TcpAddress = Annotated[str, Field(pattern=TCP_ADDRESS)]
SpanText = Annotated[str, AfterValidator(_span_text)]
DeviceName = Annotated[str, AfterValidator(device_name)]
ClassName = Annotated[
    Literal["exact"], BeforeValidator(lambda name: "exact" if name in _RETIRED_CLASSES else name)
]
_OneOrMore = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
Addresses = Annotated[tuple[TypedAddress, ...], _OneOrMore]
Spans = Annotated[tuple[SpanText, ...], Field(max_length=64), _OneOrMore]
Devices = Annotated[tuple[DeviceName, ...], Field(min_length=1, max_length=64), _OneOrMore]


class Limits(reading.Section):
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The node may use this many cores. The calls that are under way share them."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """This many calls may compute on the CPU at once, each in a worker of its own."""
    memory: Annotated[reading.Size, Field(ge=LEAST_WORKER_MEMORY)] | None = None
    """The workers divide this memory among them in equal shares."""
    cache: Annotated[reading.Size, Field(ge=0)] = ByteSize(10 << 30)
    """This much disk holds inputs that outlast their job, such as frozen weights."""
    bandwidth: Bandwidth | None = None
    """The node moves at most this many bytes a second in each direction."""
    jobs: Annotated[int, Field(ge=1)] | None = None
    """A miner takes this many jobs at once, counting those that it has bid on."""
    lease: Annotated[Duration, Field(gt=0)] | None = None
    """A miner works on one lease for at most this long."""
    drain: Duration = 120
    """A miner that is told to stop may take this long to leave its leases."""


class Claiming(reading.Section):
    auto: bool = True
    coin_price: reading.AmountText = "1000"
    """The operator states how many tokens one coin of gas is worth, as there is no price feed."""
    gas_share: Annotated[float, Field(ge=1e-6, le=1)] = 0.01
    """A claim's gas may cost at most this share of the amount claimed."""


class Coordinating(reading.Section):
    jobs: Annotated[int, Field(ge=1, le=1024)] = 4
    """The verifier runs this many handed-off jobs at once."""
    disk: Annotated[reading.Size, Field(ge=1)] = ByteSize(20 << 30)
    """Their data and outputs may take this much disk together."""
    memory: Annotated[reading.Size, Field(ge=LEAST_WORKER_MEMORY)] = ByteSize(4 << 30)
    """Each job's process may take this much memory, and so may its worker."""
    keep: Annotated[Duration, Field(gt=0, le=3650 * 86_400)] = 7 * 86_400
    """An output that is not fetched is kept for this long after its job has ended."""


class NodeConfig(reading.SettingsFile):
    role: Literal["miner", "verifier", "relay"] = "miner"
    wallet: TypedAddress | None = None
    min_rate: reading.AmountText | None = None
    """A miner asks at least this for 10^12 operations. The default is the network's rate."""
    hours: Spans = ()
    trusted_verifiers: Addresses | None = None
    """By default, a miner trusts the network's verifiers."""
    blocked_posters: Addresses = ()
    devices: Devices = ("cpu",)
    classes: Annotated[tuple[ClassName, ...], Field(min_length=1)] = ("exact",)
    """There is only one class. The names of earlier releases are read as "exact"."""
    inexact: bool = False
    """If true, a miner takes work that is checked by distance, and may go unpaid though honest."""
    sandbox: bool = True
    listen: TcpAddress = LOOPBACK
    announce: Annotated[tuple[TcpAddress, ...], Field(max_length=4), _OneOrMore] = ()
    """Others dial this node at these addresses, if not at `listen`."""
    relay: bool | None = None
    """If true, the node relays connections and serves the DHT. By default, all but miners do."""
    mdns: bool | None = None
    hub: Annotated[str | bool, BeforeValidator(_hub_address)] = PUBLIC_HUB
    """The node fetches jobs' public weights from this hub. If it is false, only peers give them."""
    network: reading.RelativePath | None = None
    keystore: reading.RelativePath | None = None
    books: Annotated[str | None, Field(repr=False)] = None
    """This is the URL of a PostgreSQL database. By default the books are in the data folder."""
    metrics: HttpAddressText | None = None
    """The node serves /metrics at this address, such as "127.0.0.1:9464", if one is given."""
    mining: bool = False
    mining_script: str | None = None
    limits: Limits = Limits()
    claim: Claiming = Claiming()
    containers: Containers | None = None
    """With this table, a miner runs container jobs and a verifier replays them."""
    rig: RigSettings | None = None
    """With this table, a miner has one worker, whose ranks share each training step."""
    coordinator: Coordinating | None = None
    """With this table, a verifier runs the jobs that posters hand off to it."""

    @property
    def working_hours(self) -> Hours:
        return Hours(tuple(map(WeekSpan.parse, self.hours)))

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role == "miner" and self.wallet is None:
            raise ValueError('a miner needs wallet = "0x...", the address that rewards go to')
        if self.role == "verifier" and self.wallet is not None:
            raise ValueError("a verifier's fees go to its own key. Remove wallet")
        if self.role == "relay" and self.wallet is not None:
            raise ValueError("a relay earns nothing. Remove wallet")
        if self.coordinator and self.role != "verifier":
            raise ValueError("only a verifier can be a coordinator. Remove [coordinator]")
        if self.mining and not (self.mining_script or "").strip():
            raise ValueError("mining is true, but no mining_script is named. Name one")
        if self.rig and ("devices" in self.model_fields_set or self.limits.threads):
            raise ValueError("rig.ranks names what computes. Remove devices and limits.threads")
        if self.rig and (self.limits.workers or 1) > 1:
            raise ValueError("a rig is one worker. Remove limits.workers")
        if len(set(filter(is_cpu, self.devices))) > 1:
            raise ValueError("devices names the CPU twice, with different kernels. Keep one")
        given = (
            self.model_fields_set & _MINERS_KEYS | self.limits.model_fields_set & _MINERS_LIMITS
        ) | ({"mining"} if self.mining else set())
        if self.role != "miner" and given:
            raise ValueError(f"only a miner has {min(given)}. Remove it")
        return self


@dataclass(frozen=True)
class NodeFiles:
    """This holds a node's config, and the paths that follow from the config's location."""

    path: Path
    config: NodeConfig

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(
                f"There is no node config at {path}. Write one with "
                "`tensorbid node init --wallet ADDRESS`, or name yours with --config."
            )
        return cls(path.absolute(), reading.load_settings(path, NodeConfig))

    @property
    def keystore(self) -> Path:
        return self.config.keystore or self.path.with_suffix(".key.json")

    def payout(self, node: str) -> str:
        """Return the address that receives the pay of the node with this address."""
        return self.config.wallet or node

    @property
    def data(self) -> Path:
        return self.path.with_suffix(".data")

    @property
    def blobs(self) -> Path:
        return self.data / "blobs"

    @property
    def presence(self) -> Presence:
        config = self.config
        return Presence(
            announce=config.announce,
            relay=config.role != "miner" if config.relay is None else config.relay,
            mdns=config.mdns,
            bandwidth=config.limits.bandwidth,
            folder=self.data,
        )


def init_node(path: Path, values: dict[str, object], *, with_key: bool = True) -> NodeFiles:
    """Write the config and make the node's key. What already exists is kept."""
    if path.exists():
        files = NodeFiles.load(path)
        for key, value in values.items():
            if not _agrees(getattr(files.config, key), value):
                raise InputError(f"{path} exists with another {key}. Edit it, or use --config.")
    else:
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} does not exist. New configs are TOML, so name it node.toml.")
        config = reading.validate_settings(
            values, NodeConfig, source="node init", folder=path.parent
        )
        written = config.model_dump(mode="json", include={"version", "role", *values})
        written |= {key: value for key, value in values.items() if isinstance(value, dict)}
        write_file(path, tomli_w.dumps(written).encode())
        files = NodeFiles.load(path)
    if with_key and not files.keystore.exists():
        save_key(new_key(), files.keystore, password=None)
    return files


def _agrees(present: object, wanted: object) -> bool:
    if isinstance(wanted, dict):
        return all(_agrees(getattr(present, key), value) for key, value in wanted.items())
    return str(present).lower() == str(wanted).lower()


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
    return with_rpc_url(reading.load_settings(path, Network), rpc_url)


def with_rpc_url(network: Network, rpc_url: str | None) -> Network:
    if rpc_url is None:
        return network
    values = {**network.model_dump(), "rpc_url": rpc_url}
    return reading.validate_settings(values, Network, source="--rpc-url", folder=Path())
