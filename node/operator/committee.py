"""Changes a network's verifiers: a proposal, its signatures and its submission. Calls block."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from eth_account.signers.local import LocalAccount
from pydantic import Field

from ledger.chain.account import MarketAccount
from ledger.chain.contracts import MarketView
from market.base.errors import InputError, PeerError
from market.base.files import write_file
from market.base.record import Record
from market.protocol.messages import MAX_COMMITTEE, Committee
from market.protocol.signing import Address, Signature, Signed, sign
from market.settings.network import Network, Verifier
from node.net.places import Place, Scope, scope_of, split_peer
from node.operator.deploy import LEAST_VERIFIERS, make_verifier

_MOST_BYTES = 64 << 10
_AGAIN = "Make a new one with `tensorbid network propose`."


class Proposal(Record):
    """Operators pass this file among themselves, so nothing in it is believed unchecked."""

    version: Literal[1] = 1
    chain_id: int
    market: Address
    committee: Committee
    signatures: Annotated[dict[Address, Signature], Field(max_length=MAX_COMMITTEE)] = {}

    @classmethod
    def read(cls, path: Path, network: Network) -> Self:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
        try:
            proposal = cls.decode(data.removeprefix(b"\xef\xbb\xbf"))
        except PeerError as error:
            raise InputError(f"{path} is not a proposal ({error}). Copy it again.") from None
        if (proposal.chain_id, proposal.market) != (network.chain_id, network.market):
            raise InputError(
                f"{path} is for the market {proposal.market} on chain {proposal.chain_id}, and "
                "network.toml is another's. Use that network's file."
            )
        for signer, signature in proposal.signatures.items():
            signed = Signed[Committee](message=proposal.committee, signature=signature)
            if not signed.is_from(signer, network.domain):
                raise InputError(f"{path} was changed after {signer} signed it. {_AGAIN}")
        return proposal

    def write(self, path: Path) -> None:
        write_file(path, self.model_dump_json(indent=2).encode() + b"\n")


def read_proposals(paths: Sequence[Path], network: Network) -> Proposal:
    """Read copies of one proposal, and return it with all of their signatures."""
    first, *copies = (Proposal.read(path, network) for path in paths)
    signatures = dict(first.signatures)
    for path, copy in zip(paths[1:], copies, strict=True):
        if copy.committee != first.committee:
            raise InputError(f"{paths[0]} and {path} propose different changes. Give only one.")
        signatures |= copy.signatures
    return first.model_copy(update={"signatures": signatures})


def open_committee(network: Network) -> MarketView:
    """Return a view of a market that holds its verifiers."""
    if not network.has_chain:
        raise InputError(
            "This network has no chain, so its verifiers are those in network.toml. To change "
            "them, edit that file on every machine."
        )
    network.validate_current()
    view = MarketView(network)
    view.validate_deployment()
    return view


@dataclass(frozen=True)
class Change:
    network: Network
    present: Committee
    proposal: Proposal

    @classmethod
    def propose(
        cls,
        view: MarketView,
        added: Sequence[Verifier],
        removed: Collection[str],
        threshold: int | None,
    ) -> Self:
        """Draft a change. Adding a present member gives it another peer."""
        network, present = view.network, view.committee()
        peers = _peers(present)
        for address in removed:
            if address not in present.members:
                raise InputError(f"{address} is not a verifier. See `tensorbid network committee`.")
            peers.pop(address, None)
        named = [*set(removed), *(each.address for each in added)]
        if twice := [address for address in named if named.count(address) > 1]:
            raise InputError(f"{twice[0]} is named twice. To move a verifier, give --add alone.")
        peers |= {each.address: each.peer for each in added}
        members = tuple(sorted(peers, key=str.lower))
        if threshold is None:
            is_same_size = len(members) == len(present.members)
            threshold = present.threshold if is_same_size else len(members) // 2 + 1
        _validate_size(len(members), threshold)
        ordered = tuple(peers[member] for member in members)
        new = Committee(
            epoch=present.epoch + 1, members=members, threshold=threshold, peers=ordered
        )
        proposal = Proposal(chain_id=network.chain_id, market=network.market, committee=new)
        (change := cls(network, present, proposal)).validate()
        return change

    @property
    def is_made(self) -> bool:
        return self.present == self.proposal.committee

    @property
    def signers(self) -> list[str]:
        return [member for member in self.present.members if member in self.proposal.signatures]

    @property
    def missing(self) -> int:
        """Return how many more of the present verifiers must sign."""
        return max(0, self.present.threshold - len(self.signers))

    def validate(self) -> None:
        """Refuse what the contract would refuse, and what would cut the nodes off."""
        network, present, new = self.network, self.present, self.proposal.committee
        if self.is_made:
            raise InputError("That change has been made. See `tensorbid network committee`.")
        if new.epoch != present.epoch + 1:
            raise InputError(f"The verifiers have changed since that was proposed. {_AGAIN}")
        _validate_size(len(new.members), new.threshold)
        is_ordered = list(new.members) == sorted(set(new.members), key=str.lower)
        if not is_ordered or len(new.peers) != len(new.members):
            raise InputError(f"The proposal's members or peers are out of order. {_AGAIN}")
        if (_peers(new), new.threshold) == (_peers(present), present.threshold):
            raise InputError("That changes nothing. Give --add, --remove or --threshold.")
        nearest = max(Scope.MACHINE, min(map(_scope, (*present.peers, *network.bootstrap))))
        if network.members or network.mdns:
            nearest = min(nearest, Scope.LAN)
        for address, peer in _peers(new).items():
            if address in (network.market, network.token):
                raise InputError(f"{address} is one of the network's contracts, and cannot sign.")
            if make_verifier(address, peer).peer != peer:
                raise InputError(f"The peer of {address} has spaces around it. {_AGAIN}")
            if _scope(peer) < nearest:
                raise InputError(
                    f"Other machines cannot dial {peer}. Give an address at which the whole "
                    "network reaches that verifier, or its peer id alone."
                )
        if len({split_peer(peer)[1] for peer in new.peers}) < len(new.peers):
            raise InputError("Two verifiers have one peer id. Each has the one of its own key.")
        if not (network.bootstrap or network.mdns or any("/" in peer for peer in new.peers)):
            raise InputError("No verifier would have an address to join at. Give one a multiaddr.")

    def rows(self) -> list[tuple[str, str, str]]:
        """Return what becomes of each present or new verifier, with its address and its peer."""
        before, after = _peers(self.present), _peers(self.proposal.committee)
        rows = [("remove", each, peer) for each, peer in before.items() if each not in after]
        for each, peer in after.items():
            verb = "add" if each not in before else "keep" if before[each] == peer else "move"
            rows.append((verb, each, peer))
        return sorted(rows)

    def warnings(self) -> list[str]:
        present, new, found = self.present, self.proposal.committee, []
        if len(set(present.members) & set(new.members)) < present.threshold:
            found.append(
                "Too few verifiers stay for the jobs that are open now to hire again. Their "
                "leases still settle."
            )
        if len(new.members) < LEAST_VERIFIERS:
            found.append(
                f"With fewer than {LEAST_VERIFIERS} verifiers, one lost key stops the network, "
                "and nobody can replace it."
            )
        return found

    def validate_signer(self, address: str) -> None:
        if address not in self.present.members:
            raise InputError(
                f"{address} is not a present verifier, so its signature does not count. Name a "
                "verifier's node with --config."
            )

    def signed(self, key: LocalAccount) -> "Change":
        signature = sign(self.proposal.committee, key, self.network.domain).signature
        signatures = self.proposal.signatures | {key.address: signature}
        kept = {each: signatures[each] for each in self.present.members if each in signatures}
        return Change(
            self.network, self.present, self.proposal.model_copy(update={"signatures": kept})
        )

    def submit(self, account: MarketAccount) -> None:
        self.validate()
        if self.missing:
            raise InputError(
                f"{len(self.signers)} of the verifiers signed, and {self.present.threshold} must. "
                "Have more run `tensorbid network sign`, and name all of their files."
            )
        signatures = [self.proposal.signatures.get(each, "0x") for each in self.present.members]
        account.change_committee(self.proposal.committee, signatures)


def _peers(committee: Committee) -> dict[str, str]:
    return dict(zip(committee.members, committee.peers, strict=True))


def _scope(peer: str) -> Scope:
    places = filter(None, map(Place.parse, split_peer(peer)[0]))
    return min((scope_of(each.host) for each in places if not each.is_name), default=Scope.WORLD)


def _validate_size(size: int, threshold: int) -> None:
    if not 1 <= size <= MAX_COMMITTEE:
        raise InputError(f"That leaves {size} verifiers. A network has from 1 to {MAX_COMMITTEE}.")
    if not size < 2 * threshold <= 2 * size:
        raise InputError(
            f"The threshold must be a strict majority of the {size} verifiers. Give --threshold "
            f"{size // 2 + 1}."
        )
