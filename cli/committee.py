"""These `network` commands show a network's verifiers, and change them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.opening import NodeFlags, open_network, takes_node, unlock
from cli.options import (
    Agreed,
    Json,
    Keystore,
    PasswordFile,
    RpcUrl,
    confirm,
    parse_address,
    parse_verifier,
)
from cli.output import emit_json, note, say, say_fields, warn
from market.base.errors import InputError
from market.base.text import printable
from node.system.home import Home

if TYPE_CHECKING:
    from market.protocol.messages import Committee
    from node.operator.committee import Change

ProposalFile = Annotated[Path, typer.Argument(metavar="FILE", help="The proposal.")]


def committee(rpc_url: RpcUrl = None, as_json: Json = False) -> None:
    """Show the verifiers of the jobs that open now."""
    from market.protocol.messages import Committee
    from node.operator.committee import open_committee

    network = open_network(rpc_url)
    if network.has_committee_on_chain:
        _show(open_committee(network).committee(), as_json)
        return
    peers = {verifier.address: verifier.peer for verifier in network.verifiers}
    members, ordered = tuple(peers), tuple(peers.values())
    _show(Committee(epoch=0, members=members, threshold=network.threshold, peers=ordered), as_json)


def propose(
    file: ProposalFile,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS=MULTIADDR", help="A new verifier, or one that has moved."),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="ADDRESS", help="A verifier that leaves.")
    ] = None,
    threshold: Annotated[
        int | None,
        typer.Option(min=1, help="How many must agree.", show_default="as now, or a majority"),
    ] = None,
    rpc_url: RpcUrl = None,
    as_json: Json = False,
) -> None:
    """Write a change of the verifiers to a file, for their operators to sign. It needs no key."""
    from node.operator.committee import Change, open_committee

    if file.exists():
        raise InputError(f"{file} exists, and is never overwritten. Name another file.")
    added = [parse_verifier(text, "--add") for text in add or ()]
    removed = [parse_address(text) for text in remove or ()]
    change = Change.propose(open_committee(open_network(rpc_url)), added, removed, threshold)
    _describe(change)
    change.proposal.write(file)
    _report(change, file, as_json)


@takes_node
def sign(node: NodeFlags, file: ProposalFile, yes: Agreed = False, as_json: Json = False) -> None:
    """Show a proposal, and add this verifier's signature to its file. It costs no gas."""
    from node.operator.committee import Change, Proposal, open_committee

    view = open_committee(node.network)
    change = Change(view.network, view.committee(), Proposal.read(file, view.network))
    change.validate()
    key = node.unlock(node.files)
    change.validate_signer(key.address)
    _describe(change)
    if not yes:
        question = f"Sign this as {key.address}? A signature cannot be taken back."
        confirm(question, "Nothing was signed.")
    change = change.signed(key)
    change.proposal.write(file)
    _report(change, file, as_json)


def submit(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="The proposal, or its signed copies.")
    ],
    rpc_url: RpcUrl = None,
    keystore: Keystore = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Make a change that a threshold of the verifiers has signed. Any wallet can pay its gas."""
    from ledger.chain.account import MarketAccount
    from node.operator.committee import Change, open_committee, read_proposals

    home, view = Home.default(), open_committee(open_network(rpc_url))
    proposal = read_proposals(files, view.network)
    account = MarketAccount.of(view, unlock(keystore or home.wallet, password_file), home.locks)
    account.flush()
    change = Change(view.network, view.committee(), proposal)
    if change.is_made:
        note("That change has been made. Nothing was sent now.")
    else:
        change.submit(account)
    _show(proposal.committee, as_json)
    if not change.is_made and set(change.present.members) - set(proposal.committee.members):
        note("A removed verifier must run until its `tensorbid node status` says that it may stop.")


def _as_json(seats: "Committee") -> dict[str, object]:
    pairs = zip(seats.members, seats.peers, strict=True)
    verifiers = [{"address": address, "peer": peer} for address, peer in pairs]
    return {"epoch": seats.epoch, "threshold": seats.threshold, "verifiers": verifiers}


def _show(seats: "Committee", as_json: bool) -> None:
    if as_json:
        emit_json(_as_json(seats))
        return
    say_fields({"changes": seats.epoch, "threshold": f"{seats.threshold} of {len(seats.members)}"})
    for address, peer in zip(seats.members, seats.peers, strict=True):
        say(f"{address}  {printable(peer)}")


def _describe(change: "Change") -> None:
    network, present, new = change.network, change.present, change.proposal.committee
    note(f"Change {new.epoch} of the verifiers of {network.market}, on chain {network.chain_id}:")
    for verb, address, peer in change.rows():
        note(f"  {verb:<6}  {address}  {printable(peer)}")
    note(
        f"{new.threshold} of {len(new.members)} must then agree, as {present.threshold} of "
        f"{len(present.members)} must now. They decide pay, slashes and every later change."
    )
    for warning in change.warnings():
        warn(warning)


def _report(change: "Change", file: Path, as_json: bool) -> None:
    if as_json:
        signing = {"signed": change.signers, "missing": change.missing}
        emit_json({"file": str(file.absolute()), **_as_json(change.proposal.committee), **signing})
    elif change.missing:
        say(f"{change.missing} more of the verifiers must run `tensorbid network sign {file}`.")
    else:
        say(f"Enough verifiers have signed. Next, run `tensorbid network submit {file}`.")
