"""This module compiles the allowed system calls to a seccomp filter that binds every thread."""

import ctypes
import errno
import platform
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from node.worker.sandbox.syscalls import MACHINES, call, forgo_privileges, number_of

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_SET_FILTER, _ALL_THREADS = 1, 1


@dataclass(frozen=True)
class Argument:
    """This matches if an argument's low 32 bits, or its high ones, equal `value` under `mask`."""

    index: int
    value: int
    mask: int = 0xFFFFFFFF
    is_high: bool = False


@dataclass(frozen=True)
class Rule:
    """A rule allows a matching call, or fails it with `error`. The first rule to match decides."""

    name: str
    arguments: tuple[Argument, ...] = ()
    error: int = 0


def is_available() -> bool:
    try:
        call("seccomp", _SET_FILTER, _ALL_THREADS, None)
    except OSError as error:
        # Only a kernel that has filters gets as far as reading this one.
        return error.errno == errno.EFAULT
    return False


def restrict(rules: Iterable[Rule]) -> None:
    code = compile_filter(rules, platform.machine())
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    forgo_privileges()
    if call("seccomp", _SET_FILTER, _ALL_THREADS, program):
        raise OSError(errno.ESRCH, "a thread could not take the filter", "seccomp")


def compile_filter(rules: Iterable[Rule], machine: str) -> bytes:
    """Return the filter. An unmatched call gets EPERM, and one in another machine's ABI kills."""
    code = [
        _instruction(_LOAD, _MACHINE_AT),
        _instruction(_JUMP_IF_EQUAL, MACHINES[machine], if_true=1),
        _instruction(_RETURN, _KILL),
    ]
    for rule in rules:
        number = number_of(rule.name, machine)
        if number is not None:
            code += _compile_rule(rule, number)
    return b"".join([*code, _instruction(_RETURN, _FAIL | errno.EPERM)])


def _compile_rule(rule: Rule, number: int) -> list[bytes]:
    """Build the rule from its end, so that each failed comparison knows how much to skip."""
    code = [_instruction(_RETURN, _FAIL | rule.error if rule.error else _ALLOW)]
    for argument in rule.arguments:
        code[:0] = [
            _instruction(_LOAD, _ARGUMENTS_AT + 8 * argument.index + 4 * argument.is_high),
            _instruction(_AND, argument.mask),
            _instruction(_JUMP_IF_EQUAL, argument.value, if_false=len(code)),
        ]
    is_this_call = _instruction(_JUMP_IF_EQUAL, number, if_false=len(code))
    return [_instruction(_LOAD, _NUMBER_AT), is_this_call, *code]


def _instruction(operation: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, if_true, if_false, operand)
