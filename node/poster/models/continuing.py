"""Let a job that goes on from another hold out the same rows, and draw other batches."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from market.base.record import Record
from market.settings.jobfile import JobFile

SPLIT_KEY = "split"
"""An output's `preprocessing.json` holds its `HeldOutSplit` under this key."""


class HeldOutSplit(Record):
    examples: int
    held_out: Annotated[int, Field(ge=0)]
    """So many of the examples were held out. It is 0 if the job had an eval file."""
    seed: int
    earlier_jobs: Annotated[int, Field(ge=0, le=1_000_000)] = 0


def earlier_split(job: JobFile) -> HeldOutSplit | None:
    """Return the split of the job whose output this one starts from, if it starts from one."""
    folder = job.model.weights or job.model.huggingface
    if folder:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, ValidationError):
            described = json.loads(Path(folder, "preprocessing.json").read_bytes())
            return HeldOutSplit.model_validate(described[SPLIT_KEY])
    return None


def held_before(earlier: HeldOutSplit | None, examples: int, seed: int) -> int | None:
    """Return how many rows an earlier job on as many examples held out."""
    is_same = earlier and (earlier.examples, earlier.seed) == (examples, seed)
    return earlier.held_out or None if earlier and is_same else None
