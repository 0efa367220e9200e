"""Checks that an existing ERC-20 can carry a market, and reads how its amounts are shown."""

import re
from contextlib import suppress

from eth_abi.abi import decode
from eth_abi.exceptions import DecodingError

from ledger.chain.client import Chain, RejectedError, RevertedError
from market.base.amounts import MAX_AMOUNT
from market.base.errors import InputError

_WORD = 32
_MOST_DECIMALS = 18
_FAILED_CALL = re.compile(r"opcode|jump|stack|out ?of ?gas|evm|execution", re.IGNORECASE)
"""This matches an error that comes from the contract's code, and not from the endpoint."""


def inspect_token(chain: Chain, address: str) -> dict[str, str | int]:
    """Check the token, and return its `symbol` and `decimals` as network.toml holds them."""
    contract = chain.contract("RewardToken", address)

    def read(function: str, *arguments: str) -> bytes:
        call = {"to": address, "data": contract.encode_abi(function, args=arguments)}
        try:
            return bytes.fromhex(chain.ask("eth_call", call, "latest")[2:])
        except RevertedError:
            return b""
        except RejectedError as error:
            if not _FAILED_CALL.search(str(error)):
                raise
            return b""

    def number(function: str, *arguments: str) -> int:
        answer = read(function, *arguments)
        if len(answer) < _WORD:
            raise InputError(
                f"{address} is not an ERC-20 token on this chain: it does not answer {function}(). "
                "Check --token and --rpc-url."
            )
        return int.from_bytes(answer[:_WORD])

    supply, decimals = number("totalSupply"), number("decimals")
    number("balanceOf", address)
    number("allowance", address, address)
    if decimals > _MOST_DECIMALS or supply > MAX_AMOUNT:
        raise InputError(
            f"{address} has {decimals} decimals and {supply:.3g} base units, and the market takes "
            f"at most {_MOST_DECIMALS} and {MAX_AMOUNT:.3g}. Choose another token."
        )
    return {"symbol": _symbol(read("symbol")), "decimals": decimals}


def _symbol(answer: bytes) -> str:
    """Decode a token's symbol. A token may have none, and early ones give one padded word."""
    text = answer if len(answer) == _WORD else b""
    with suppress(DecodingError, OverflowError):
        text = text or decode(["bytes"], answer)[0]
    return re.sub(r"[^\w.$-]", "", text.decode(errors="ignore"))[:16] or "tokens"
