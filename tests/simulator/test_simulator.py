"""A fixed slice of the simulator's seeds, and the proof that it can fail."""

from copy import copy
from dataclasses import replace

import pytest

from market.protocol.lease import Worklog
from market.protocol.machine import Machine, Tick
from tests.simulator.bugs import BUGS, planted
from tests.simulator.runs import MACHINES, TRANSITIONS, simulate
from tests.simulator.trace import Trace

SLICE = range(1000)
RARE = (58725,)
"""These seeds take the transitions that the slice misses."""
ONCE_BROKEN = (2801, 3510, 21614, 55475, 65270, 7471, 10278, 32390)
"""Members with no gas must keep signing, and one that looks back must prove what it has. A silent
member must not delay a poster that submits in their place. A cheat that cannot be slashed must not
win every auction. A poster's request for a replay must not stop an inexact lease."""
LONGEST_SEARCH = 3000


@pytest.fixture(scope="module")
def findings():
    return simulate([*SLICE, *RARE, *ONCE_BROKEN])


@pytest.mark.slow
def test_every_promise_holds_and_cheats_lose(findings):
    assert findings.broken == {}
    assert findings.tally["leases slashed"] > 100
    assert findings.tally["gained by cheats"] < 0


@pytest.mark.slow
def test_every_state_and_transition_is_reached(findings):
    assert TRANSITIONS - findings.reached.keys() == set()
    for machine in MACHINES:
        phases = set(type(machine.transitions[0].target))
        assert phases <= {phase for taken in findings.reached for phase in taken[:2]}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name):
    bug = BUGS[name]
    with planted(bug):
        broken = (simulate([seed]).broken for seed in range(bug.seed, bug.seed + LONGEST_SEARCH))
        found = (
            s for each in broken for s, promise in each.items() if promise.startswith(bug.promise)
        )
        seed = next(found)
    assert simulate([seed]).broken == {}


def test_a_seed_repeats_its_run():
    traces = Trace(), Trace()
    for trace in traces:
        simulate(range(3), trace)
    assert traces[0].lines == traces[1].lines
    assert any("verifier-0" in line and "=> SIGNING" in line for line in traces[0].lines)


def _contents(state):
    """Copy a state deeply enough to notice a change that is made in place."""
    agenda = state.agenda
    values = {
        name: vars(v).copy() if isinstance(v, Worklog) else v for name, v in vars(state).items()
    }
    values = {
        name: copy(v) if isinstance(v, dict | list | set) else v for name, v in values.items()
    }
    lists = {
        name: copy(getattr(agenda, name)) for name in ("requests", "running", "pauses", "actions")
    }
    return values | {"agenda": replace(agenda, **lists)}


def test_a_step_changes_nothing_that_it_is_given_and_leaves_nothing_undone(monkeypatch):
    step, steps = Machine.step, []

    def checked(machine, state, event, now):
        before = _contents(state)
        after, actions = step(machine, state, event, now)
        assert _contents(state) == before
        assert step(machine, after, Tick(), now)[1] == []
        steps.append(machine)
        return after, actions

    monkeypatch.setattr(Machine, "step", checked)
    simulate(range(20))
    assert set(steps) == set(MACHINES)
