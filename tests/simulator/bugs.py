"""Bugs to plant in the rules, which show that the simulator can fail."""

import inspect
import textwrap
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple

from ledger.auditor import Auditor
from market.protocol import (
    attestation,
    closing,
    delivering,
    lease,
    miner_lease,
    poster_lease,
    proofs,
    settlement,
    training_rounds,
    verifier_lease,
)
from tests.simulator.contract import Contract


class Bug(NamedTuple):
    """In the source of `function`, `right` is replaced by `wrong`."""

    function: object
    right: str
    wrong: str
    promise: str
    """The start of the name of the promise that it breaks."""
    seed: int = 0
    """The search for it starts here."""


BUGS = {
    "a verifier believes the books that it starts with": Bug(
        verifier_lease.Recollection.take_up, "if not is_old:", "if True:", "2.", 3041
    ),
    "a verifier closes at its own count after it has lost its books": Bug(
        delivering.keep_level,
        "elif member.is_in_doubt or state.is_free(",
        "elif member.tasks < 0 and (",
        "2.",
        1424,
    ),
    "a poster may name its own threshold": Bug(
        Contract.open,
        "(terms.committee, terms.threshold)",
        "(terms.committee, self.threshold)",
        "2.",
        12,
    ),
    "a verifier's word counts in place of its voucher": Bug(
        delivering.Delivering.is_vouching.fget,
        "each.vouched >=",
        "each.passed * 4 >=",
        "2.",
        23,
    ),
    "a miner redeems nothing once its verifiers have new keys": Bug(
        closing._secure_if_due,
        "or not state.party.can_close(state.lease)",
        "and state.party.address != state.lease.bid.miner",
        "2.",
        535,
    ),
    "a miner works past the lease's reserve": Bug(
        lease.Worklog.validate_order, "if not self.has_room(order.task):", "if False:", "2.", 457
    ),
    "a miner works for a committee that has not taken the lease on": Bug(
        miner_lease._will_be_paid, "if not state.is_vouching:", "if False:", "2.", 23
    ),
    "a verifier takes no results from the other members": Bug(
        settlement._take_holdings,
        "send.to: answer}",
        "send.to: answer.model_copy(update={'deliveries': ()})}",
        "2.",
        1652,
    ),
    "a verifier takes results after its final voucher": Bug(
        verifier_lease.answer_delivery, "not state.takes_results or ", "", "2.", 2881
    ),
    "the members meet at the lowest count": Bug(
        lease.common_count,
        "reached_by(terms.threshold, [own, *others])",
        "min([own, *others])",
        "2.",
        1102,
    ),
    "a caller's evidence needs no signature": Bug(
        attestation.validate_evidence,
        "delivery.result.signer(log.domain)",
        "log.lease.bid.miner",
        "a lease",
        270,
    ),
    "a conviction is confirmed in the same process": Bug(
        Auditor._confirm, "afresh=True", "afresh=False", "3.", 769
    ),
    "a lease's first task is not always replayed": Bug(
        Auditor._selects, "return self._selected[number] or", "return number and", "4.", 83
    ),
    "a verifier's claim needs no proof": Bug(
        proofs.is_valid, "if not (results and", "if not (False and", "a verifier earns", 11
    ),
    "any replay is a full share": Bug(
        settlement._proved_members,
        ".tasks, tasks, coverage)",
        ".tasks, 1, coverage)",
        "a verifier",
        234,
    ),
    "a verifier does not top its sample up": Bug(
        proofs.is_owed, "is_far or len(earlier) <", "False and 0 <", "an honest verifier", 45306
    ),
    "the members do not wait for each other's proofs": Bug(
        settlement._are_checks_over,
        "(h.passed < tasks or h.is_proving)",
        "False",
        "an honest v",
        368,
    ),
    "only a verifier submits a slash": Bug(closing._convicts, "len(said) != 1", "True", "4.", 2524),
    "a poster keeps the whole advance": Bug(
        Contract._refund, "job.idle", "0", "3. nobody gains", 2
    ),
    "a doubted task is not replayed": Bug(
        verifier_lease.answer_replay, "state.insisted += (number,)", "pass", "4. a doubted", 19
    ),
    "a slash pays for the false task": Bug(
        verifier_lease.act_on, "evidence[: fault.number]", "evidence[: fault.number + 1]", "4.", 3
    ),
    "a live lease's caller is not heard": Bug(
        settlement._ask_caller, "if log.spec.traits.is_live:", "if False:", "4.", 806
    ),
    "a poster takes one verifier's word for a result": Bug(
        poster_lease._take_collected, ">= state.log.lease.terms.threshold", ">= 1", "4.", 33006
    ),
    "unpaid updates stay in the model": Bug(
        training_rounds._take_leases, "each.is_false(state.closed)", "False", "4.", 23
    ),
    "nobody but a verifier closes a lease": Bug(
        closing._is_own_turn, "return is_due and", "return False and", "a lease", 10
    ),
}


@contextmanager
def planted(bug):
    """Swap the function's code, so that the machines' tables run the bug too."""
    source, original = textwrap.dedent(inspect.getsource(bug.function)), bug.function.__code__
    assert source.count(bug.right) == 1, f"{bug.function.__name__} no longer has {bug.right!r}"
    module = compile(source.replace(bug.right, bug.wrong), original.co_filename, "exec")
    (bug.function.__code__,) = (each for each in module.co_consts if isinstance(each, CodeType))
    try:
        yield
    finally:
        bug.function.__code__ = original
