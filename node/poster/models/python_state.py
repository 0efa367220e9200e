"""Find Python values that a model carries from one step to the next, such as a call counter.

A trace keeps whatever such a value was at the time, even if it only matters after 10,000 calls.
So running the model is not enough. Every value that it can reach is noted between steps. Those that
change are swapped for tripwires, and one more step shows whether the model acts on them. A value
that is only written, like an attention map, or that only decides when to print, is harmless.
"""

import argparse
import ast
import dis
import io
import linecache
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.text import printable
from node.poster.models.watching import is_own_code, model_line

_MOST_SLOTS = 200_000
_MOST_ITEMS = 1000
"""A longer list or dict is data, and only its length is noted."""
_MOST_ELEMENTS = 1 << 16
_TRIPWIRE_STEPS = 2
"""One step may only pass a value on to the place where the next reads it."""
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_OPAQUE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_IN_THE_GRAPH = ("_parameters", "_buffers")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_PASSING_ON = (
    *(side + name for name in _ARITHMETIC for side in ("", "r")),
    *("neg", "abs", "call", "getitem", "setitem", "next"),
)
_ACTING = ("int", "float", "index", "len", "iter", "contains", "hash", "array")
_DECIDING = ("bool", "eq", "ne", "lt", "le", "gt", "ge")
_LOG_METHODS = ("debug", "info", "warning", "warn")


@dataclass
class _Slot:
    name: str
    holder: Any
    key: Any
    put: Callable[[Any, Any, Any], None]
    value: Any
    mark: object = None
    """This differs between two snapshots if the value may have changed."""

    def set(self, value: object) -> None:
        self.put(self.holder, self.key, value)


Snapshot = dict[tuple[int, object], _Slot]


def take_snapshot(module: nn.Module) -> Snapshot:
    """Note the attributes, items, closures and globals that the module's code can reach."""
    snapshot: Snapshot = {}
    waiting = deque[tuple[str, object]](("", each) for each in module.modules())
    seen: dict[int, object] = {}
    registered = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    while waiting and len(snapshot) < _MOST_SLOTS:
        name, value = waiting.popleft()
        if isinstance(value, (*_PLAIN, Tensor)) or id(value) in seen:
            continue
        seen[id(value)] = value
        waiting.extend((name, part) for part in _fixed_parts(value))
        for slot in _slots(name, value):
            slot.mark = _mark(slot.value, registered)
            snapshot[id(slot.holder), slot.key] = slot
            waiting.append((slot.name, slot.value))
    return snapshot


def check_nothing_is_carried(
    module: nn.Module, snapshots: list[Snapshot], take_step: Callable[[], object]
) -> None:
    """Refuse a model that acts on a value which differs between the snapshots."""
    *earlier, latest = snapshots
    changing = [
        slot
        for key, slot in latest.items()
        if any(key in snapshot and snapshot[key].mark != slot.mark for snapshot in earlier)
    ]
    if not changing:
        return
    touches: list[tuple[str, str]] = []
    try:
        for slot in changing:
            slot.set(_Tripwire(slot.name, touches))
        for _ in range(_TRIPWIRE_STEPS):
            take_step()
    except (_Tripped, InputError):
        raise InputError(_refusal(touches or [(changing[0].name, "")])) from None
    finally:
        for key, slot in take_snapshot(module).items():
            if isinstance(slot.value, _Tripwire):
                slot.set(latest[key].value if key in latest else None)


def _refusal(touches: list[tuple[str, str]]) -> str:
    name, last = touches[-1]
    first = next(line for touched, line in touches if touched == name)
    also = f" (and{first})" if first not in (last, "") else ""
    return (
        f"The model or its loss uses {printable(name, 80)!r}{last}{also}, which changes from call "
        "to call. A job would keep one value for good. Keep a count or a running value in a buffer "
        "(register_buffer), change it in place and choose with torch.where. Draw random numbers "
        "with torch.rand and no generator."
    )


class _Tripped(BaseException):
    """This is not an `Exception`, so that the model's own handlers let it through."""


class _Tripwire:
    """A tripwire passes itself on through arithmetic and calls, and trips if it is acted on."""

    def __init__(self, name: str, touches: list[tuple[str, str]]) -> None:
        self._tripwire_name = name
        self._tripwire_touches = touches

    def _pass_on(self, *_: object, **__: object) -> "_Tripwire":
        self._tripwire_touches.append((self._tripwire_name, model_line(sys._getframe())))
        return self

    def _trip(self, *_: object, **__: object) -> NoReturn:
        self._pass_on()
        raise _Tripped

    def _decide(self, *_: object) -> bool:
        if not _only_decides_on_printing(sys._getframe(1)):
            self._trip()
        return False

    def __getattr__(self, name: str) -> "_Tripwire":
        if name.startswith("_"):
            raise AttributeError(name)
        return self._pass_on()

    def __format__(self, _: str) -> str:
        return "?"

    def __repr__(self) -> str:
        return "?"

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: Any = (), kwargs: Any = None) -> None:
        for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, cls):
                leaf._trip()
        raise _Tripped


for _names, _method in (
    (_PASSING_ON, _Tripwire._pass_on),
    (_ACTING, _Tripwire._trip),
    (_DECIDING, _Tripwire._decide),
):
    for _name in _names:
        setattr(_Tripwire, f"__{_name}__", _method)


def _mark(value: Any, registered: set[int]) -> object:
    """Return a mark that changes with the value. A job carries the `registered` tensors itself."""
    if isinstance(value, _PLAIN):
        return repr(value) if value != value else value
    if isinstance(value, _OPAQUE) and not isinstance(value, io.IOBase):
        return object()  # Its state cannot be read, so it always counts as changed.
    # A subclass of Tensor may stand for a remote one, which reading would fetch.
    if type(value) in (Tensor, nn.Parameter) and id(value) not in registered:
        version = 0 if value.is_inference() else value._version
        with suppress(RuntimeError, TypeError, ValueError):
            if value.numel() <= _MOST_ELEMENTS:
                return id(value), version, value.numpy(force=True).tobytes()
        return id(value), version
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:_MOST_ELEMENTS].tobytes()
    if isinstance(value, tuple | deque) and len(value) <= _MOST_ITEMS:
        return tuple(_mark(part, registered) for part in value)
    return id(value), len(value) if isinstance(value, list | dict | set | deque) else 0


def _fixed_parts(value: object) -> Iterable[object]:
    """Return the objects that `value` refers to and that cannot be replaced in it."""
    if isinstance(value, tuple):
        return value[:_MOST_ITEMS]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
    return [kind for kind in kinds if _is_own_class(kind)]


def _slots(name: str, value: Any) -> Iterator[_Slot]:
    def item(label: str, holder: Any, key: object) -> _Slot:
        return _Slot(label, holder, key, operator.setitem, holder[key])

    def attribute(label: str, holder: object, key: str, held: object) -> _Slot:
        return _Slot(label, holder, key, setattr, held)

    if isinstance(value, list | dict) and len(value) <= _MOST_ITEMS:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        yield from (item(name, value, key) for key in keys)
    if isinstance(value, type):
        members = vars(value).items() if _is_own_class(value) else ()
        yield from (attribute(key, value, key, held) for key, held in members)
    elif isinstance(value, types.FunctionType):
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield attribute(key, cell, "cell_contents", cell.cell_contents)
        yield from (item(key, vars(value), key) for key in list(vars(value)))
        if is_own_code(namespace := value.__globals__):
            for key in ("__defaults__", "__kwdefaults__"):
                yield attribute(f"a default of {value.__name__}", value, key, getattr(value, key))
            used = _globals_of(value.__code__)
            yield from (item(key, namespace, key) for key in used if key in namespace)
    elif _is_looked_into(value):
        attributes = getattr(value, "__dict__", {})
        keys = [key for key in attributes if key not in _IN_THE_GRAPH and key[:2] != "__"]
        yield from (item(key, attributes, key) for key in keys)
        for key, member in vars(type(value)).items():
            if isinstance(member, types.MemberDescriptorType) and key[:2] != "__":
                yield attribute(key, value, key, getattr(value, key, None))


def _is_looked_into(value: object) -> bool:
    """Whether to search an object. A logger or progress bar is skipped, as its state is its own."""
    if isinstance(value, types.ModuleType):
        return is_own_code(vars(value))
    is_holder = isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace)
    is_part = str(type(value).__module__).startswith(("torch.nn.modules", "transformers."))
    return is_holder or is_part or _is_own_class(type(value))


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return is_own_code(vars(module) if module else {"__name__": kind.__module__})


@lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(sorted({*own}.union(*inner)))


def _only_decides_on_printing(frame: types.FrameType) -> bool:
    """Whether a frame is in the condition of an `if` whose branches only print or log."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # A notebook's cell need not be Python.
        return False
    return any(
        node.test.lineno <= frame.f_lineno <= (node.test.end_lineno or 0)
        and all(map(_prints, node.body + node.orelse))
        and not any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        for node in ast.walk(tree)
        if isinstance(node, ast.If)
    )


def _prints(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr=method))):
            return method in _LOG_METHODS
    return False
