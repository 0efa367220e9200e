"""An arithmetic class is what fixes the bits of a result.

A bid names its class, so no member of a committee can replay the lease in another. Training and
stages have one class on every machine. A job may also accept inexact miners, whose release has
another. Their outputs are compared by distance, which can withhold pay, but is too blunt to slash
by.
"""

from collections.abc import Collection, Sequence

from market.base.blobs import digest_of
from market.base.record import Digest
from market.protocol.kinds import KINDS
from market.protocol.rigs import in_parts
from market.protocol.spec import Spec

EXACT = "exact 4"
"""Raise the number with any change to the bits that a task gives."""
INEXACT = "0x" + "ff" * 32
"""An inexact miner's bid names this in place of a class."""

TOLERANCE = 0.25
"""An inexact output may be this far from its replay, as a share of the replay's size."""


def class_digest(name: str) -> Digest:
    """Return the digest by which a bid names a class."""
    return digest_of(name.encode())


def is_exact(arithmetic: Digest) -> bool:
    """Return whether a bid names the exact class, with whole batches or in parts."""
    return arithmetic in (class_digest(EXACT), class_digest(in_parts(EXACT)))


def usable_classes(spec: Spec, kinds: Collection[str], classes: Sequence[str]) -> list[str]:
    """Return the node's classes that can run the job. A batch kind's begin with the kind's name."""
    if spec.lacking(kinds):
        return []
    if spec.traits.is_batch:
        return [name for name in classes if name.startswith(spec.kind)]
    batch = tuple(name for name, kind in KINDS.items() if kind.is_batch)
    return [name for name in classes if not name.startswith(batch)]


def choose_class(
    own: Sequence[str], members: Sequence[Collection[str]], threshold: int
) -> str | None:
    """Return the first of `own` that every live member has, or else that a threshold has."""
    for needed in (max(threshold, len(members)), threshold):
        for name in own:
            if sum(name in classes for classes in members) >= needed:
                return name
    return None
