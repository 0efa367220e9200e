"""What a poster asks its verifiers before it blames a miner or its own job."""

import logging
from functools import partial

import trio

from market.base.errors import PeerError, TensorbidError
from market.base.text import printable
from market.protocol.messages import Terms
from market.protocol.wire import CLASSES, Classes, Done
from node.runtime.context import NodeContext
from node.system.waiting import each

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_POLLS_BETWEEN_ASKS = 5


class CommitteeError(TensorbidError):
    """Too few of the job's verifiers work. The job pauses, and no miner is at fault."""


def why_unhirable(node: NodeContext, terms: Terms) -> str | None:
    """Return a sentence if so many of the job's verifiers have left that no miner bids on it."""
    network = node.network
    try:
        if network.has_committee_on_chain:
            network.validate_committee(terms)
    except PeerError:
        left = sum(member not in network.committee for member in terms.committee)
        return (
            f"The network has replaced {left} of the job's {len(terms.committee)} verifiers, so "
            "miners take no more work from it. Submit it again, and it gets the new ones."
        )
    return None


async def wait_for_committee(node: NodeContext, terms: Terms) -> bool:
    """Return whether too few verifiers were working. Raise if that lasts for `timing.bids`."""
    timing = node.network.timing
    give_up = trio.current_time() + timing.bids
    if (trouble := await _trouble(node, terms)) is None:
        return False
    log.warning("%s Waiting up to %g s for them.", trouble, timing.bids)
    while trio.current_time() < give_up:
        await trio.sleep(_POLLS_BETWEEN_ASKS * timing.poll)
        if (trouble := await _trouble(node, terms)) is None:
            return True
    if node.network.has_first_contract:
        raise CommitteeError(
            f"{trouble} The job is on the first market contract. If the network has left that, "
            "nobody serves the job any more, so cancel it."
        )
    raise CommitteeError(
        f"{trouble} Their operators must mend that, and their peers must be right: see `tensorbid "
        "network committee`. On a testnet, `tensorbid testnet up` starts them."
    )


async def _trouble(node: NodeContext, terms: Terms) -> str | None:
    """Return a sentence that names the verifiers at fault, unless a threshold of them works."""
    members = node.committee(terms)
    ask = partial(node.peers.call, method=CLASSES, request=Done(), seconds=_ANSWER_SECONDS)
    answers = await each(partial(ask, member) for member in members)
    faults = dict.fromkeys(set(terms.committee) - {node.address}, "has no known peer")
    for member, answer in zip(members, answers, strict=True):
        if not isinstance(answer, Classes):
            faults[member.address] = "does not answer"
        elif answer.trouble:
            faults[member.address] = f"says that {printable(answer.trouble)}"
        else:
            del faults[member.address]
    if len(terms.committee) - len(faults) >= terms.threshold:
        return None
    named = "; ".join(f"{address:.10} {fault}" for address, fault in sorted(faults.items()))
    return f"Too few of the job's verifiers work: {named}."
