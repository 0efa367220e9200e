"""Name the inputs and outputs of a training job's programs, and read those programs."""

from market.base.blobs import ReadBlob
from market.base.record import Digest
from market.compute.program.encoding import decode_program
from market.compute.program.primitives import Program
from market.compute.program.tensors import blaming_task

LOSS = ".loss"
HITS = ".hits"
"""If accuracy is scored, this output counts the right answers and the scored labels."""
PREDICTED = ".predicted"
"""Where a metric needs it, this output has the model's answer for each label."""
SCORES = ".scores"
"""For an AUC, this output ranks the rows for each class."""
OWN_METRIC = ".metric/"
"""This starts the name of an output that holds a batch's mean of one of the poster's metrics."""
TOTALS = ".totals"
"""This input holds the total of each count in `Means`, and then the number of batches."""


def gradient_name(weight: str) -> str:
    """Name the output that holds a weight's gradient. A buffer's new value has its own name."""
    return f".gradient/{weight}"


def read_program(digest: Digest, read_blob: ReadBlob) -> Program:
    with blaming_task():
        return decode_program(read_blob(digest))
