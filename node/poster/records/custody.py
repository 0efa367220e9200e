"""While a coordinator holds a job, its poster keeps the job's key and what it last heard."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from eth_account.signers.local import LocalAccount

from ledger.keys import derive_secret, parse_key
from market.base.errors import InputError
from market.base.files import PRIVATE_FILE, write_file
from market.base.record import Digest


def job_key(wallet: LocalAccount, salt: Digest) -> LocalAccount:
    """Return the key that signs for one handed-off job. It holds no money and cannot be lost."""
    return parse_key(derive_secret(wallet, f"job/{salt}").hex())


@dataclass(frozen=True)
class Custody:
    """This folder exists from a job's filing until the poster has taken the job back."""

    path: Path

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    def write_key(self, key: LocalAccount) -> None:
        """Store the job's key, so that asking the coordinator needs no password."""
        write_file(self.path / "job.key", bytes(key.key).hex().encode(), mode=PRIVATE_FILE)

    def key(self) -> LocalAccount:
        try:
            return parse_key((self.path / "job.key").read_text(errors="replace"))
        except (FileNotFoundError, InputError):
            raise InputError(
                f"The job's key in {self.path} is lost. `tensorbid job fetch "
                f"{self.path.parent.name[:10]}` makes it again from the wallet."
            ) from None

    def write_journal(self, lines: bytes) -> None:
        write_file(self.path / "journal.jsonl", lines, mode=PRIVATE_FILE)

    def remove(self) -> None:
        """End the custody in one step, so that a crash cannot leave a part of it."""
        ended = self.path.with_name("taken-back")
        shutil.rmtree(ended, ignore_errors=True)
        if self.path.exists():
            self.path.rename(ended)
            shutil.rmtree(ended, ignore_errors=True)

    def journal(self) -> bytes:
        """Return the coordinator's lines whose blobs are here. They have not been checked."""
        path = self.path / "journal.jsonl"
        return path.read_bytes() if path.exists() else b""
