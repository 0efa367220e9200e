"""A coordinator stores each job in a poster's folder, with a note of how it came and ended."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from market.base.files import PRIVATE_FILE, write_file
from market.base.record import Record
from market.protocol.coordinator_wire import Handover
from market.protocol.messages import HandOff
from node.poster.records.folder import JobFolder


class Taken(Record):
    """This records what the coordinator agreed to. It is stored once all the blobs have arrived."""

    version: Literal[1] = 1
    request: Handover
    agreed: HandOff
    kept_until: int | None = None
    """The output is kept until this time, which is set when the job ends or is given up."""
    trouble: str | None = None


@dataclass(frozen=True)
class HeldJob:
    """This is the folder of one handed-off job. Every method blocks."""

    path: Path

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.path)

    @property
    def outputs(self) -> Path:
        """The blobs that the journal names are linked here, since a job that ends drops its own."""
        return self.path / "outputs"

    @property
    def out(self) -> Path:
        """A batch job's scheduler writes its numbered files here. Nobody reads them."""
        return self.path / "out"

    def write_taken(self, taken: Taken) -> None:
        write_file(self.path / "taken.json", taken.encode(), mode=PRIVATE_FILE)

    def taken(self) -> Taken:
        return Taken.decode((self.path / "taken.json").read_bytes())

    def disk_used(self) -> int:
        used = 0
        for parent, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(parent, name).lstat()
                    used += status.st_blocks * 512 // max(1, status.st_nlink)
        return used

    def tidy(self) -> None:
        """Delete an ended job's working files, and also its blobs if no work was done."""
        unused = [self.out, self.path / "workers"]
        if not self.folder.journal_text():
            unused.append(self.folder.blobs)
        for folder in unused:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        (self.path / "taken.json").unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)
