"""Where things go in a batch job's output folder."""

import os
from pathlib import Path

OWN_FOLDER = ".tensorbid"
"""It holds everything but the outputs, so that `out/*` is the outputs alone."""
FAILURES = Path(OWN_FOLDER, "failures.jsonl")
RECORD = Path(OWN_FOLDER, "record.json")
_MAX_PART_BYTES = 255
_MAX_NAME_BYTES = 2048


def is_safe(name: str) -> bool:
    """Whether a file of this name stays inside an output folder, and out of its `OWN_FOLDER`."""
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    parts = encoded.split(b"/")
    return (
        len(encoded) <= _MAX_NAME_BYTES
        and b"\0" not in encoded
        and parts[0].lower() != OWN_FOLDER.encode()
        and all(part not in (b"", b".", b"..") and len(part) <= _MAX_PART_BYTES for part in parts)
    )
