import random
from itertools import combinations

import pytest

from node.rig.planner import Cost, Link, best_plan, finish_time


def every_plan(count):
    for cuts in range(count):
        for chosen in combinations(range(1, count), cuts):
            yield (*chosen, count)


@pytest.mark.parametrize("has_toll", [False, True])
def test_the_plan_equals_brute_force(has_toll):
    chance = random.Random(0)

    def cost(scale):
        return Cost(*(scale * chance.choice([0, 0.25, 1, chance.random()]) for _ in range(2)))

    for _ in range(300):
        count = chance.randint(1, 8)
        sizes = [chance.choice([0, 1, 2, 5, 40]) for _ in range(count)]
        ready = sorted(chance.choice([3, chance.uniform(0, 40)]) for _ in range(count))
        link = Link(cost(1), cost(0.5 * has_toll))
        times = {plan: finish_time(plan, sizes, ready, link) for plan in every_plan(count)}
        best = [plan for plan, time in times.items() if time < min(times.values()) + 1e-9]
        plan = best_plan(sizes, ready, link)
        assert plan in best
        assert len(plan) == len(best[0])


def test_it_finds_the_plan_that_the_greedy_rule_misses():
    case = [100, 0, 0, 0], [0, 0.9, 1.8, 2.7], Link(Cost(1, 1))
    assert best_plan(*case) == (1, 4)
    assert finish_time((1, 4), *case) == 102
    assert finish_time((4,), *case) == 103.7


def test_nothing_is_overlapped_when_sending_is_all_processor_time():
    cost = Cost(0.1, 1)
    assert best_plan([1, 1, 1], [0, 2, 4], Link(cost)) == (1, 2, 3)
    assert best_plan([1, 1, 1], [0, 2, 4], Link(cost, toll=cost)) == (3,)


def test_a_wider_ring_has_more_hops_and_at_most_twice_the_bytes():
    assert Link(Cost(1, 1)).widened(2, to=8) == Link(Cost(7, 1.75))
