"""Find a job's frozen weights in the files that a hub publishes, to spare their upload."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from blake3 import blake3

from market.base.blobs import MAX_BLOB_BYTES, WriteBlob
from market.base.errors import TaskError
from market.compute.program.machines.interface import widened
from market.compute.program.tensors import Array, Arrays, read_safetensors
from market.compute.training.frozen import Frozen, write_frozen
from market.protocol.published import Published, PublishedFile

_MOST_FILES = 28
_SAMPLED = 64


def write_parameters(
    arrays: Arrays, files: Mapping[PublishedFile, Path], write_blob: WriteBlob
) -> tuple[tuple[Frozen, ...], Published]:
    """Write frozen parameters. A file stands for its own where the job reads over half of it."""
    left, frozen, published = dict(arrays), [], {}
    for file, path in files.items() if len(files) <= _MOST_FILES else ():
        size = path.stat().st_size
        if size <= MAX_BLOB_BYTES and (keys := find_keys(left, content := path.read_bytes())):
            digest = write_blob(content)
            frozen.append(Frozen(digest=digest, names=tuple(keys), keys=tuple(keys.values())))
            published[digest] = file
            left = {name: array for name, array in left.items() if name not in keys}
    return (*frozen, *write_frozen(left, write_blob)), Published(files=published)


def find_keys(arrays: Arrays, content: bytes) -> dict[str, str]:
    """Return the file's key for each array that it holds. Values decide, as loaders rename keys."""
    try:
        stored, keys = read_safetensors("model", content), {}
    except TaskError:  # It has a type that workers do not read.
        return {}
    alike: dict[bytes, list[str]] = {}
    for key in sorted(stored):
        alike.setdefault(_sample(stored[key]), []).append(key)
    for name, array in arrays.items():
        candidates = alike.get(_sample(array), [])
        if found := next((key for key in candidates if _is_same(stored[key], array)), None):
            candidates.remove(found)
            keys[name] = found
    return keys if 2 * sum(stored[key].nbytes for key in keys.values()) > len(content) else {}


def _sample(array: Array) -> bytes:
    some = widened(array.reshape(-1)[:: array.size // _SAMPLED + 1])
    return blake3(f"{array.shape}".encode() + some.tobytes()).digest()


def _is_same(first: Array, second: Array) -> bool:
    ours, theirs = (widened(each).reshape(-1).view(np.uint8) for each in (first, second))
    return np.array_equal(ours, theirs)
