"""Keeps keys in standard encrypted keystores (Web3 Secret Storage, version 3)."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from eth_account import Account
from eth_account.signers.local import LocalAccount
from eth_keys.constants import SECPK1_N
from eth_utils.address import is_hex_address, to_checksum_address

from market.base.errors import InputError
from market.base.files import write_file
from market.base.text import read_text

_MAX_FILE_BYTES = 64 << 10
# A generated password has 256 random bits, so stretching it would only slow each start.
_GENERATED_PASSWORD_ROUNDS = 4096

AskPassword = Callable[[Path], str]


def new_key() -> LocalAccount:
    key: LocalAccount = Account.create()
    return key


def parse_key(text: str) -> LocalAccount:
    digits = text.strip().lower().removeprefix("0x")
    is_hex = len(digits) == 64 and all(digit in "0123456789abcdef" for digit in digits)
    if not is_hex or not 0 < int(digits, 16) < SECPK1_N:
        raise InputError("That is not a private key. Give its 64 hex digits.")
    key: LocalAccount = Account.from_key(digits)
    return key


def password_path(keystore: Path) -> Path:
    """Return the path of the file that lets a keystore be opened with nobody present."""
    return keystore.with_name(keystore.name.removesuffix(".json") + ".password")


def read_password(path: Path) -> str:
    return read_text(path, _MAX_FILE_BYTES).rstrip("\n")


def validate_vacant(keystore: Path) -> None:
    if keystore.exists():
        raise InputError(f"{keystore} is taken. Choose another path with --keystore.")


def save_key(key: LocalAccount, keystore: Path, password: str | None) -> None:
    """Write a new keystore. If `password` is None, generate one and store it beside the file."""
    validate_vacant(keystore)
    rounds = None
    if password is None:
        # An existing password file may unlock a keystore that was moved, so it is never replaced.
        if password_path(keystore).exists():
            raise InputError(f"{password_path(keystore)} is in the way. Move it to its keystore.")
        password, rounds = secrets.token_hex(32), _GENERATED_PASSWORD_ROUNDS
        write_file(password_path(keystore), password.encode(), mode=0o600)
    encrypted = Account.encrypt(key.key, password, iterations=rounds)
    write_file(keystore, json.dumps(encrypted).encode(), mode=0o600)


def load_key(
    keystore: Path, password_file: Path | None = None, ask: AskPassword | None = None
) -> LocalAccount:
    """The password comes from `password_file`, from beside the keystore, or from `ask`."""
    encrypted = _read_keystore(keystore)
    if password_file is None and password_path(keystore).exists():
        password_file = password_path(keystore)
    if password_file is not None:
        password = read_password(password_file)
    elif ask is not None:
        password = ask(keystore)
    else:
        raise InputError(f"{keystore} needs a password. Give it with --password-file.")
    try:
        key: LocalAccount = Account.from_key(Account.decrypt(encrypted, password))
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        if "MAC mismatch" in str(error):
            raise InputError(f"Wrong password for {keystore}. Check it and try again.") from None
        raise InputError(f"{keystore} is damaged. Restore it from your backup.") from None
    return key


def stated_address(keystore: Path) -> str | None:
    """Return the address that a keystore shows without its password, if it shows one."""
    address = _read_keystore(keystore).get("address")
    return to_checksum_address(str(address)) if is_hex_address(address) else None


def derive_secret(key: LocalAccount, purpose: str) -> bytes:
    """Return a secret that can be derived again from the key, and reveals nothing about it."""
    info = f"tensorbid/1/{purpose}".encode()
    return HKDF(SHA256(), length=32, salt=None, info=info).derive(bytes(key.key))


def _read_keystore(keystore: Path) -> dict[str, Any]:
    if not keystore.exists():
        raise InputError(
            f"There is no keystore at {keystore}. Make one with `tensorbid wallet new`, "
            "or name yours with --keystore."
        )
    try:
        encrypted = json.loads(read_text(keystore, _MAX_FILE_BYTES))
    except (ValueError, RecursionError):
        encrypted = None
    if not isinstance(encrypted, dict) or not {"crypto", "Crypto"} & encrypted.keys():
        raise InputError(f"{keystore} is not a keystore. `tensorbid wallet import` makes one.")
    return encrypted
