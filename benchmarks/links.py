"""Hosts on one machine: network namespaces around a bridge, each on a link of a chosen rate.

    with open_hosts(2, up=100, down=100) as hosts:
        subprocess.run(hosts[0].command(["curl", hosts[1].address]))

A namespace has no name. It is held by a process that ends with this one, so nothing is left
behind however the benchmark stops, and the machine's own network is never touched.
"""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from market.errors import InputError

Rates = float | Sequence[float | None] | None
"""In Mbit/s: one for all hosts, or one for each. None leaves a link unshaped."""

MAX_HOSTS = 254
_TOOLS = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
_COMMAND_SECONDS = 60


@dataclass(frozen=True)
class Namespace:
    holder: int

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """Runs `argv` in here, as the same process, so its id is the program's own."""
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net", "--", *map(str, argv)]

    def configure(self, *lines: str) -> None:
        for line in lines:
            done = subprocess.run(
                self.command(line.split()), capture_output=True, text=True, timeout=_COMMAND_SECONDS
            )
            if done.returncode:
                raise InputError(f"`{line}` failed: {done.stderr.strip()}")

    def shape(self, interface: str, rate: float | None) -> None:
        """Limits what leaves by `interface`. It adds no delay but that of its queue."""
        if rate is not None:
            bucket = f"rate {rate}mbit burst 128kb latency 50ms"
            self.configure(f"tc qdisc replace dev {interface} root tbf {bucket}")


@dataclass(frozen=True)
class Host(Namespace):
    address: str
    interface: str = "eth0"

    def sent(self) -> int:
        """Bytes so far, headers included. What the host says to itself is not counted."""
        return self._counters()[8]

    def received(self) -> int:
        return self._counters()[0]

    def _counters(self) -> list[int]:
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()[2:]
        table = dict(line.strip().split(":") for line in lines)
        return [int(count) for count in table[self.interface].split()]


@contextmanager
def open_hosts(count: int, up: Rates = None, down: Rates = None) -> Iterator[list[Host]]:
    """The hosts reach each other and nothing else. Callers end the processes that they start."""
    if not 1 <= count <= MAX_HOSTS:
        raise InputError(f"The number of hosts must be from 1 to {MAX_HOSTS}, not {count}.")
    rates = list(zip(_one_each(up, count), _one_each(down, count), strict=True))
    for tool, package in _TOOLS.items():
        if not shutil.which(tool):
            raise InputError(f"Shaped links need `{tool}`: sudo apt-get install {package}")
    with ExitStack() as stack:
        switch = Namespace(stack.enter_context(_hold_namespace()))
        switch.configure("ip link add name bridge0 up type bridge")
        hosts = []
        for number, (up_rate, down_rate) in enumerate(rates, start=1):
            host = Host(stack.enter_context(_hold_namespace()), f"10.77.0.{number}")
            _plug_in(host, switch, f"port{number}")
            host.shape(host.interface, up_rate)
            switch.shape(f"port{number}", down_rate)
            hosts.append(host)
        yield hosts


def _one_each(rates: Rates, count: int) -> list[float | None]:
    each = list(rates) if isinstance(rates, Sequence) else [rates] * count
    if len(each) != count or any(rate is not None and rate <= 0 for rate in each):
        raise InputError(f"Give one rate above zero, or one for each of the {count} hosts.")
    return each


def _plug_in(host: Host, switch: Namespace, port: str) -> None:
    switch.configure(
        f"ip link add name {port} type veth peer name {host.interface} netns {host.holder}",
        f"ip link set {port} master bridge0 up",
    )
    host.configure(
        f"ip address add {host.address}/24 dev {host.interface}",
        f"ip link set {host.interface} up",
        "ip link set lo up",
    )


@contextmanager
def _hold_namespace() -> Iterator[int]:
    """The holder waits for its input to close. Its own session keeps Ctrl-C from it."""
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo ready; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        try:
            assert holder.stdout is not None
            if (answer := holder.stdout.readline().strip()) != "ready":
                raise InputError(
                    f"Cannot make a network namespace ({answer}). "
                    "Run the command as root, or put `unshare -Urnm` before it."
                )
            yield holder.pid
        finally:
            holder.kill()
