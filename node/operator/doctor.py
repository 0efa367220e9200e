"""Checks all that a node needs. A check that fails hides only those that cannot run without it."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from eth_account.signers.local import LocalAccount

from ledger.chain.committee import current_network
from ledger.chain.contracts import MarketView
from ledger.keys import new_key, password_path
from market.base.amounts import format_amount
from market.base.errors import InputError, TensorbidError
from market.base.text import printable
from market.protocol.arithmetic import EXACT, choose_class
from market.protocol.spec import show_memory
from market.settings.network import Network
from node.net.reachability import probe_reachability
from node.operator.config import NodeConfig, NodeFiles, load_network
from node.operator.connecting import open_connection
from node.operator.funds import gas_trouble, handles_money, market_trouble, stake_trouble
from node.operator.mining_script import script_command
from node.operator.slots import open_slots
from node.operator.status import read_status
from node.operator.survey import ask_verifiers
from node.system.home import Home
from node.system.waiting import run_trio
from node.worker.calls import Formed, Ready
from node.worker.pool import Slot
from node.worker.sandbox import sandbox_trouble

T = TypeVar("T")
State = Literal["ok", "warning", "failed", "skipped"]
CheckResult = tuple[State, str]

_MOST_SKEW_SECONDS = 60
_SLOWEST_BLOCK_SECONDS = 60
_WHEN_RELAYED: dict[str, State] = {"miner": "ok", "verifier": "warning", "relay": "failed"}
_SET_CLOCK = "Set it by the network, with `timedatectl set-ntp true`."


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    detail: str
    """Unless all is well, this includes the fix."""


class _SkippedError(Exception):
    """The check does not apply, or it needs something whose failure another check reports."""


@dataclass
class Doctor:
    home: Home
    config: Path
    rpc_url: str | None
    unlock: Callable[[NodeFiles], LocalAccount]

    def __post_init__(self) -> None:
        self._has_config = True
        self._files = NodeFiles(self.config.absolute(), NodeConfig.model_construct())
        """The defaults stand in for a config that does not load."""
        self._key: LocalAccount | None = None
        self._network: Network | None = None
        self._view: MarketView | None = None

    def examine(self) -> Iterator[Finding]:
        """Run each check and yield its finding. This blocks, and is safe while the node runs."""
        checks = {
            "config": self._check_config,
            "key": self._check_key,
            "chain": self._check_chain,
            "gas": self._check_gas,
            "stake": self._check_stake,
            "reachability": self._check_reachability,
            "sandbox": self._check_sandbox,
            "device": self._check_device,
            "clock": self._check_clock,
        }
        for name, check in checks.items():
            try:
                yield Finding(name, *check())
            except _SkippedError as error:
                yield Finding(name, "skipped", str(error))
            except TensorbidError as error:
                yield Finding(name, "failed", str(error))
            except OSError as error:
                yield Finding(name, "failed", f"{error}. Check the path and its rights.")

    def _check_config(self) -> CheckResult:
        try:
            files = self._files = NodeFiles.load(self._files.path)
        except InputError:
            self._has_config = False
            with suppress(InputError):
                self._network = load_network(self.home, None, self.rpc_url)
            raise
        config = files.config
        network = load_network(self.home, config.network, self.rpc_url)
        network = self._network = current_network(network)
        network.parse(config.min_rate or "0")
        network.parse(config.claim.coin_price)
        if config.mining:
            script_command(files)
        trusted = config.trusted_verifiers
        if trusted is not None and (untrusted := set(network.committee) - set(trusted)):
            return "warning", (
                f"trusted_verifiers lacks the network's {min(untrusted)}, so the miner bids on no "
                "job that names it. Add it if you trust it."
            )
        return "ok", f"A {config.role}, from {files.path}."

    def _check_key(self) -> CheckResult:
        files = self._files
        if not self._has_config and not files.keystore.exists():
            raise _SkippedError("Fix the config first.")
        self._key = self.unlock(files)
        address = self._key.address
        if self._network and not self._network.admits(address):
            raise InputError(f"{address} is not a member. Add it to members in network.toml.")
        password = password_path(files.keystore)
        if password.exists() and password.stat().st_mode & 0o077:
            return "warning", f"Other users can read {password}. Run `chmod 600` on it."
        return "ok", address

    def _check_chain(self) -> CheckResult:
        files, network = self._files, _needed(self._network, "config")
        if files.config.role == "relay":
            raise _SkippedError("A relay needs no chain.")
        if self._key is None and network.has_chain:
            view = MarketView(network)
            view.validate_deployment()
        else:
            key = _needed(self._key, "key")
            view = open_connection(self.home, network, key, files).view
        height = view.chain.height()
        self._view = view
        if not network.has_chain:
            return "ok", "There is none, and the first verifier's log answers."
        if self._key and (trouble := market_trouble(files.config, view, self._key.address)):
            return "warning", trouble
        return "ok", f"Chain {network.chain_id} at {view.chain.name} is at block {height}."

    def _check_gas(self) -> CheckResult:
        config, view, address = self._money_inputs()
        if trouble := gas_trouble(config, view, address):
            return "failed", trouble
        return "ok", f"{format_amount(view.chain.gas_balance(address), 18)} of the chain's coin."

    def _check_stake(self) -> CheckResult:
        config, view, address = self._money_inputs()
        if config.role != "miner":
            raise _SkippedError(f"A {config.role} needs none.")
        if trouble := stake_trouble(config, view, address):
            return "failed", trouble
        stake, show = view.stake_of(address), view.network.show
        return "ok", f"{show(stake.free)} free, and {show(stake.bonded)} bonded."

    def _money_inputs(self) -> tuple[NodeConfig, MarketView, str]:
        config = self._files.config
        if not handles_money(config, _needed(self._network, "config")):
            raise _SkippedError("This node needs none.")
        return config, _needed(self._view, "chain"), _needed(self._key, "key").address

    def _check_reachability(self) -> CheckResult:
        files, network = self._files, _needed(self._network, "config")
        # If the node's own key does not open, a new one can still test who answers.
        key, status = self._key or new_key(), read_status(files.data)
        running = status.peer if status else None
        listen, presence = files.config.listen, files.presence
        found = run_trio(partial(probe_reachability, network, key, listen, presence, running))
        if found.kind == "relayed":
            return _WHEN_RELAYED[files.config.role], found.summary
        return "ok" if found.kind == "direct" else "failed", found.summary

    def _check_sandbox(self) -> CheckResult:
        config = self._computing_config()
        if not config.sandbox:
            return "warning", "It is off, so strangers' jobs have this user's rights. Turn it on."
        if trouble := sandbox_trouble():
            return "failed", (
                f"There is none: {trouble.rstrip('.')}. To run strangers' jobs without one, set "
                "sandbox = false."
            )
        return "ok", "Landlock and seccomp."

    def _check_device(self) -> CheckResult:
        config = self._computing_config()
        with TemporaryDirectory() as folder:
            found = run_trio(partial(_try_devices, Path(folder), config))
        supply = None
        if config.role == "miner" and self._network:
            supply = run_trio(partial(ask_verifiers, self._network, self._key))
        if supply and choose_class([EXACT], supply.classes, len(supply.classes)) is None:
            theirs = printable("; ".join(sorted({n for names in supply.classes for n in names})))
            return "warning", (
                f"The verifiers compute with {theirs}, and this node with {EXACT}, so it can take "
                "only jobs that accept inexact miners. Install their release."
            )
        return "ok", found

    def _computing_config(self) -> NodeConfig:
        config = self._files.config
        if config.role == "relay":
            raise _SkippedError("A relay computes nothing.")
        return config

    def _check_clock(self) -> CheckResult:
        view = _needed(self._view, "chain")
        ahead = time.time() - view.chain.block().time
        if ahead < -_MOST_SKEW_SECONDS:
            return "failed", f"It is {-ahead:.0f} s behind the chain's latest block. {_SET_CLOCK}"
        # Only a chain that needs no confirmations may make no blocks between transactions.
        if not view.network.confirmations:
            return "ok", "It is not behind the latest block. This chain cannot show if it is ahead."
        if ahead > _MOST_SKEW_SECONDS + _SLOWEST_BLOCK_SECONDS:
            return "failed", (
                f"It is {ahead:.0f} s ahead of the chain's latest block. {_SET_CLOCK} If it is "
                "right, the chain has stalled: use another RPC URL."
            )
        return "ok", f"It is within {abs(ahead):.0f} s of the chain's latest block."


async def _try_devices(folder: Path, config: NodeConfig) -> str:
    """Describe each device's workers, or raise what is wrong with any of them."""
    sandbox = config.sandbox and sandbox_trouble() is None
    async with open_slots(config, folder, sandbox=sandbox) as workers:
        slots = await workers.working()
        if workers.trouble:
            raise InputError(workers.trouble)
        devices = [slot.device for slot in slots]
        found = [_describe(s, await s.ready(), devices.count(s.device)) for s in slots]
        return " ".join(dict.fromkeys(found))


def _needed(value: T | None, check: str) -> T:
    if value is None:
        raise _SkippedError(f"Fix the {check} first.")
    return value


def _describe(slot: Slot, ready: Ready, workers: int) -> str:
    memory, kernels = show_memory(slot.memory), printable(ready.kernels)
    if isinstance(ready, Formed):
        pace = ready.pace
        return (
            f"A rig of {pace.ranks} ranks, at {pace.speed / 1e9:.0f} GFLOP/s each, whose exchanges "
            f"take {pace.latency * 1e3:.1f} ms and {pace.byte_seconds * 1e9:.1f} ms a megabyte. "
            f"The first has {kernels} and {memory}."
        )
    threads = f" on {ready.threads} thread{'s' * (ready.threads > 1)}" * (slot.device == "cpu")
    return (
        f"{slot.device}: {kernels}{threads}, at {ready.speed / 1e9:.0f} GFLOP/s, for "
        f"{workers} worker{'s' * (workers > 1)} of {memory}."
    )
