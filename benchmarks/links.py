"""Hosts on one machine: network namespaces around a bridge, each on a link of a chosen rate.

    with open_hosts(2, up=100, down=100) as hosts:
        subprocess.run(hosts[0].command(["curl", hosts[1].address]))

A namespace has no name. It is held by a process that ends with this one, so nothing is left
behind however the benchmark stops, and the machine's own network is never touched.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from market.base.errors import InputError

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


@dataclass(frozen=True)
class Household:
    """A machine behind a router that lets connections out and none in."""

    machine: Host
    router: Host

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Every packet is dropped in silence, so no connection is told that it has ended."""
        self.router.configure("nft add rule ip home cut drop")
        try:
            yield
        finally:
            self.router.configure("nft flush chain ip home cut")


@contextmanager
def open_household(router: Host, delay: float = 0, loss: float = 0) -> Iterator[Household]:
    """`delay` in seconds and `loss` as a share apply to each direction of the home's link."""
    if not shutil.which("nft"):
        raise InputError("NAT needs `nft`: sudo apt-get install nftables")
    forwarder = [sys.executable, Path(__file__).with_name("forwarder.py"), "lan0", "home0"]
    with (
        _hold_namespace() as holder,
        _hold(router.command([*forwarder, str(delay), str(loss)]), "a TUN device"),
    ):
        machine = Host(holder, "192.168.1.2", "home0")
        router.configure(
            f"ip link set home0 netns {holder}",
            "ip address add 192.168.1.1/24 dev lan0",
            "ip link set lan0 up",
            "sysctl -qw net.ipv4.ip_forward=1",
            "nft add table ip home",
            "nft add chain ip home out { type nat hook postrouting priority 100 ; }",
            f"nft add rule ip home out oifname {router.interface} masquerade random",
            "nft add chain ip home in { type filter hook input priority 0 ; policy drop ; }",
            "nft add chain ip home cut { type filter hook forward priority 0 ; }",
        )
        machine.configure(
            f"ip address add {machine.address}/24 dev home0",
            "ip link set home0 up",
            "ip link set lo up",
            "ip route add default dev home0",
        )
        yield Household(machine, router)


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


def _hold_namespace() -> AbstractContextManager[int]:
    return _hold(["unshare", "--net", "sh", "-c", "echo ready; exec cat"], "a network namespace")


@contextmanager
def _hold(command: Sequence[str], thing: str) -> Iterator[int]:
    """The holder waits for its input to close. Its own session keeps Ctrl-C from it."""
    with subprocess.Popen(
        command,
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
                    f"Cannot make {thing} ({answer}). "
                    "Run the command as root, or put `unshare -Urnm` before it."
                )
            yield holder.pid
        finally:
            holder.kill()
