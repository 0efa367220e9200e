"""What a poster asks its verifiers before it blames a miner or its own job."""

import logging
from collections import Counter
from functools import partial

import trio

from market.base.errors import TensorbidError
from market.base.text import printable
from market.protocol.lease import Order
from market.protocol.messages import FRESH_STATE, Terms
from market.protocol.spec import Posting
from market.protocol.wire import CLASSES, TRY, Classes, Done, Refusal, Trial
from node.runtime.context import NodeContext
from node.system.waiting import each

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_POLLS_BETWEEN_ASKS = 5


class CommitteeError(TensorbidError):
    """Too few of the job's verifiers work. The job pauses, and no miner is at fault."""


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
    raise CommitteeError(
        f"{trouble} Their operators must mend that, and their peers in network.toml must be right. "
        "On a testnet, `tensorbid testnet up` starts them."
    )


async def confirm_refusal(node: NodeContext, posting: Posting, order: Order) -> str | None:
    """Return why the task cannot be run, if a threshold of verifiers has tried and says so.

    A task that starts from a carried state is not confirmed, since that may be forged. A live call
    is the exception: it has no other start, and forging its state puts the bond at risk.
    """
    assignment, terms = order.assignment.message, posting.terms
    if assignment.state != FRESH_STATE and not posting.spec.traits.is_live:
        return None
    refusal = Refusal(lease=assignment.lease, posting=posting, order=order)
    ask = partial(node.peers.call, method=TRY, request=refusal, seconds=posting.spec.quiet_seconds)
    answers = await each(partial(ask, member) for member in node.committee(terms))
    reasons = Counter(each.reason for each in answers if isinstance(each, Trial) and each.reason)
    return printable(reasons.most_common()[0][0]) if reasons.total() >= terms.threshold else None


async def _trouble(node: NodeContext, terms: Terms) -> str | None:
    """Return a sentence that names the verifiers at fault, unless a threshold of them works."""
    members = node.committee(terms)
    ask = partial(node.peers.call, method=CLASSES, request=Done(), seconds=_ANSWER_SECONDS)
    answers = await each(partial(ask, member) for member in members)
    faults = dict.fromkeys(set(terms.committee) - {node.address}, "is not in network.toml")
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
