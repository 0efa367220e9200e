"""Let a job that goes on from another hold out the same rows, and draw other batches."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from market.settings.jobfile import JobFile
from node.poster.records.model_folder import DESCRIPTION_FILE, SPLIT_KEY, HeldOutSplit


def earlier_split(job: JobFile) -> HeldOutSplit | None:
    """Return the split of the job whose output this one starts from, if it starts from one."""
    folder = job.model.weights or job.model.huggingface
    if folder:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, ValidationError):
            described = json.loads(Path(folder, DESCRIPTION_FILE).read_bytes())
            return HeldOutSplit.model_validate(described[SPLIT_KEY])
    return None


def held_before(earlier: HeldOutSplit | None, examples: int, seed: int) -> int | None:
    """Return how many rows an earlier job on as many examples held out."""
    if earlier is None or (earlier.examples, earlier.seed) != (examples, seed):
        return None
    return earlier.held_out or None
