"""A miner attests the replies that it has sent in a task that is not sealed yet.

An attestation is a `Result`, so the contract can slash a false one. The miner has not saved its
state at that point, so it names none. It also names the assignment by a digest of its own. It can
therefore never pass for a task's result, whose missing state would convict an honest miner.
"""

from blake3 import blake3

from market.base.errors import PeerError
from market.base.record import Digest
from market.protocol.lease import Chain, Delivery, Order, Worklog
from market.protocol.messages import FRESH_STATE, Result
from market.protocol.signing import Domain

_CONTEXT = "tensorbid attestation 1"


def attestation(order: Order, transcript: Digest, domain: Domain) -> Result:
    """Return the statement that the calls which `order` pays for gave this `transcript`."""
    assignment = order.assignment.message
    name = blake3(bytes.fromhex(assignment.digest(domain)[2:]), derive_key_context=_CONTEXT)
    return Result(
        lease=assignment.lease,
        assignment="0x" + name.hexdigest(),
        output=transcript,
        state=FRESH_STATE,
    )


def is_attestation(delivery: Delivery, domain: Domain) -> bool:
    result = delivery.result.message
    return result == attestation(delivery.order, result.output, domain)


def validate_evidence(log: Worklog, delivery: Delivery) -> None:
    """Raise unless the miner signed `delivery` as the log's next task, sealed or only attested."""
    if not is_attestation(delivery, log.domain):
        log.validate_delivery(delivery)
        return
    log.validate_order(delivery.order)
    if delivery.result.signer(log.domain) != log.lease.bid.miner:
        raise PeerError("the attestation is not signed by the lease's miner")


def validate_chain(log: Worklog, earlier: Chain, shown: Chain) -> Chain:
    """Return `earlier` and `shown` as one chain of the lease of `log`, if the miner signed that."""
    chain = Worklog(log.lease, log.spec, log.domain, earlier)
    for delivery in shown:
        validate_evidence(chain, delivery)
        chain = chain.extended(delivery)
    return chain.deliveries


def restated(result: Result, order: Order, like: Delivery, domain: Domain) -> Result:
    """Return the `result` of `order` as an attestation if `like` is one, to compare the two."""
    return attestation(order, result.output, domain) if is_attestation(like, domain) else result


def count_shared(log: Worklog, evidence: Chain) -> int:
    """Count the first tasks of a validated chain on which the log says the same."""
    for ours, theirs in zip(log.deliveries, evidence, strict=False):
        if restated(ours.result.message, ours.order, theirs, log.domain) != theirs.result.message:
            return ours.number
    return min(len(log), len(evidence))
