"""How a verifier proves that it has replayed its share of a lease, without giving the work away.

Computing a task yields a secret, which the miner shows nobody. The secret makes a private key, and
the miner's result carries the public one as its `witness`. A verifier adds up the keys of the tasks
that it has replayed, and signs its own name with the sum. So anyone who has the results can check
the proof, and no other verifier can copy it.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Annotated

from blake3 import blake3
from coincurve import PrivateKey, PublicKey, PublicKeyXOnly
from pydantic import StringConstraints

from market.base.record import Digest, Record
from market.protocol.arithmetic import INEXACT
from market.protocol.lease import Lease, Order, Party, Worklog
from market.protocol.messages import Audit, Result
from market.protocol.signing import CURVE_ORDER, Domain, Signed
from market.protocol.spec import FULL_COVERAGE, Spec
from market.protocol.task import Computed

_CONTEXT = "tensorbid witness 1"
_EVEN = b"\x02"
_LONGEST_GAP = 3
"""A share leaves out no run of tasks that is this many times as long as the average."""


class AuditProof(Record):
    audit: Signed[Audit]
    joint: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{128}$")] | None
    """The Schnorr signature of the audit by the sum of its tasks' keys, if it names any."""

    @property
    def tasks(self) -> tuple[int, ...]:
        return self.audit.message.tasks


def make_result(order: Order, computed: Computed, domain: Domain) -> Result:
    """Return the result of a task. A market of the first version knows no witnesses."""
    assignment = order.assignment.message
    name = assignment.digest(domain)
    return Result(
        lease=assignment.lease,
        assignment=name,
        output=computed.output,
        state=computed.state,
        witness=_key(name, computed.secret)[1] if domain.has_proofs else None,
    )


def make_proof(party: Party, log: Worklog, secrets: Mapping[Digest, Digest]) -> AuditProof:
    """Prove the replays of a log's tasks. `secrets` has each replay's, by its assignment."""
    keys, needs_witness = {}, _has_witnesses(log.lease, log.spec, log.domain)
    for delivery in log.deliveries:
        result = delivery.result.message
        if result.assignment in secrets:
            key, witness = _key(result.assignment, secrets[result.assignment])
            if not needs_witness or witness == result.witness:
                keys[delivery.number] = key
    audit, joint = Audit(lease=log.lease.id, member=party.address, tasks=tuple(keys)), None
    if total := sum(keys.values()) % CURVE_ORDER:
        digest = bytes.fromhex(audit.digest(party.domain)[2:])
        joint = PrivateKey.from_int(total).sign_schnorr(digest, bytes(32)).hex()
    return AuditProof(audit=party.sign(audit), joint=joint)


def is_valid(
    proof: AuditProof, results: Sequence[Result], lease: Lease, spec: Spec, domain: Domain
) -> bool:
    """Check a proof against the miner's `results` for the tasks that it names.

    Where an honest replay may give other bits, there is nothing but the member's word to check.
    """
    audit = proof.audit.message
    is_own = audit.lease == lease.id and audit.member in lease.terms.committee
    lists = audit.tasks, set(audit.tasks), results, {each.assignment for each in results}
    is_listed = len(set(map(len, lists))) == 1
    if not (is_own and is_listed and proof.audit.is_from(audit.member, domain)):
        return False
    if not (results and _has_witnesses(lease, spec, domain)):
        return True
    try:
        keys = [PublicKey(_EVEN + bytes.fromhex((each.witness or "")[2:])) for each in results]
        total = PublicKeyXOnly(PublicKey.combine_keys(keys).format()[1:])
        digest = bytes.fromhex(audit.digest(domain)[2:])
        return total.verify(bytes.fromhex(proof.joint or ""), digest)
    except ValueError:
        return False


def is_full_share(replayed: Collection[int], tasks: int, coverage: int) -> bool:
    """Return whether enough of a lease's first `tasks` were replayed, and from all over them."""
    numbers = sorted(number for number in replayed if number < tasks)
    gaps = (later - earlier for earlier, later in pairwise([-1, *numbers, tasks]))
    return len(numbers) >= _quota(tasks, coverage) and max(gaps) <= _longest_gap(coverage)


def is_owed(replayed: Collection[int], number: int, coverage: int) -> bool:
    """Return whether a share would fall short without the task `number`, the latest so far."""
    earlier = [each for each in replayed if each < number]
    is_far = number - max(earlier, default=-1) >= _longest_gap(coverage)
    return is_far or len(earlier) < _quota(number + 1, coverage)


def _has_witnesses(lease: Lease, spec: Spec, domain: Domain) -> bool:
    """Return whether an honest replay is sure to give the miner's witness."""
    return domain.has_proofs and spec.traits.repeats_itself and lease.bid.arithmetic != INEXACT


def _quota(tasks: int, coverage: int) -> int:
    return max(min(tasks, 1), tasks * coverage // FULL_COVERAGE)


def _longest_gap(coverage: int) -> int:
    return _LONGEST_GAP * FULL_COVERAGE // coverage


def _key(assignment: Digest, secret: Digest) -> tuple[int, Digest]:
    """Return a task's private key and its witness. The public key has an even y, so x names it."""
    seed = blake3(bytes.fromhex(assignment[2:] + secret[2:]), derive_key_context=_CONTEXT).digest()
    key = int.from_bytes(seed) % (CURVE_ORDER - 1) + 1
    public = PublicKey.from_valid_secret(key.to_bytes(32)).format()
    return key if public.startswith(_EVEN) else CURVE_ORDER - key, "0x" + public[1:].hex()
