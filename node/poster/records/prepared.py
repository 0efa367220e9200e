"""These records hold what the poster learns by preparing a training job. They need no torch."""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Digest, Record
from market.compute.program.tensors import VERSION, Version
from market.protocol.rigs import Split
from market.settings.jobfile import TaskName

LearningTask = Literal["classification", "regression", "language-model", "custom"] | TaskName


class Description(Record):
    """This shows what a job made of its data, for its poster to check before any money moves."""

    task: LearningTask
    classes: tuple[str, ...] | None
    """These are the classes' names, in the order of the model's outputs."""
    features: tuple[str, ...] | None
    """These are a table's features, in the order of the model's inputs."""
    left_out: dict[str, str]
    """This gives the reason for each column, array or file that the job does not use."""
    decisions: dict[str, str]
    """This says what was made of each column that is not used as it stands."""
    held_out: int
    """This many examples are scored and not trained on."""
    context: int | None
    """One example of text has this many tokens."""
    truncated: int
    """This many examples lost tokens, those of an eval file included."""
    real_tokens: float | None = None
    """Where examples vary in length, this share of the tokens that are paid for is not padding."""
    example: dict[str, str]
    """This is the first example, decoded from the numbers that the model will receive."""


class Prepared(Record):
    """The poster keeps this once a job's blobs are written."""

    version: Version = VERSION
    work: Digest
    """This blob is the encoded `Training`."""
    checkpoint: Digest
    """This blob holds the starting weights."""
    holdout: Digest
    private: tuple[Digest, ...]
    """Scoring and export read these blobs. No task reads one, and no peer is served one."""
    published: Digest | None = None
    """This blob names the frozen weights that a hub has."""
    effort: int
    split: Split | None = None
    step_seconds: float
    round_seconds: float
    """A round computes this long beyond its steps, on compression and the merge."""
    merge_seconds: float = 0
    """The merge takes this much of `round_seconds`."""
    start_seconds: float
    """A miner computes this long before its first task."""
    score_seconds: float
    local_seconds: float
    """The poster's machine would take this long for all shards, with all its threads or its GPU."""
    max_blob_bytes: int
    update_bytes: int
    examples: int
    data_digest: Digest
    model_digest: Digest
    model_file: str
    """This names the file of weights in the output folder."""
    parameters: int
    description: Annotated[Description | None, Field(exclude=True)] = None
    """This is shown before the escrow. It quotes the data, so it is never stored."""
