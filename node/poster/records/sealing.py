"""An output folder's record holds the job and its miners' signed results, sealed by the poster."""

from typing import Any, Generic, Literal, TypeVar

from eth_account.signers.local import LocalAccount

from market.base.blobs import digest_of
from market.base.errors import PeerError
from market.base.record import Digest, Record
from market.protocol.lease import Delivery
from market.protocol.messages import Seal, Terms
from market.protocol.signing import Address, Domain, Signed, sign
from market.protocol.spec import Spec
from node.poster.records.folder import JobRecord


class JobHistory(Record):
    """Each kind of job adds its results in a subclass."""

    version: Literal[1, 2] = 2
    chain_id: int
    market: Address
    terms: Terms
    spec: Spec

    @staticmethod
    def fields_of(record: JobRecord) -> dict[str, Any]:
        network = record.network
        place = {"chain_id": network.chain_id, "market": network.market}
        return place | {"terms": record.terms, "spec": record.spec}

    @property
    def domain(self) -> Domain:
        return Domain(self.chain_id, self.market)

    @property
    def job(self) -> Digest:
        return self.terms.digest(self.domain)

    def signer_of(self, delivery: Delivery) -> str:
        """Return the miner, after checking that its result answers a task the poster assigned."""
        order, domain = delivery.order, self.domain
        assignment = order.assignment.signed_by(self.terms.poster, domain)
        is_assigned = assignment.task == digest_of(order.task.encode())
        if not is_assigned or delivery.result.message.assignment != assignment.digest(domain):
            raise PeerError("a result is for another task")
        return delivery.result.signer(domain)


H = TypeVar("H", bound=JobHistory)


class Sealed(Record, Generic[H]):
    history: H
    seal: Signed[Seal]

    def opened(self) -> H:
        """Return the history, after checking the poster's signature on it."""
        history = self.history
        seal = self.seal.signed_by(history.terms.poster, history.domain)
        if seal != _seal_of(history) or history.terms.spec != history.spec.digest:
            raise PeerError("the poster's signature is for another record")
        return history


def seal_history(history: JobHistory, key: LocalAccount) -> bytes:
    sealed: Any = Sealed.__class_getitem__(type(history))
    signed = sign(_seal_of(history), key, history.domain)
    return bytes(sealed(history=history, seal=signed).encode())


def _seal_of(history: JobHistory) -> Seal:
    return Seal(job=history.job, record=digest_of(history.encode()))
