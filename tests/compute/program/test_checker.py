import json

import pytest

from market.compute.program.checker import MAX_ELEMENTS, MAX_INNER, check
from market.compute.program.encoding import decode_program, encode_program
from market.compute.program.primitives import Node, Program, ProgramError, View
from tests.compute.program.layer_cases import prepared
from tests.compute.program.mutations import outcomes

X = Node("input", "float32", 6, numbers=(2, 3), name="x")
ALL, ONE = View(0, (6,), (1,)), View(0, (), ())
DIGITS = Node("to_digit", "digit", 6, (ALL,))
LONG = View(1, (MAX_INNER + 1,), (0,))


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ([Node("system", "float32", 1)], "is no primitive"),
        ([X], "names an input twice"),
        ([X._replace(name="y", type="digit")], "the wrong type"),
        ([Node("sqrt", "float32", 6, (View(1, (6,), (1,)),))], "does not exist yet"),
        ([Node("sqrt", "float32", 6, (View(0, (6,), (1,), 1),))], "reaches outside"),
        ([Node("sqrt", "float32", 6, (View(0, (6,), (-1,), 5),))], "negative"),
        ([Node("sqrt", "float32", 7, (ALL,))], "another size"),
        ([Node("sqrt", "int64", 6, (ALL,))], "wrong types"),
        ([Node("add", "float32", 6, (ALL, View(0, (2, 3), (3, 1))))], "other shapes"),
        ([Node("sum", "float32", 1, (View(0, (MAX_ELEMENTS, 2), (0, 0)),), (0, 1))], "too large"),
        ([Node("sum", "float32", 1, (ALL,), (0, 0))], "reduces axes"),
        ([Node("constant", "bool", 1, numbers=(2,))], "out of range"),
        ([Node("assemble", "float32", 6, (ALL,), places=(View(0, (6,), (0,)),))], "overlap"),
        ([Node("assemble", "float32", 5, (ALL,), places=(ALL,))], "reaches outside"),
        ([DIGITS, Node("product", "float32", 1, (LONG, LONG), (0, 1))], "adds over"),
        (
            [DIGITS, Node("product", "float32", 1, (LONG, View(1, (6,), (1,))), (0, 1))],
            "do not fit",
        ),
    ],
)
def test_a_program_that_breaks_the_definition_is_refused_with_the_reason(nodes, fault):
    with pytest.raises(ProgramError, match=fault):
        check(Program((X, *nodes), {"out": ONE}))


def test_digits_never_leave_a_program():
    with pytest.raises(ProgramError, match="holds digits"):
        check(Program((X, DIGITS), {"out": View(1, (), ())}))


def test_a_program_survives_its_encoding_and_other_text_is_refused():
    program = prepared("convolution")[0]
    blob = encode_program(program)
    assert decode_program(blob) == program
    newer = json.dumps(json.loads(blob) | {"version": 2}).encode()
    hiding = b'{"nodes":' + b"[" * 500 + b"]" * 500 + b"," + blob[1:]
    for other in (b"", b"\xff", b"[" * 100_000, b"1" * 5000, blob[:-1], b"{}", newer, hiding):
        with pytest.raises(ProgramError):
            decode_program(other)


@pytest.mark.slow
def test_a_changed_program_is_refused_or_has_one_result():
    found = outcomes(range(1500))
    assert min(found["refused"], found["one result"]) > 400
