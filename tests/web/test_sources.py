"""These tests check what the dashboard makes of a home's files, with no chain and no peer."""

import pytest
import tomli_w
import trio

from ledger.books import PaymentKind
from ledger.books.payments import Payment, append_payments
from ledger.books.tables import JobRow
from market.base.errors import InputError
from node.poster.records.folder import Heard, JobFolder, JobRecord, JobState, Progress, Stop
from node.system.home import Home
from node.web.dashboard import sources as module
from node.web.dashboard.jobs import list_jobs
from node.web.dashboard.paging import Paging
from node.web.dashboard.short_ids import find_job
from tests.parties import NETWORK, POSTER, make_spec, make_terms, named


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def write_network(home, network):
    home.network.write_text(tomli_w.dumps(network.model_dump(mode="json", exclude_none=True)))


def post(home, job, created=0):
    folder, stated = JobFolder(home.jobs / job), {"terms": make_terms(), "spec": make_spec()}
    record = JobRecord(
        id=job, name="", created=created, network=NETWORK, max_cost=1, out="", **stated
    )
    folder.write_record(record)
    return folder


def escrow(sources, job, time=0):
    with sources.books.database.writing() as session:
        session.add(JobRow(id=job, poster=POSTER.address, terms=make_terms().model_dump_json()))
        payment = Payment(1, time, "", PaymentKind.ESCROW, POSTER.address, 1, job, None)
        append_payments(session, [payment])


def test_a_deleted_network_is_dropped_and_the_next_one_is_followed(home, monkeypatch):
    async def poll(poller):
        polled.append(market := poller.committee.network.market)
        try:
            await trio.sleep_forever()
        finally:
            polled.remove(market)

    async def until_polled(*markets):
        with trio.fail_after(30):
            while polled != list(markets):  # noqa: ASYNC110
                await trio.sleep(0.01)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(current.run)
            await until_polled(NETWORK.market)
            assert (
                len(current.get().posted.read()) == current.get().books.reports.counts().jobs == 1
            )
            home.network.unlink()
            await until_polled()
            with pytest.raises(module.NoNetworkError, match="tensorbid testnet up"):
                current.get()
            write_network(home, other)
            await until_polled(other.market)
            assert (
                len(current.get().posted.read()) == current.get().books.reports.counts().jobs == 0
            )
            nursery.cancel_scope.cancel()

    monkeypatch.setattr(module.NetworkPoller, "run", poll)
    monkeypatch.setattr(module, "_FILE_POLL_SECONDS", 0.01)
    polled, other = [], NETWORK.model_copy(update={"market": "0x" + "22" * 20})
    write_network(home, NETWORK)
    current = module.CurrentSources(home)
    escrow(current.get(), post(home, named("job")).path.name)
    trio.run(main)


def test_jobs_with_no_escrow_are_paged_among_the_others_by_time(home):
    sources, times = module.Sources.open(home, NETWORK), {named(n): n // 4 for n in range(12)}
    for number, (job, time) in enumerate(times.items()):
        if number % 4:
            post(home, job, time)
        if number % 4 < 2:
            escrow(sources, job, time)
    for limit in (1, 5, 12):
        pages = [list_jobs(sources, Paging(limit))]
        while cursor := pages[-1].next:
            pages.append(list_jobs(sources, Paging(limit, cursor)))
        listed = [job.id for page in pages for job in page.items]
        assert sorted(listed) == sorted(times)
        assert [times[job] for job in listed] == sorted(times.values(), reverse=True)


def test_a_short_id_names_this_homes_job_first_and_never_one_of_two(home):
    sources, (own, other) = module.Sources.open(home, NETWORK), ("0xabcd" + d * 60 for d in "12")
    for job in (own, other):
        escrow(sources, job)
    assert find_job(sources, [own], "0xabcd") == own
    assert find_job(sources, [own], "0xabcd2") == other
    with pytest.raises(InputError, match="more than one"):
        find_job(sources, [], "0xabcd")


def test_a_paused_job_is_read_again_when_it_runs_stops_or_is_heard_of(home):
    def read():
        (posted,) = sources.posted.read().values()
        return posted.progress.state, posted.pause_reason

    sources, folder = module.Sources.open(home, NETWORK), post(home, named("job"))
    folder.write_progress(Progress(state=JobState.RUNNING))
    assert read() == (JobState.PAUSED, "Its process has stopped.")
    with folder.lock():
        assert read() == (JobState.RUNNING, None)
        folder.write_stop(Stop(reason="The disk is full.", cause="other"))
    assert read() == (JobState.PAUSED, "The disk is full.")
    with folder.lock():
        assert read() == (JobState.RUNNING, None)
        folder.write_heard(Heard(trouble="It is silent."))
    assert read() == (JobState.PAUSED, "It is silent.")
    folder.write_heard(Heard(progress=Progress(state=JobState.DONE), trouble=None))
    assert read() == (JobState.DONE, None)
