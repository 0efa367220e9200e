"""`docs/protocol.md` shows every machine as it is."""

from pathlib import Path

import pytest

from tests.simulator.runs import MACHINES

PROTOCOL = Path(__file__).parents[2] / "docs" / "protocol.md"


def table_of(machine):
    def name(phase):
        return phase.name.lower().replace("_", " ")

    rows = [
        f"| {', '.join(map(name, each.sources))} | {name(each.target)} | {each.reason} |"
        for each in machine.transitions
    ]
    return "\n".join(["| From | To | When |", "|---|---|---|", *rows, "", ""])


@pytest.mark.parametrize(
    "machine", MACHINES, ids=lambda each: type(each.transitions[0].target).__name__
)
def test_the_docs_list_each_transition(machine):
    assert table_of(machine) in PROTOCOL.read_text(), f"Write:\n{table_of(machine)}"
