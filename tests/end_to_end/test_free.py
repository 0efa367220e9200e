"""A job that pays nobody, on a chain."""

import sys
from contextlib import contextmanager

import pytest

from ledger.keys import new_key, stated_address
from market.protocol.lease import LeaseState
from market.settings.request import Request
from node.net.places import LOOPBACK
from node.operator.config import init_node
from node.operator.survey import survey
from node.poster.job import run_job
from node.poster.output.verify import verify_output
from node.poster.submit.draft import draft_job, file_job
from node.runtime.connection import Connection
from node.system.home import HOME_VARIABLE
from node.system.processes import start_process, stop_processes
from tests.commands import ROOT
from tests.markets import write_job
from tests.parties import WALLET
from tests.scripted import TURN
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
ROUNDS = TURN + 2


@contextmanager
def free_miner(market, config, *command):
    """It has no tokens, no stake and no gas."""
    files = init_node(config, {"wallet": WALLET, "min_rate": "0"})
    home = {HOME_VARIABLE: str(market.home.root)}
    log = config.with_suffix(".log")
    process = start_process([sys.executable, "-P", *command, str(config)], log, home)
    try:
        yield stated_address(files.keystore)
    finally:
        stop_processes([process])
    assert "Traceback" not in log.read_text()


def test_a_poster_with_no_tokens_gets_a_clean_model_from_miners_with_no_stake(market, tmp_path):
    def unstaked():
        online = survey(network, market.home).resources
        return {each.listing.message.miner for each in online if not each.stake}

    home, network, key = market.home, market.poster.network, new_key()
    market.view.chain.ask("anvil_setBalance", key.address, hex(10**18))
    poster = Connection.open(home, network, key, tmp_path / "poster")
    job = Request.load(write_job(tmp_path, budget="0", steps=ROUNDS, coverage=1)).job
    with (
        free_miner(market, tmp_path / "a.toml", "-m", "cli", "node", "run", "--config") as honest,
        free_miner(market, tmp_path / "b.toml", str(ROOT / "tests" / "scripted.py")) as cheat,
    ):
        with draft_job(home, job) as draft:
            folder = file_job(home, draft, poster, "free", lambda _: tmp_path / "out")
        (folder.path / "miner").write_text("late")
        wait_for(lambda: unstaked() == {honest, cheat})
        summary = run_job(folder, poster, LOOPBACK, lambda _: None)

    assert (summary.state, summary.budget, summary.paid, summary.fees) == ("done", 0, 0, 0)
    (caught,) = (lease for lease in market.leases(folder) if lease.bid.miner == cheat)
    assert (caught.state, caught.sound, caught.bid.bond) == (LeaseState.SLASHED, TURN, 0)
    assert verify_output(tmp_path / "out").updates == {cheat: TURN, honest: 2 * ROUNDS - TURN}
