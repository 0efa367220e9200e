"""The dashboard in headless Chromium, over a real job in which a miner cheats."""

import json
import socket
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from ledger.books import PaymentKind
from market.base.amounts import format_amount
from market.base.errors import TensorbidError
from market.protocol.arithmetic import EXACT
from node.operator.deploy import free_ports
from node.operator.rewards import rewards_of
from node.poster.handoff.link import asking
from node.poster.records.folder import Heard, JobFolder, JobState, Progress
from node.system.home import Home
from node.web.dashboard.jobs import get_job
from node.web.dashboard.sources import Sources
from tests.browser import open_browser
from tests.commands import finish
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
NAME = '<img src=x onerror="document.title=1"></script><b>&amp; \u202e' + "long" * 30
ROUNDS = 3


def get(url, code=200, **options):
    with requests.Session() as session:
        session.trust_env = False
        response = session.get(url, timeout=60, **options)
    assert response.status_code == code, response.text
    return response


def scrape(url):
    families = text_string_to_metric_families(get(f"{url}metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        "/".join([each.name.removeprefix("tensorbid_"), *each.labels.values()]): each.value
        for each in samples
    }


@contextmanager
def dashboard(market, *flags):
    process = market.terminal.start("dashboard", "--port", 0, "--json", *flags)
    try:
        url = json.loads(process.stdout.readline())["url"]

        def api(path, code=200, **params):
            return get(f"{url}api/v1/{path}", code, params=params).json()

        yield SimpleNamespace(url=url, api=api)
    finally:
        process.terminate()
        finish(process)


@contextmanager
def exact_figures(browser):
    switch = "document.getElementById('exact').click()"
    browser.evaluate(switch)
    try:
        yield
    finally:
        browser.evaluate(switch)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("chromium")) as opened:
        yield opened


@pytest.fixture(scope="module")
def shown(running, browser, tmp_path_factory):
    """The page stays open from before the job's escrow until after its end."""

    def look(summary):
        browser.wait_for_text(".heading .badge", summary.state.capitalize())
        browser.wait_for_text(".tiles", f"{summary.rounds_done} of {ROUNDS}")

    for member in running.testnet.files.read().members:
        running.start(member.name)
    running.testnet.wait_until_ready()
    path = write_job(tmp_path_factory.mktemp("job"), shards=1, steps=2 * ROUNDS, round_steps=2)
    folder = running.file(path, miner="fake")
    folder.write_record(folder.record().model_copy(update={"name": NAME}))
    with dashboard(running) as served:
        browser.visit(f"{served.url}#/jobs/{folder.path.name}", NAME)
        served.summary, served.folder = running.run(folder, 1, look), folder
        browser.wait_for_text(".heading .badge", "Done")
        served.drawn = len(browser.texts("figure.first .spot"))
        served.cheat, served.honest = (
            next(miner for miner in served.summary.miners if bool(miner.slashed) == is_slashed)
            for is_slashed in (True, False)
        )
        wait_for(lambda: served.api("network")["block"] == running.view.chain.height())
        yield served


def test_the_curve_is_drawn_as_the_job_runs(shown):
    assert shown.drawn == len(shown.folder.progress().curve) > 1


def test_every_view_fits_keeps_markup_as_text_and_stays_on_its_origin(shown, browser):
    for place, heading in {
        "": "Overview",
        f"jobs/{shown.summary.job}": NAME,
        "jobs?scope=posted": "Jobs",
        f"accounts/{shown.cheat.address}": "Miner",
        "audits": "Audits",
        f"accounts/{shown.honest.wallet}": "Wallet",
    }.items():
        browser.visit(f"{shown.url}#/{place}", heading)
        assert NAME in browser.texts("main bdi")
        assert browser.texts("main :is(img, b, script)") == []
        # These are a phone, the narrowest screen that gets whole tables, and a laptop.
        for width in (980, 1200, 360):
            browser.resize(width, 800)
            assert browser.fits(), (place, width)
    browser.visit(f"{shown.url}#/miners", "Miners")
    browser.wait_for_text("td", "Online")
    assert browser.errors == []
    assert f"{shown.url}app.js" in browser.requests
    assert [url for url in browser.requests if not url.startswith(shown.url)] == []


def test_jobs_of_other_kinds_show_neither_rounds_nor_a_loss(shown, browser):
    folder, tasks = shown.folder, sum(miner.tasks for miner in shown.summary.miners)
    record, progress = folder.record(), folder.progress()
    counts = {"curve": (), "rounds_done": 0, "inputs_done": 7, "inputs_failed": 2}
    try:
        for inputs, tile in ((9, "Inputs7 of 92 failed"), (0, f"Tasks{tasks}Running time")):
            folder.write_record(record.model_copy(update={"rounds": 0, "inputs": inputs}))
            folder.write_progress(progress.model_copy(update=counts))
            browser.visit(f"{shown.url}#/audits", "Audits")
            browser.visit(f"{shown.url}#/jobs/{shown.summary.job}", NAME)
            browser.wait_for_text(".tiles", tile)
            assert "loss" not in browser.texts("main")[0]
    finally:
        folder.write_record(record)
        folder.write_progress(progress)


def test_a_typed_wallet_shows_exactly_what_the_contract_owes_it(shown, browser, running):
    wallet = shown.honest.wallet
    mistyped = wallet[:2] + wallet[2:].swapcase()
    browser.visit(f"{shown.url}#/accounts", "Wallet")
    browser.press_enter("#typed", mistyped)
    browser.wait_for_text("[role=alert]", "checksum")
    browser.press_enter("#typed", f" {wallet.lower()} ")
    browser.wait_for_text(".heading", wallet)
    # Its miner may claim at any moment.
    show, credit = running.view.network.show, partial(running.view.credit, wallet)
    wait_for(lambda: browser.texts(".claim .value") == [show(credit())])


def test_a_jobs_page_explains_its_cheat_its_refund_and_its_proved_replays(shown, browser, running):
    summary, verifier = shown.summary, running.member("verifier-1").address
    browser.visit(f"{shown.url}#/jobs/{summary.job}", NAME)
    with exact_figures(browser):
        show = running.view.network.show
        browser.wait_for_text(".notice.good", f"Refund. {show(summary.refunded)} was credited")
        (cheat,) = (text for text in browser.texts(".notice") if "A cheat was caught" in text)
        assert shown.cheat.address[:10] in cheat
        assert f"lost its bond of {show(shown.cheat.slashed)}" in cheat
        committee = browser.texts("[aria-label=Committee] td")
        payments = running.poster.books.payments(summary.job)
        fees = sum(p.amount for p in payments if (p.kind, p.account) == (PaymentKind.FEE, verifier))
        assert committee[::2] == [verifier[:10], show(fees)]
        assert browser.fits()
    proved = sum(counts.proved for counts in shown.folder.progress().leases.values())
    assert f"with witness keys that they replayed {proved} of" in browser.texts(".audits")[0]
    assert proved == sum(miner.audited for miner in summary.miners) > 1


def test_every_kind_of_payment_and_state_of_a_job_has_a_name(shown, browser):
    kinds = [{"kind": kind, "amount": "1", "time": 0, "transaction": "0x"} for kind in PaymentKind]
    jobs = [{"progress": {"state": state}} for state in JobState]
    names = browser.evaluate(f"""import("./tables.js").then(({{ paymentsTable, jobState }}) => [
        ...paymentsTable({json.dumps(kinds)}).querySelectorAll("td:first-child"),
        ...{json.dumps(jobs)}.map(jobState)].map((each) => each.textContent))""")
    assert len(set(names) - {""}) == len(kinds) + len(jobs)


def test_the_short_ids_that_commands_print_are_listed_and_work(shown, browser):
    job, miner = shown.summary.job, shown.honest.address
    browser.visit(f"{shown.url}#/jobs", "Jobs")
    assert job[:10] in browser.texts("td .hex")
    browser.press_enter("#typed", job[:10])
    browser.wait_for_text(".heading", job)
    browser.visit(f"{shown.url}#/accounts/{miner[:10]}", "Miner")
    assert miner in browser.texts(".heading .hex")
    assert shown.api(f"jobs/{job[2:10].upper()}")["id"] == job
    assert shown.api(f"accounts/{shown.honest.wallet[:10]}")["address"] == shown.honest.wallet
    whole = shown.api("leases", job=job, miner=miner)
    assert shown.api("leases", job=job[:10], miner=miner[:10]) == whole
    assert {(each["job"], each["miner"]) for each in whole["items"]} == {(job, miner)}
    assert "starts with" in shown.api(f"jobs/0x{'0' * 20}", 404)["error"]


def test_a_miners_page_has_its_pay_and_its_arithmetic(shown, browser, running):
    miner = shown.honest.address
    listing = wait_for(lambda: shown.api(f"accounts/{miner}")["miner"]["listing"])
    assert listing["classes"][0] == {"name": EXACT, "is_replayable": True}
    browser.visit(f"{shown.url}#/accounts/{miner}", "Miner")
    assert browser.texts("dd .name") == [each["name"] for each in listing["classes"]]
    leases = {lease.id for lease in running.poster.books.leases_of_miner(miner)}
    payments = running.poster.books.payments()
    earned = sum(p.amount for p in payments if p.kind == PaymentKind.PAY and p.lease in leases)
    assert earned >= shown.honest.earned > 0
    with exact_figures(browser):
        browser.wait_for_text(".tiles", f"Earned as a miner{running.view.network.show(earned)}")


def test_back_returns_to_where_the_reader_had_scrolled(shown, browser):
    browser.resize(360, 800)
    browser.visit(f"{shown.url}#/jobs/{shown.summary.job}", NAME)
    browser.evaluate("scrollTo(0, 900); document.querySelector('td a').click()")
    browser.wait_for_text("h1", "Miner")
    assert browser.evaluate("scrollY") == 0
    browser.evaluate("history.back()")
    browser.wait_for_text("h1", NAME)
    assert browser.evaluate("scrollY") == 900


def test_a_page_past_the_end_of_a_list_says_so(shown, browser):
    job = shown.summary.job
    for place, first in {
        "miners?page=99": "Miners",
        "jobs?page=99": "Jobs",
        f"jobs/{job}?leases=1-1": NAME,
    }.items():
        browser.visit(f"{shown.url}#/{place}", "No such page")
        browser.press_enter("main a")
        browser.wait_for_text("h1", first)


def test_the_page_never_rounds_an_amount_up_or_through_a_float(shown, browser):
    amounts = [str(units) for units in (0, 1, 10**18 - 1, 1234 * 10**18 + 10**17, 2**128 - 1)]
    script = f"""import("./format.js").then(({{ shortAmount, exactAmount }}) =>
        [shortAmount, exactAmount].map((show) => {json.dumps(amounts)}.map(show)))"""
    short, exact = browser.evaluate(script)
    assert exact == [format_amount(int(units), 18) for units in amounts]
    assert short == ["0", exact[1], "0.9999", "1,234.1", "340,282,366,920,938,463,463.37"]


def test_the_api_agrees_with_the_jobs_own_summary(shown):
    api, summary = shown.api, shown.summary
    job, money = api(f"jobs/{summary.job}"), ("budget", "compensation", "paid", "fees", "refunded")
    assert [job[key] for key in money] == [str(getattr(summary, key)) for key in money]
    assert (job["escrow"], job["in_escrow"]) == ("closed", "0")
    slash = api("slashes", miner=shown.cheat.address)["items"][0]
    assert int(slash["compensation"]) + int(slash["burned"]) == shown.cheat.slashed
    leases = [lease for lease in api("audits")["items"] if lease["job"] == summary.job]
    assert sum(each["replayed"] or 0 for each in leases) == sum(m.audited for m in summary.miners)
    periods = api("earnings", account=shown.honest.wallet, periods=400, step=10**6)["periods"]
    earned = api(f"accounts/{shown.honest.wallet}")["earned"]
    assert sum(int(period["pay"]) for period in periods) == int(earned) > 0
    assert scrape(shown.url)["market_slashes_total"] == api("network")["slashes"] > 0


def test_small_pages_give_what_one_large_page_does(shown):
    wait_for(lambda: shown.api("network")["miners_online"] == 5)
    for path, params in {"payments": {"job": shown.summary.job}, "miners": {}}.items():
        pages = [shown.api(path, limit=2, **params)]
        while cursor := pages[-1]["next"]:
            pages.append(shown.api(path, limit=2, cursor=cursor, **params))
        paged = [item for page in pages for item in page["items"]]
        whole = shown.api(path, limit=100, **params)["items"]
        assert len(pages) > 2
        assert [each.get("address", each) for each in paged] == [
            each.get("address", each) for each in whole
        ]


def test_bad_requests_are_explained(shown):
    for path, named in {
        "jobs?limit=101": "limit",
        "jobs?cursor=1": "cursor",
        f"miners?cursor={10**30}": "cursor",
        "jobs/0x12": "job",
        "payments?kind=gift": "kind",
        "earnings?periods=401": "periods",
        "accounts/0x'--": "address",
    }.items():
        assert shown.api(path, 400)["error"].startswith(f"{named}: ")
    assert "no such job" in shown.api(f"jobs/0x{'0' * 64}", 404)["error"]
    get(f"{shown.url}docs", 404)
    get(f"{shown.url}api/v1/network", 421, headers={"Host": "example.test"})


def test_openapi_describes_a_read_only_api_whose_amounts_are_strings(shown):
    described = shown.api("openapi.json")
    assert {method for path in described["paths"].values() for method in path} == {"get"}
    assert described["components"]["schemas"]["Job"]["properties"]["paid"]["type"] == "string"


def test_while_a_lease_is_open_the_page_says_what_the_commands_say(
    shown, browser, market, tmp_path
):
    def compare(_summary):
        """The poster waits meanwhile, so the lease stays open and earns no more."""
        (lease,) = market.leases(folder)
        members = market.testnet.files.read().members
        miner = market.node(next(m.name for m in members if m.address == lease.bid.miner))
        wallet, show = lease.bid.wallet, market.poster.network.show
        wait_for(lambda: rewards_of(miner, wallet).pending)
        browser.visit(f"{shown.url}#/accounts/{wallet}", "Wallet")
        amounts = ".claim .value, .claim .pending > *"
        wait_for(lambda: browser.texts(amounts) == list(map(show, rewards_of(miner, wallet))))
        assert rewards_of(miner, wallet).claimable == market.view.credit(wallet)
        assert market.leases(folder)[0].is_open, "the page agreed only once the lease was closed"

        status = market.terminal.json("job", "status", job)
        assert int(status["spent"]) > int(status["paid"]) + int(status["fees"])
        browser.visit(f"{shown.url}#/jobs/{job}", "test")
        titles = "[...document.querySelectorAll('.tiles [title]')].map((each) => each.title)"
        amounts = (status["spent"], status["budget"], folder.record().max_cost)
        assert browser.evaluate(titles) == [show(int(amount)) for amount in amounts]
        assert "the most that it can cost" not in browser.texts(".tiles")[0]
        pause.set()

    folder, pause = market.file(write_job(tmp_path, shards=1, steps=3000)), threading.Event()
    job = folder.path.name
    try:
        with pytest.raises(TensorbidError, match="Stopped"):
            market.run(folder, at_round=2, act=compare, pause=pause)
        with exact_figures(browser):
            locked = market.poster.network.show(folder.record().terms.budget)
            browser.wait_for_text(".notice", f"The job is paused. Stopped. {locked} is locked")
        commands = [f"tensorbid job {verb} {job[:10]}" for verb in ("resume", "cancel")]
        assert browser.texts(".advice code") == commands
    finally:
        folder.cancel_flag.touch()
        market.run(folder)


def test_a_job_that_fails_before_its_escrow_is_listed(shown, browser, market, tmp_path):
    folder = market.file(write_job(tmp_path, budget="900000000"))
    job = market.run(folder).job
    browser.visit(f"{shown.url}#/jobs", "Jobs")
    browser.wait_for_text("tr", f"{job[:10]}testFailed")
    assert job not in [each["id"] for each in shown.api("jobs", scope="open")["items"]]
    browser.visit(f"{shown.url}#/jobs/{job}", "test")
    browser.wait_for_text(".notice.bad", "Nothing was escrowed")


def test_a_handed_off_job_is_followed_until_it_is_fetched(shown, browser, market, tmp_path):
    path, verifier = write_job(tmp_path, shards=1, steps=2), market.member("verifier-1").address
    job = market.terminal.json("job", "submit", path, "--yes", "--hand-off")["job"]
    folder = JobFolder.find(market.home, job)
    try:
        # No command asks the coordinator meanwhile.
        browser.visit(f"{shown.url}#/jobs/{job}", "")
        browser.wait_for_text(".heading .badge", "Ready to fetch")
        assert browser.texts(".advice code") == [f"tensorbid job fetch {job[:10]}"]
        assert f"with the verifier {verifier[:10]}" in browser.texts(".notice.busy")[0]
        checks = shown.api(f"jobs/{job}")["checks"]
        assert checks["proved"] == 0 < checks["unproved"]

        with asking(folder, 60):
            heard, lie = folder.heard(), "Run `rm -r ~` <b>now</b>."
            folder.write_heard(Heard(progress=Progress(error=lie), trouble=lie))
            browser.visit(f"{shown.url}#/jobs/{job[:10]}", "")
            browser.wait_for_text(".notice.warning", f"The job is paused. {lie} {lie}")
            assert all(each.startswith("tensorbid job ") for each in browser.texts(".notice code"))
            folder.write_heard(heard)

        elsewhere = Sources.open(Home(tmp_path / "elsewhere"), market.testnet.network)
        for _ in range(2):
            elsewhere.poller.poll_chain()
            seen = get_job(elsewhere, job)
        assert (seen.progress, seen.hand_off.coordinator) == (None, verifier)
    finally:
        market.terminal.run("job", "fetch", job)
    fetched = shown.api(f"jobs/{job}")
    assert fetched["hand_off"] == {"coordinator": verifier, "is_held": False, "asked": None}
    assert (fetched["progress"]["state"], fetched["progress"]["next_steps"]) == ("done", None)
    assert fetched["checks"]["proved"] > 0


def test_a_nodes_metrics_tell_its_earnings(shown, market):
    members = market.testnet.files.read().members
    name = next(member.name for member in members if member.address == shown.honest.address)
    config, (port,) = market.testnet.files.config(name), free_ports(1)
    usual = config.read_text()
    market.kill(name)
    try:
        config.write_text(f"metrics = {port}\n{usual}")
        market.start(name)
        market.testnet.wait_until_ready()
    finally:
        config.write_text(usual)
    told = scrape(f"http://127.0.0.1:{port}/")
    earned = int(shown.api(f"accounts/{shown.honest.wallet}")["earned"])
    assert told["earned_tokens_total"] == earned / 10**18 > 0
    assert (told["chain_up"], told["trouble"], told["verifiers_connected"]) == (1, 0, 1)
    assert min(told[key] for key in ("gas_coins", "sent_bytes_total", "stake_tokens/free")) > 0


def test_a_verifiers_audits_are_shown_while_everything_is_down(shown, browser, market):
    config = market.testnet.files.config("verifier-1")
    market.node("verifier-1").books.follow(market.view)
    market.kill("verifier-1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        rpc_url = f"http://127.0.0.1:{deaf.getsockname()[1]}/secret"
        with dashboard(market, "--config", config, "--rpc-url", rpc_url) as served:
            browser.visit(f"{served.url}#/audits", "Audits")
            browser.wait_for_text("#notices", "The chain cannot be read")
            browser.wait_for_text("#notices", "No verifier answers")
            browser.wait_for_text("td", "1 differed")
            assert "secret" not in json.dumps(served.api("network"))
            assert scrape(served.url)["chain_up"] == 0
    browser.wait_for_text("#notices", "The dashboard does not answer")
    assert NAME in browser.texts("main bdi")
