"""What a verifier vouches for, and whom it convicts, given what its replays find."""

from itertools import pairwise

import pytest

from ledger.books import Books
from ledger.keys import derive_secret
from market.base.errors import PeerError, WorkerError
from market.protocol.arithmetic import INEXACT
from market.protocol.sampling import Sampler
from tests.parties import (
    DOMAIN,
    VERIFIER,
    named,
    true_result,
)
from tests.verifier.audits import GARBAGE, HUGE, Audit, FakeReplayer, audit, history

FIFTH = 200_000


@pytest.fixture
def books(tmp_path):
    return Books(tmp_path / "books.sqlite")


async def test_honest_work_is_sampled_and_vouched_for_in_full(books):
    auditor, replayer = await audit(books, history(60))
    assert replayer.replays[0] == 0
    assert 2 <= len(replayer.replays) <= 15
    final = (await auditor.final_voucher()).signed_by(VERIFIER.address, DOMAIN)
    assert (final.earned, final.judged, final.is_final) == (600, 600, True)


async def test_a_look_back_convicts_the_first_bad_task_though_it_was_not_sampled(books, tmp_path):
    _, honest = await audit(Books(tmp_path / "other.sqlite"), history(60))
    first_bad = next(number for number in range(60) if number not in honest.replays)
    lies = {number: {"output": named("fake")} for number in range(first_bad, 60)}
    auditor, replayer = await audit(books, history(60, lies))
    verdict = auditor.conviction.verdict.signed_by(VERIFIER.address, DOMAIN)
    assert auditor.conviction.bad.number == first_bad
    assert (verdict.earned, verdict.judged) == (10 * first_bad, 600)
    assert verdict.output == true_result(auditor.conviction.bad.order).output
    assert replayer.replays.count(first_bad) == 2
    assert await auditor.final_voucher() is None


async def test_a_false_carried_state_is_fraud_too(books):
    auditor, _ = await audit(books, history(3, {1: {"state": named("x")}}, coverage=1_000_000))
    assert auditor.conviction.bad.number == 1
    assert auditor.voucher.message.earned == 10


@pytest.mark.parametrize("output", [GARBAGE, HUGE], ids=["malformed", "huge"])
async def test_an_update_that_fails_the_screen_is_replayed_whatever_the_sample(books, output):
    auditor, _ = await audit(books, history(60, {59: {"output": output}}, coverage=1))
    assert auditor.conviction.bad.number == 59


async def sampled_after_a_gap(folder):
    """The task that was replayed before a gap, and the one that was drawn after it."""
    _, honest = await audit(Books(folder / "other.sqlite"), worklog := history(60, coverage=FIFTH))
    sampler = Sampler(derive_secret(VERIFIER, "sampling"), FIFTH)
    is_drawn = [sampler.selects(each.result.message.assignment) for each in worklog.deliveries]
    return next((a, b) for a, b in pairwise(honest.replays) if b - a > 1 and is_drawn[b])


async def test_a_state_that_overfills_the_worker_convicts_its_miner(books, tmp_path):
    _, sampled = await sampled_after_a_gap(tmp_path)
    worklog = history(sampled + 1, {sampled - 1: {"state": HUGE}}, FIFTH)
    auditor = Audit(worklog, books, FakeReplayer())
    auditor.insist(sampled)
    await auditor.advance()
    assert auditor.conviction.bad.number == sampled - 1


async def test_a_worker_that_fails_costs_an_honest_miner_nothing(books, tmp_path):
    before, sampled = await sampled_after_a_gap(tmp_path)
    replayer = FakeReplayer()
    replayer.crashes = [sampled] * 4
    auditor = Audit(history(60, coverage=FIFTH), books, replayer)
    with pytest.raises(WorkerError):
        await auditor.advance()
    assert (auditor.passed, auditor.has_failed) == (sampled, False)
    replayer.replays.clear()
    await auditor.advance()
    assert replayer.replays[0] == before + 1
    assert (await auditor.final_voucher()).message.earned == 600


async def test_a_silent_miner_is_paid_if_honest(books):
    auditor, replayer = await audit(books, history(60), opens=False)
    assert (await auditor.final_voucher()).message.earned == 600
    assert replayer.replays == list(range(len(replayer.replays)))


async def test_a_silent_miner_is_convicted_if_false(books):
    lies = {number: {"output": named("fake")} for number in range(1, 60)}
    auditor, _ = await audit(books, history(60, lies), opens=False)
    assert auditor.conviction.bad.number == 1


async def test_replays_that_disagree_with_each_other_never_convict(books):
    auditor, _ = await audit(books, history(5), glitches=True)
    assert auditor.conviction is None
    assert (await auditor.final_voucher()).message.earned == 50


async def test_replays_that_agree_only_within_one_process_never_convict(books):
    auditor, _ = await audit(books, history(5, coverage=1_000_000), reads_its_heap=True)
    assert auditor.conviction is None
    assert (await auditor.final_voucher()).message.earned == 50


async def test_nothing_is_vouched_past_an_unfinished_check(books):
    replayer = FakeReplayer()
    replayer.has_inputs = False
    auditor = Audit(history(5), books, replayer)
    with pytest.raises(PeerError):
        await auditor.advance()
    assert auditor.voucher is None
    with pytest.raises(PeerError):
        await auditor.final_voucher()
    assert auditor.final is None
    replayer.has_inputs = True
    await auditor.advance()
    assert auditor.voucher.message.earned == 50


async def test_a_restart_carries_on_with_the_same_sample(books, tmp_path):
    _, whole = await audit(Books(tmp_path / "other.sqlite"), history(60))
    _, before = await audit(books, history(20))
    auditor, after = await audit(books, history(60))
    assert before.replays + after.replays == whole.replays
    assert auditor.auditor.replayed == set(whole.replays)


async def test_a_member_judges_what_the_miner_signed_for_another(books):
    auditor, _ = await audit(books, history(4))
    assert await auditor.judge(history(4).deliveries) is None
    conviction = await auditor.judge(history(4, {2: {"output": named("fake")}}).deliveries)
    assert (conviction.verdict.message.earned, conviction.verdict.message.judged) == (20, 40)


async def test_an_odd_output_is_replayed_from_the_verifiers_own_state(books):
    # Task 29 commits to a forged state, from which task 30 replays true.
    auditor, _ = await audit(books, history(31, {29: {"state": named("forged")}}, 1), odd=[30])
    assert auditor.conviction.bad.number == 29


async def test_a_screen_alone_never_convicts_and_false_alarms_are_limited(books, tmp_path):
    _, calm = await audit(Books(tmp_path / "other.sqlite"), history(60))
    auditor, replayer = await audit(books, history(60), odd=range(60))
    assert (await auditor.final_voucher()).message.earned == 600
    assert replayer.replays[:3] == [0, 1, 2]
    assert len(set(replayer.replays)) <= 2 + len(calm.replays)


@pytest.mark.parametrize(
    "lie",
    [*({3: {"output": each}} for each in (named("far"), GARBAGE, HUGE)), {2: {"state": HUGE}}],
)
async def test_an_inexact_miner_that_fails_loses_its_pay_but_not_its_bond(books, lie):
    worklog = history(5, {1: {"output": named("near")}} | lie, 1_000_000, arithmetic=INEXACT)
    auditor = Audit(worklog, books, FakeReplayer())
    await auditor.advance()
    final = (await auditor.final_voucher()).message
    assert (final.earned, final.judged) == (30, 50)
    assert await auditor.judge(worklog.deliveries) is None


async def test_a_verifier_that_lost_its_books_stands_by_the_voucher_that_it_is_shown(
    books, tmp_path
):
    before, _ = await audit(Books(tmp_path / "lost.sqlite"), history(40))
    auditor, _ = await audit(books, history(3))
    await auditor.honour(before.voucher)
    final = (await auditor.final_voucher()).message
    assert (final.earned, final.judged) == (400, 400)
    restarted = Audit(history(3), books, replayer := FakeReplayer())
    for delivery in history(41).deliveries[3:]:
        await restarted.deliver(delivery)
    assert set(replayer.replays) <= {40}
    assert (restarted.passed, restarted.voucher.message.earned) == (41, 410)
