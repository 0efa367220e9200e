"""Names and records that a training job writes into its output folder, and others read there."""

from typing import Annotated

from pydantic import Field

from market.base.record import Record

MODEL_FILE = "model.safetensors"
DESCRIPTION_FILE = "preprocessing.json"
SPLIT_KEY = "split"
"""The description holds the job's `HeldOutSplit` under this key."""
SPLIT_ORDER = "split"
"""With the seed, this names the random order whose first examples are held out."""
MODULE_KEYS = "module_keys"
"""For a module's adapters, the description maps each key of their file to the module's own."""


class HeldOutSplit(Record):
    examples: Annotated[int, Field(ge=0)]
    held_out: Annotated[int, Field(ge=0)]
    """So many of the examples were held out. It is 0 if the job had an eval file."""
    seed: Annotated[int, Field(ge=0, lt=2**64)]
    earlier_jobs: Annotated[int, Field(ge=0, le=1_000_000)] = 0
