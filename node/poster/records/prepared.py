"""What the poster learns by preparing a training job. Reading it needs no torch."""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Digest, Record
from market.compute.program.tensors import VERSION, Version
from market.protocol.rigs import Split

TaskKind = Literal["classification", "regression", "language-model", "custom"]


class Description(Record):
    task: TaskKind
    classes: tuple[str, ...] | None
    """The name of each class, in the order of the model's outputs."""
    features: tuple[str, ...] | None
    """A table's features, in the order of the model's inputs."""
    left_out: dict[str, str]
    """Each column, array or file that the job does not use, with the reason."""
    held_out: int
    """How many examples are scored and not trained on."""
    context: int | None
    """The tokens in one example of text."""
    truncated: int
    """How many examples lost tokens, those of an eval file included."""
    example: dict[str, str]
    """The first example, decoded from the numbers that the model will receive."""


class Prepared(Record):
    """What the poster keeps once a job's blobs are written."""

    version: Version = VERSION
    work: Digest
    """The encoded `Training`."""
    checkpoint: Digest
    """The first weights."""
    holdout: Digest
    private: tuple[Digest, ...]
    """Every blob that scoring and export read. No task reads one, and no peer is served one."""
    effort: int
    split: Split | None = None
    step_seconds: float
    round_seconds: float
    """What a round computes beyond its steps: compression and the merge."""
    start_seconds: float
    """What a miner computes before its first task."""
    score_seconds: float
    local_seconds: float
    """Every shard's steps on this machine alone, with all its threads or its GPU."""
    max_blob_bytes: int
    update_bytes: int
    examples: int
    data_digest: Digest
    model_digest: Digest
    model_file: str
    """The name of the weights in the output folder."""
    parameters: int
    description: Annotated[Description | None, Field(exclude=True)] = None
    """Shown before the escrow. It quotes the data, so it is never stored."""
