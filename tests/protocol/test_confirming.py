"""The rule of what confirms a batch job's output, against miners that lie at random."""

from random import Random

import pytest

from market.protocol.confirming import (
    AwaitReplay,
    Claim,
    Dispute,
    Run,
    after_closings,
    after_replays,
    next_step,
    with_claim,
)
from tests.batches import address, closed_lease, contribution
from tests.parties import named

TRUE, FALSE = named("true"), named("false")


def claim(lease, miner, wallet, answer=TRUE):
    result = contribution(named(lease), answer, units=1)
    return Claim(contribution=result, owners=(address(miner), address(wallet)), answer=answer)


@pytest.mark.parametrize("echo", [("a", "other"), ("other", "w"), ("w", "other")])
def test_a_second_lease_of_one_miner_or_wallet_confirms_nothing(echo):
    claims = with_claim((claim(1, "a", "w"),), claim(2, *echo))
    assert next_step("miner", claims) == Run(frozenset({address("a"), address("w")}))
    assert next_step("miner", with_claim(claims, claim(3, "b", "v"))) is None


@pytest.mark.parametrize("unpaid", [0, 1])
def test_a_group_is_unconfirmed_again_once_either_lease_closes_unpaid(unpaid):
    claims = claim(0, "a", "w"), claim(1, "b", "v")
    closed = {named(each): closed_lease(each, sound=int(each != unpaid)) for each in (0, 1)}
    left = after_closings("miner", claims, closed)
    assert next_step("miner", left) == Run(frozenset(claims[1 - unpaid].owners))


def test_a_paid_task_counts_as_replayed_only_where_all_tasks_are():
    claims, closed = (claim(0, "a", "w"),), {named(0): closed_lease(0, sound=1)}
    assert next_step("replay", after_closings("replay", claims, {})) == AwaitReplay(claims[0])
    assert next_step("replay", after_closings("replay", claims, closed)) is None
    assert isinstance(next_step("miner", after_closings("miner", claims, closed)), Run)
    assert next_step("sample", claims) is None


@pytest.mark.parametrize("confirm", ["miner", "replay"])
def test_no_lie_of_one_owner_is_ever_confirmed(confirm):
    """The liar has two keys and one wallet, tells one lie, and ignores who is barred."""
    miners = [("liar", "purse"), ("twin", "purse"), ("a", "w"), ("b", "v")]
    for seed in range(100):
        random, claims, closed, confirmed = Random(seed), (), {}, 0
        for lease in range(60):
            match next_step(confirm, claims):
                case Run():
                    miner, wallet = random.choice(miners)
                    answer = FALSE if wallet == "purse" and random.random() < 0.8 else TRUE
                    claims = with_claim(claims, claim(lease, miner, wallet, answer))
                case AwaitReplay() | Dispute() if random.random() < 0.5:
                    passed = [c for c in claims if c.answer == TRUE and random.random() < 0.7]
                    claims = after_replays(claims, passed)
                case None:
                    assert claims[0].answer == TRUE, f"seed {seed}"
                    confirmed += 1
            if claims and random.random() < 0.4:
                ending = random.choice(claims)
                may_be_paid = confirm == "miner" or ending.answer == TRUE
                name = ending.contribution.delivery.result.message.lease
                closed = {
                    name: closed_lease(name, sound=int(may_be_paid and random.random() < 0.5))
                }
                claims = after_closings(confirm, claims, closed)
            assert len(claims) <= 2
        assert confirmed, f"seed {seed}"
