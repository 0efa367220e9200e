"""Says what passes between a poster and its coordinator: the plan, the blobs and the journal."""

import re
from contextlib import suppress
from pathlib import Path

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Contribution
from market.protocol.spec import Spec
from market.protocol.training_rounds import Round
from node.net.presence import LEAST_BANDWIDTH
from node.poster.batch.plan import BatchPlan, Finished

Line = Round | Finished
_LEAST_TRANSFER_SECONDS = 120


def transfer_seconds(size: int) -> float:
    return _LEAST_TRANSFER_SECONDS + size / LEAST_BANDWIDTH


def blobs_in(folder: Path) -> list[Digest]:
    return sorted(p.name for p in folder.iterdir() if re.fullmatch(r"0x[0-9a-f]{64}", p.name))


def numbered(plan: BatchPlan) -> BatchPlan:
    """Return the plan with each input's index for its name, which a coordinator need not know."""
    return plan.model_copy(update={"names": tuple(map(str, range(len(plan.names))))})


def read_journal(spec: Spec, text: bytes) -> list[Line]:
    """Return the lines before the first that is malformed."""
    kind, lines = Finished if spec.traits.is_batch else Round, list[Line]()
    with suppress(PeerError):
        for line in text.split(b"\n")[:-1]:
            lines.append(kind.decode(line))
    return lines


def contributions_in(line: Line) -> tuple[Contribution, ...]:
    if isinstance(line, Round):
        return line.contributions
    return tuple(claim.contribution for claim in line.claims)


def line_blobs(line: Line) -> set[Digest]:
    """Return the blobs from which a line's part of the output is made."""
    merged = line.recipe.step.parts if isinstance(line, Round) else ()
    return {*merged, *(each.output for each in contributions_in(line))}
