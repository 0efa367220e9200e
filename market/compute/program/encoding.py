"""A program travels as JSON, with each node and each view as a list of its fields."""

import json
from typing import Any

from market.compute.program.checker import check
from market.compute.program.primitives import Node, Program, ProgramError, Shape, View

PROGRAM_VERSION = 1
MAX_PROGRAM_BYTES = 128 << 20


def encode_program(program: Program) -> bytes:
    fields = {"version": PROGRAM_VERSION, "nodes": program.nodes, "outputs": dict(program.outputs)}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode_program(blob: bytes) -> Program:
    """Read a stranger's program and check it."""
    if len(blob) > MAX_PROGRAM_BYTES:
        raise ProgramError(f"the program is over the limit of {MAX_PROGRAM_BYTES:,} bytes")
    try:
        fields = json.loads(blob, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise ProgramError("the program is not JSON, or repeats a key") from None
    match fields:
        case {"version": int(version)} if version != PROGRAM_VERSION:
            raise ProgramError(
                f"the program's version is not {PROGRAM_VERSION}, the one known here"
            )
        case {"version": int(), "nodes": list(nodes), "outputs": dict(outputs), **rest} if not rest:
            views = {name: _view(view) for name, view in outputs.items()}
            program = Program(tuple(map(_node, nodes)), views)
            check(program)
            return program
    raise ProgramError("the program is not a version, nodes and outputs")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key could hide a value that one Python can read, and another cannot."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _node(fields: Any) -> Node:
    match fields:
        case [str(primitive), kind, size, list(operands), numbers, list(places), str(name)] if (
            isinstance(kind, str) and type(size) is int
        ):
            views, targets = tuple(map(_view, operands)), tuple(map(_view, places))
            return Node(primitive, fields[1], size, views, _integers(numbers), targets, name)
    raise ProgramError("a node of the program has the wrong fields")


def _view(fields: Any) -> View:
    match fields:
        case [value, shape, strides, offset] if type(value) is type(offset) is int:
            return View(value, _integers(shape), _integers(strides), offset)
    raise ProgramError("a view in the program has the wrong fields")


def _integers(numbers: Any) -> Shape:
    if not isinstance(numbers, list) or any(type(number) is not int for number in numbers):
        raise ProgramError("the program has something else where it needs a list of integers")
    return tuple(numbers)
