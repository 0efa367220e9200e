"""Runs the whole market once: it trains, catches a cheat, settles, claims and checks the money."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ledger.books import PaymentKind
from ledger.keys import load_key
from market.base.errors import TensorbidError
from market.settings.jobfile import JobFile
from market.settings.network import Network
from market.settings.reading import load_settings
from node.net.places import LOOPBACK
from node.operator.config import NodeFiles
from node.operator.connecting import connect_node
from node.operator.rewards import claim_rewards
from node.poster.job import run_job
from node.poster.output.verify import verify_output
from node.poster.records.folder import JobState
from node.poster.records.summary import Summary, total
from node.poster.submit.draft import draft_job, file_job
from node.runtime.connection import Connection
from node.system.home import Home
from node.testnet.genesis import TIMING, Size
from node.testnet.testnet import NodeView, Testnet

log = logging.getLogger(__name__)

JOB_FILE = Path(__file__).parent / "digits" / "job.toml"
_SIZE = Size(miners=3, verifiers=1, cheaters=1)
_TIMING = TIMING.model_copy(update={"auction": 2, "task": 60, "bids": 60})
"""The waits are long, so that every miner gets work even on a slow machine."""


@dataclass(frozen=True)
class DemoResult:
    network: Network
    summary: Summary
    findings: tuple[str, ...]
    """These statements were checked after the job, and are true."""


def run_demo(home: Home, show: Callable[[Network, Summary], None]) -> DemoResult:
    """Run the demo on a temporary testnet, apart from any in `home`, and save the model there."""
    with ExitStack() as stack:
        scratch = Home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorbid-"))))
        testnet = Testnet(scratch, tools=home)
        stack.callback(testnet.down)
        log.info("Starting a chain, a verifier, three honest miners and a cheat.")
        with testnet.starting(_SIZE, _TIMING):
            draft = stack.enter_context(draft_job(scratch, load_settings(JOB_FILE, JobFile)))
        network = testnet.network
        poster = Connection.open(scratch, network, load_key(scratch.wallet), scratch.poster_data)
        funds = poster.view.balance(poster.key.address)
        folder = file_job(scratch, draft, poster, "digits", lambda job: home.demo / job[:10])
        summary = run_job(folder, poster, LOOPBACK, lambda each: show(network, each))
        if summary.state is not JobState.DONE:
            raise TensorbidError(summary.error or "The demo was cancelled.")
        log.info("Claiming the rewards.")
        nodes = testnet.view().nodes
        for node in nodes:
            claim_rewards(connect_node(scratch, NodeFiles.load(Path(node.config))), node.wallet)
        return DemoResult(network, summary, _check_outcome(poster, summary, nodes, funds))


def _check_outcome(
    poster: Connection, summary: Summary, nodes: tuple[NodeView, ...], funds: int
) -> tuple[str, ...]:
    """Check the summary against the token's balances, the books and the signed record."""
    view, show = poster.view, poster.network.show
    poster.books.follow(view)
    payments = poster.books.payments()
    came_in = total(payments, PaymentKind.STAKE, PaymentKind.ESCROW)
    went_out = total(
        payments, PaymentKind.UNSTAKE, PaymentKind.CLAIM, PaymentKind.BURN, PaymentKind.SURPLUS
    )
    stakes = sum(view.stake_of(node.address).free for node in nodes)
    cheats = {node.address for node in nodes if node.cheats}
    slashed = {miner.address for miner in summary.miners if miner.slashed}
    authors = verify_output(Path(str(summary.model)).parent).updates
    honest = [miner for miner in summary.miners if miner.address not in cheats]
    findings = {
        "A replay caught the cheat, and its bond was slashed on chain.": slashed == cheats,
        "The model is the merge of signed updates, and none is the cheat's.": (
            not cheats & authors.keys()
        ),
        "Each honest miner's wallet holds what it earned.": len(honest) == _SIZE.miners
        and all(view.balance(miner.wallet) == miner.earned > 0 for miner in honest),
        f"The poster has {show(summary.refunded)} back.": (
            view.balance(poster.key.address) == funds - summary.budget + summary.refunded
        ),
        "The books balance to the base unit, and the contract holds only free stakes.": (
            summary.budget + summary.compensation == summary.paid + summary.fees + summary.refunded
            and view.balance(poster.network.market) == came_in - went_out == stakes
        ),
    }
    for finding, holds in findings.items():
        if not holds:
            raise TensorbidError(f"The demo expected this, and it is not so: {finding}")
    return tuple(findings)
