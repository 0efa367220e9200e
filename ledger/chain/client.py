"""Connects to a chain, and turns every failure into a `ChainError` that says what to do."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from importlib.resources import files
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import requests
from eth_abi.abi import decode
from eth_abi.exceptions import DecodingError
from eth_typing import HexStr
from eth_utils.abi import function_abi_to_4byte_selector, get_abi_input_types
from web3 import Web3, exceptions
from web3.contract import Contract
from web3.types import RPCEndpoint, TxReceipt

from ledger.chain.endpoint import Endpoint, QuotaError, Retries, UnknownBlockError
from market.base.errors import TensorbidError
from market.base.text import printable

_BLOCKS_TO_TIME = 100
_GAPS_TO_COMPARE = 4
_SLOWEST_BLOCK_SECONDS = 60
_MEANINGS = {
    "ShortDeposit": (
        "The token delivered less than was sent, as one that takes a fee on transfers does. The "
        "market cannot hold such a token, so tell the network's operator."
    ),
    "NotTheCommittee": (
        "The network's verifiers changed after the job was quoted. Submit it again, for a quote "
        "with the new ones."
    ),
    "NotTheOwner": (
        "The stake belongs to another wallet. `tensorbid stake show` names it, and it acts with "
        "`--miner ADDRESS`."
    ),
    "BadAccount": "That address could never be paid. Give a wallet's.",
    "InsufficientStake": "Less of the stake is free. Ask for less, or wait for leases to close.",
    "NotAToken": "No contract is at the token's address. Check --token and the RPC URL.",
}
"""A user can meet these errors of the market's."""


class ChainError(TensorbidError):
    """The chain is unreachable, or did not do what was asked."""


class RejectedError(ChainError):
    """The RPC endpoint answered with an error."""


class SlowError(ChainError):
    """The RPC endpoint took the request, and did not answer in time."""


class BehindError(ChainError):
    """The RPC endpoint lacks a block, because it lags or the chain is reorganising."""

    def __init__(self, endpoint: str) -> None:
        super().__init__(f"{endpoint} is behind the chain. Try again, or use another RPC URL.")


class RevertedError(ChainError):
    """A contract refused a call. `name` is its custom error."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        shown = ", ".join(
            f"{key} {'0x' + value.hex() if isinstance(value, bytes) else value}"
            for key, value in values.items()
        )
        refusal = f"The contract refused: {name}" + (f" ({shown})." if shown else ".")
        super().__init__(f"{refusal} {_MEANINGS[name]}" if name in _MEANINGS else refusal)
        self.name = name


@dataclass(frozen=True)
class Block:
    number: int
    hash: str
    parent: str
    time: int
    base_fee: int | None


@cache
def artifact(name: str) -> dict[str, Any]:
    """Return a contract's compiled ABI and bytecode."""
    return dict(json.loads((files("ledger") / "artifacts" / f"{name}.json").read_text()))


class Chain:
    def __init__(self, rpc_url: str, retries: Retries | None = None) -> None:
        # The default middleware asks for the chain id before each call and resolves ENS names.
        self._endpoint = Endpoint(rpc_url, retries or Retries())
        self._web3 = Web3(self._endpoint, middleware=[])
        # Providers put API keys in the path and the user part, and those must not be logged.
        parts = urlsplit(rpc_url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    @property
    def web3(self) -> Web3:
        return self._web3

    @property
    def credits_spent(self) -> int:
        """All requests so far would have cost this many credits on a metered plan."""
        return self._endpoint.credits_spent

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ContractLogicError as error:
            raise _decode_revert(error) from None
        except exceptions.Web3RPCError as error:
            fault = (error.rpc_response or {}).get("error")
            message = fault["message"] if fault else error.message
            raise RejectedError(f"{self.name} answered: {printable(message)}") from None
        except UnknownBlockError:
            raise BehindError(self.name) from None
        except QuotaError as error:
            raise ChainError(
                f"{self.name} has no requests left on this plan{_quoted(error)}. Wait until its "
                "quota is renewed, or use another RPC URL."
            ) from None
        except exceptions.TooManyRequests as error:
            raise ChainError(
                f"{self.name} is limiting the rate of requests{_quoted(error)}. Raise timing.poll "
                "in network.toml, or use an RPC URL with a higher limit."
            ) from None
        except exceptions.BadFunctionCallOutput:
            raise RejectedError(
                f"{self.name} has no contract at an address in network.toml. Check the RPC URL, "
                "or get the network's current network.toml."
            ) from None
        except requests.ReadTimeout:
            raise SlowError(
                f"{self.name} does not answer in time. Try again, or use another RPC URL."
            ) from None
        except (requests.RequestException, exceptions.Web3Exception) as error:
            raise ChainError(self._explain_unreachable(error)) from None

    def _explain_unreachable(self, error: Exception) -> str:
        response = getattr(error, "response", None)
        status = None if response is None else response.status_code
        cause = type(error).__name__ if status is None else f"HTTP {status}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            fix = "It refuses this client. Check the API key in the RPC URL."
        elif status is not None and status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            fix = "Its server is failing. Try again later, or use another RPC URL."
        elif status is not None or isinstance(error, exceptions.BadResponseFormat):
            fix = "It does not answer as an RPC endpoint. Check rpc_url in network.toml."
        elif urlsplit(self.name).hostname in ("127.0.0.1", "localhost", "::1"):
            fix = (
                "Check rpc_url in network.toml, or start a local chain with `tensorbid testnet up`."
            )
        else:
            fix = "Check this machine's connection, and rpc_url in network.toml."
        return f"Cannot reach the chain at {self.name} ({cause}). {fix}"

    def contract(self, name: str, address: str) -> Contract:
        return self.web3.eth.contract(Web3.to_checksum_address(address), abi=artifact(name)["abi"])

    def chain_id(self) -> int:
        with self.explained():
            return self.web3.eth.chain_id

    def height(self) -> int:
        with self.explained():
            return self.web3.eth.block_number

    def ask(self, method: str, *arguments: object) -> Any:
        """Make one request, and return its result as the endpoint gave it."""
        with self.explained():
            return self.web3.manager.request_blocking(RPCEndpoint(method), list(arguments))

    def block(self, number: int | None = None) -> Block:
        """Return the block with this number, or the latest."""
        found = self.ask("eth_getBlockByNumber", "latest" if number is None else hex(number), False)
        if found is None:
            raise BehindError(self.name)
        base_fee = found.get("baseFeePerGas")
        return Block(
            number=int(found["number"], 16),
            hash=found["hash"],
            parent=found["parentHash"],
            time=int(found["timestamp"], 16),
            base_fee=None if base_fee is None else int(base_fee, 16),
        )

    def now(self) -> int:
        """Return the earliest time for the next block. An idle chain's last block is stale."""
        return max(int(time.time()), self.block().time)

    def block_seconds(self, head: Block, may_rest: bool = False) -> float:
        """Return the recent time between blocks. Block 0 is left out, as its time is often made up.

        On a chain that `may_rest` between transactions, gaps that are long or uneven give 0.
        """
        blocks = min(head.number - 1, _GAPS_TO_COMPARE if may_rest else _BLOCKS_TO_TIME)
        if blocks < 1:
            return 0
        if not may_rest:
            return max(0, head.time - self.block(head.number - blocks).time) / blocks
        times = [head.time, *(self.block(head.number - n - 1).time for n in range(blocks))]
        gaps = [later - earlier for later, earlier in pairwise(times)]
        is_steady = 0 < min(gaps) <= _SLOWEST_BLOCK_SECONDS and max(gaps) <= 3 * min(gaps)
        return min(gaps) if is_steady else 0

    def nonce(self, address: str, block: int | None = None) -> int:
        """Count the transactions that an address had sent by `block`, or with those pending."""
        when = "pending" if block is None else hex(block)
        return int(self.ask("eth_getTransactionCount", address, when), 16)

    def fees(self) -> tuple[int | None, int]:
        """Return the base fee and the suggested tip. Before EIP-1559 the tip is the whole price."""
        base = self.block().base_fee
        if base is not None:
            with suppress(RejectedError):
                return base, int(self.ask("eth_maxPriorityFeePerGas"), 16)
        return base, max(0, int(self.ask("eth_gasPrice"), 16) - (base or 0))

    def gas_price(self) -> int:
        """Return what a unit of gas costs now, in wei."""
        base, tip = self.fees()
        return (base or 0) + tip

    def find_transaction(self, block: int, sender: str, nonce: int) -> dict[str, str] | None:
        """Return the sender's transaction with that nonce, if the block holds it."""
        if (found := self.ask("eth_getBlockByNumber", hex(block), True)) is None:
            raise BehindError(self.name)
        wanted, held = (sender.lower(), nonce), found["transactions"]
        return next((t for t in held if (t["from"].lower(), int(t["nonce"], 16)) == wanted), None)

    def receipt(self, transaction: str) -> TxReceipt | None:
        with self.explained(), suppress(exceptions.TransactionNotFound):
            return self.web3.eth.get_transaction_receipt(HexStr(transaction))
        return None

    def has_code(self, address: str) -> bool:
        with self.explained():
            return bool(self.web3.eth.get_code(Web3.to_checksum_address(address)))

    def gas_balance(self, address: str) -> int:
        with self.explained():
            return self.web3.eth.get_balance(Web3.to_checksum_address(address))

    def gas_used(self, transaction: str) -> int:
        with self.explained():
            return self.web3.eth.get_transaction_receipt(Web3.to_hex(hexstr=transaction))["gasUsed"]


def _quoted(error: Exception) -> str:
    """Return the endpoint's own words in brackets, if it gave any."""
    return f" ({printable(str(error).rstrip('.'))})" if str(error) else ""


def _decode_revert(error: exceptions.ContractLogicError) -> RevertedError:
    text = error.data if isinstance(error.data, str) else ""
    for entry in artifact("Market")["abi"] + artifact("RewardToken")["abi"]:
        is_error = entry["type"] == "error"
        if is_error and text.startswith("0x" + function_abi_to_4byte_selector(entry).hex()):
            try:
                values = decode(get_abi_input_types(entry), bytes.fromhex(text[10:]))
            except (DecodingError, ValueError):
                break
            names = [field["name"] for field in entry["inputs"]]
            return RevertedError(entry["name"], dict(zip(names, values, strict=True)))
    return RevertedError(printable(error.message or "no reason given"), {})
