"""What a poster asks its verifiers before it blames a miner or its own job."""

import logging
from collections import Counter
from functools import partial

import trio

from market.errors import TensorbidError
from market.lease import Order
from market.messages import FRESH_STATE, Terms
from market.runs import LIVE_KINDS
from market.spec import Posting
from market.text import printable
from node.net.wire import CLASSES, TRY, Classes, Done, Refusal, Trial
from node.party import Party
from node.waiting import each

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_POLLS_BETWEEN_ASKS = 5


class CommitteeError(TensorbidError):
    """Too few of the job's verifiers work. The job pauses, and no miner is at fault."""


async def wait_for_committee(party: Party, terms: Terms) -> bool:
    """Return whether too few verifiers were working. Raise if that lasts for `timing.bids`."""
    timing = party.network.timing
    give_up = trio.current_time() + timing.bids
    if (trouble := await _trouble(party, terms)) is None:
        return False
    log.warning("%s Waiting up to %g s for them.", trouble, timing.bids)
    while trio.current_time() < give_up:
        await trio.sleep(_POLLS_BETWEEN_ASKS * timing.poll)
        if (trouble := await _trouble(party, terms)) is None:
            return True
    raise CommitteeError(
        f"{trouble} Their operators must mend that, and their peers in network.toml must be right. "
        "On a testnet, `tensorbid testnet up` starts them."
    )


async def confirm_refusal(party: Party, posting: Posting, order: Order) -> str | None:
    """Return why the task cannot be run, if a threshold of verifiers has tried and says so.

    A task that starts from a carried state is not confirmed, since that may be forged. A live call
    is the exception: it has no other start, and forging its state puts the bond at risk.
    """
    assignment, terms = order.assignment.message, posting.terms
    if assignment.state != FRESH_STATE and posting.spec.kind not in LIVE_KINDS:
        return None
    refusal = Refusal(lease=assignment.lease, posting=posting, order=order)
    ask = partial(party.peers.call, method=TRY, request=refusal, seconds=posting.spec.quiet_seconds)
    answers = await each(partial(ask, member) for member in party.committee(terms))
    reasons = Counter(each.reason for each in answers if isinstance(each, Trial) and each.reason)
    return printable(reasons.most_common()[0][0]) if reasons.total() >= terms.threshold else None


async def _trouble(party: Party, terms: Terms) -> str | None:
    """Return a sentence that names the verifiers at fault, unless a threshold of them works."""
    members = party.committee(terms)
    ask = partial(party.peers.call, method=CLASSES, request=Done(), seconds=_ANSWER_SECONDS)
    answers = await each(partial(ask, member) for member in members)
    faults = dict.fromkeys(set(terms.committee) - {party.address}, "is not in network.toml")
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
