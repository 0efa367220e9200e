"""Rewrite a module so that no limit of the machine's own decides what it does.

wasmtime bounds the stack in native bytes, and a frame's size differs between processors. So each
function that calls others moves behind a stub, which counts the frame in a global and traps past a
limit. No instruction is decoded, since the stub takes the function's index. Tables stop growing.
"""

from collections.abc import Iterator

from market.base.errors import TaskError

STACK_BYTES = 1 << 20
DEPTH_EXPORT = "tensorbid:depth"
MAX_FUNCTIONS = 200_000
MAX_TABLE_ENTRIES = 1_000_000

_MAX_PARAMETERS = 10 * MAX_FUNCTIONS
_FRAME_BYTES, _VALUE_BYTES = 64, 8
_PREAMBLE_BYTES = 8
_TYPES, _IMPORTS, _FUNCTIONS, _TABLES, _GLOBALS, _EXPORTS, _CODE = _NEEDED = 1, 2, 3, 4, 6, 7, 10
_ORDER = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 10, 11)
"""The sections are written in this order. Custom sections are dropped."""
_CALL, _CALL_INDIRECT, _LOCAL_GET = b"\x10", b"\x11", b"\x20"
_GLOBAL_GET, _GLOBAL_SET, _CONSTANT = b"\x23", b"\x24", b"\x41"
_ADD, _SUBTRACT, _END = b"\x6a", b"\x6b", b"\x0b"
_TRAP_IF_GREATER = b"\x4b\x04\x40\x00\x0b"
_MUTABLE_ZERO = b"\x7f\x01\x41\x00\x0b"
_A_FUNCTION, _A_GLOBAL, _HAS_MAXIMUM = b"\x00", b"\x03", b"\x01"


class _Reader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data = data
        self._at = at

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def number(self) -> int:
        value = shift = 0
        while (byte := self.take(1)[0]) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    def sized(self) -> bytes:
        return self.take(self.number())

    def rest(self) -> bytes:
        return self._data[self._at :]


def bounded(module: bytes) -> bytes:
    """Add the limits to `module`. It must be valid WebAssembly 2.0, or it could reach them."""
    sections = dict.fromkeys(_NEEDED, b"\0")
    reader = _Reader(module, _PREAMBLE_BYTES)
    while reader:
        kind = reader.take(1)[0]
        sections[kind] = reader.sized()
    depth = _number(_Reader(sections[_GLOBALS]).number())
    sections[_FUNCTIONS], sections[_CODE] = _counting_frames(sections, depth)
    sections[_TABLES] = _fixed_tables(_Reader(sections[_TABLES]))
    sections[_GLOBALS] = _extended(sections[_GLOBALS], [_MUTABLE_ZERO])
    export = _sized(DEPTH_EXPORT.encode()) + _A_GLOBAL + depth
    sections[_EXPORTS] = _extended(sections[_EXPORTS], [export])
    parts = (bytes([kind]) + _sized(sections[kind]) for kind in _ORDER if kind in sections)
    return b"".join((module[:_PREAMBLE_BYTES], *parts))


def _counting_frames(sections: dict[int, bytes], depth: bytes) -> tuple[bytes, bytes]:
    """Return the function and code sections, with each calling function behind a stub."""
    signatures = list(_signatures(_Reader(sections[_TYPES])))
    functions, code = _Reader(sections[_FUNCTIONS]), _Reader(sections[_CODE])
    count, _ = functions.number(), code.number()
    _validate_count(count, MAX_FUNCTIONS, "functions")
    types = [functions.number() for _ in range(count)]
    _validate_count(sum(signatures[t][0] for t in types), _MAX_PARAMETERS, "parameters")
    first_moved = _count_imports(_Reader(sections[_IMPORTS])) + count
    bodies: list[bytes] = []
    moved: list[tuple[int, bytes]] = []
    for index in types:
        body = code.sized()
        if _CALL in body or _CALL_INDIRECT in body:
            bodies.append(_stub(*signatures[index], body, first_moved + len(moved), depth))
            moved.append((index, body))
        else:
            bodies.append(body)
    bodies += [body for _, body in moved]
    return (
        _extended(sections[_FUNCTIONS], [_number(index) for index, _ in moved]),
        _number(len(bodies)) + b"".join(map(_sized, bodies)),
    )


def _stub(parameters: int, results: int, body: bytes, target: int, depth: bytes) -> bytes:
    values = parameters + results + _count_locals(_Reader(body))
    frame = _constant(_FRAME_BYTES + _VALUE_BYTES * values)
    load, store = _GLOBAL_GET + depth, _GLOBAL_SET + depth
    return b"".join(
        (
            _number(0),
            load + frame + _ADD + store,
            load + _constant(STACK_BYTES) + _TRAP_IF_GREATER,
            *(_LOCAL_GET + _number(index) for index in range(parameters)),
            _CALL + _number(target),
            load + frame + _SUBTRACT + store,
            _END,
        )
    )


def _signatures(reader: _Reader) -> Iterator[tuple[int, int]]:
    """Yield each type's number of parameters and number of results."""
    for _ in range(reader.number()):
        reader.take(1)
        yield len(reader.sized()), len(reader.sized())


def _count_imports(reader: _Reader) -> int:
    count = reader.number()
    for _ in range(count):
        reader.sized()
        name = reader.sized().decode()
        if reader.take(1) != _A_FUNCTION:
            raise TaskError(f"the module imports {name!r:.60}, and only WASI's functions are there")
        reader.number()
    return count


def _count_locals(reader: _Reader) -> int:
    count = 0
    for _ in range(reader.number()):
        count += reader.number()
        reader.take(1)
    return count


def _fixed_tables(reader: _Reader) -> bytes:
    tables, entries = [], 0
    for _ in range(reader.number()):
        element, has_maximum, size = reader.take(1), reader.take(1) == _HAS_MAXIMUM, reader.number()
        if has_maximum:
            reader.number()
        tables.append(element + _HAS_MAXIMUM + 2 * _number(size))
        entries += size
    _validate_count(entries, MAX_TABLE_ENTRIES, "entries in its tables")
    return _number(len(tables)) + b"".join(tables)


def _validate_count(count: int, most: int, things: str) -> None:
    if count > most:
        raise TaskError(f"the module has {count:,} {things}, and the limit is {most:,}")


def _extended(section: bytes, items: list[bytes]) -> bytes:
    reader = _Reader(section)
    return b"".join((_number(reader.number() + len(items)), reader.rest(), *items))


def _sized(data: bytes) -> bytes:
    return _number(len(data)) + data


def _constant(value: int) -> bytes:
    """Encode an `i32.const`. It is read as signed, so its last byte leaves one more bit clear."""
    return _CONSTANT + _number(value, last_below=0x40)


def _number(value: int, last_below: int = 0x80) -> bytes:
    digits = bytearray()
    while value >= last_below:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*digits, value))
