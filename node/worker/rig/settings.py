"""These settings are the `[rig]` table of `node.toml`."""

import re
import sys
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from market.protocol.rigs import MAX_RANKS
from market.settings.reading import Section
from node.worker.devices import device_name, is_cpu

_HOST = r"^[A-Za-z0-9_][A-Za-z0-9_.:@-]*$"


def _counted(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        if not 1 <= value <= MAX_RANKS:
            raise ValueError(f"a rig has from 1 to {MAX_RANKS} ranks on a host, not {value}")
        return ("cpu",) * value
    return (value,) if isinstance(value, str) else value


def _one_device(text: str) -> str:
    if text == "cuda":
        raise ValueError('a rank has one GPU. Name it, like "cuda:0"')
    return device_name(text)


def _address(text: str) -> str:
    try:
        address = ip_address(text)
    except ValueError:
        raise ValueError(f'{text!r:.60} is not an IP address. Write it like "10.0.0.1"') from None
    if address.is_unspecified:
        raise ValueError("name the one address at which the other hosts reach this machine")
    return str(address)


Ranks = Annotated[
    tuple[Annotated[str, AfterValidator(_one_device)], ...],
    Field(min_length=1),
    BeforeValidator(_counted),
]
"""This lists each rank's device. A number means that many ranks on the CPU."""


class RigSettings(Section):
    ranks: Ranks
    """These ranks run on the node's own host."""
    hosts: dict[Annotated[str, Field(pattern=_HOST, max_length=255)], Ranks] = {}
    """These are the ranks of other hosts, by the name that `ssh` takes."""
    address: Annotated[str, AfterValidator(_address)] | None = None
    """This is the node's own IP address on the link to the hosts."""
    python: Annotated[str, Field(pattern=r"^/[^=\x00]*$")] = sys.executable
    """This interpreter has Tensorbid on the hosts."""
    backend: Literal["gloo", "nccl"] = "gloo"
    min_gain: Annotated[float, Field(ge=0, le=MAX_RANKS)] = 1.1
    """The first rank works alone on a job unless all together would be this many times as fast."""

    @property
    def places(self) -> list[tuple[str | None, str]]:
        """Return each rank's host, which is None for the node's own, and its device."""
        hosts = [(None, self.ranks), *self.hosts.items()]
        return [(host, device) for host, devices in hosts for device in devices]

    @model_validator(mode="after")
    def _whole(self) -> Self:
        places = self.places
        gpus = [place for place in places if not is_cpu(place[1])]
        if not 2 <= len(places) <= MAX_RANKS:
            raise ValueError(f"it has {len(places)} ranks in all. Give it from 2 to {MAX_RANKS}")
        if len(set(gpus)) < len(gpus):
            raise ValueError("a GPU is named twice. Give each rank its own")
        if self.backend == "nccl" and len(gpus) < len(places):
            raise ValueError("NCCL needs a GPU for every rank. Remove backend")
        if self.hosts and self.address is None:
            raise ValueError('hosts need address = "...", the IP at which they reach this machine')
        return self
