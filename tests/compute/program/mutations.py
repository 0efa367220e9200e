"""Change programs at random. Each must be refused, or give the same bits on every machine.

python -m tests.compute.program.mutations FIRST_SEED COUNT
"""

import json
import random
import sys
from collections import Counter
from functools import cache

from market.compute.program import cost
from market.compute.program.encoding import decode_program, encode_program
from market.compute.program.primitives import PRIMITIVES, SIGNATURES, ProgramError
from tests.compute.program.layer_cases import CASES, prepared
from tests.compute.program.running import differing, every_machine, on_machine, on_reference

NUMBERS = (0, 1, -1, 2, 3, 7, 16, 17, 1025, 2**31, 2**32, 2**32 + 1, 2**63, -(2**63), 0x7FC00001)
JUNK = (None, True, 1.5, "", "digit", "bool", "int64", "float32", [], [[]], {}, [0, [], [], 0])
LARGEST_EFFORT = 10**9
"""A larger program is left to a job's price and a worker's memory to refuse."""
REFERENCE_SHARE = 0.05


@cache
def originals():
    cases = (prepared(name)[:2] for name in CASES)
    return [(encode_program(program), inputs) for program, inputs in cases]


def lists_in(value):
    if isinstance(value, list) and value:
        yield value
        for item in value:
            yield from lists_in(item)


def change_anything(rng, fields, node):
    found = rng.choice([*lists_in(node), *lists_in(rng.choice(list(fields["outputs"].values())))])
    place = rng.randrange(len(found))
    near = (
        found[place] + rng.choice((-1, 1)) if type(found[place]) is int else rng.choice(PRIMITIVES)
    )
    found[place : place + 1] = rng.choice(
        ([near], [near], [rng.choice(NUMBERS)], [rng.choice(JUNK)], [], [found[place]] * 2)
    )


def change_primitive(rng, fields, node):
    own = SIGNATURES.get(node[0], {}).items()
    node[0] = rng.choice([n for n, each in SIGNATURES.items() if own & each.items()] or PRIMITIVES)


def change_source(rng, fields, node):
    view = rng.choice(node[3] or list(fields["outputs"].values()))
    like = [
        n for n, each in enumerate(fields["nodes"]) if each[1:3] == fields["nodes"][view[0]][1:3]
    ]
    view[0] = rng.choice(like)


def change_walk(rng, fields, node):
    """Read a value, or write a place, with other strides or in another shape."""
    view = rng.choice(node[3] + node[5] or list(fields["outputs"].values()))
    view[2] = [rng.choice((stride, stride, 0, 1, stride // 2, stride + 1)) for stride in view[2]]
    view[3] = rng.choice((view[3], 0, 1))
    order = rng.sample(range(len(view[1])), len(view[1]))
    for each in node[3] + node[5] if rng.random() < 0.5 else ():
        if len(each[1]) == len(order):
            each[1:3] = ([numbers[axis] for axis in order] for numbers in each[1:3])


def change_constant(rng, fields, node):
    constants = [each for each in fields["nodes"] if each[0] == "constant"] or [node]
    numbers = rng.choice(constants)[4]
    numbers[:1] = [rng.choice((rng.getrandbits(32), 0x7F800000, 0x80000000, 0xFFC00001, 1, 0))]


def return_more(rng, fields, node):
    fields["outputs"]["more"] = [fields["nodes"].index(node), [node[2]], [1], 0]


KEEPING_FORM = (
    change_primitive,
    change_source,
    change_walk,
    change_walk,
    change_constant,
    return_more,
)


def outcome(seed, machines):
    rng = random.Random(seed)
    blob, inputs = rng.choice(originals())
    fields = json.loads(blob)
    for change in [
        *rng.choices(KEEPING_FORM, k=rng.randrange(3)),
        rng.choice((*KEEPING_FORM, *[change_anything] * 4)),
    ]:
        change(rng, fields, rng.choice(fields["nodes"]))
    try:
        program = decode_program(json.dumps(fields).encode())
        if cost.effort(program) + sum(node.size for node in program.nodes) * 100 > LARGEST_EFFORT:
            return "too costly"
        found = on_machine(machines[0], program, inputs, [n for n in inputs if rng.random() < 0.3])
    except ProgramError:
        return "refused"
    others = [
        on_machine(each, program, inputs)
        for each in (rng.choice(machines[1:-2] or machines), rng.choice(machines[-2:]))
    ]
    if rng.random() < REFERENCE_SHARE:
        others.append(on_reference(program, inputs))
    assert not any(differing(found, other) for other in others), f"seed {seed}"
    return "one result"


def outcomes(seeds):
    machines = every_machine()
    return Counter(outcome(seed, machines) for seed in seeds)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(outcomes(range(first, first + count))))
