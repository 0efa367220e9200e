"""These tests check the seccomp filter for machines and devices that they cannot run on."""

import errno
import os
import re
import struct
import subprocess

import pytest

from node.worker.sandbox.confinement import allowed_calls
from node.worker.sandbox.seccomp import compile_filter
from node.worker.sandbox.syscalls import MACHINES, NUMBERS, number_of

PROCESS = 1234
ALLOWED, KILLED, REFUSED = 0x7FFF0000, 0x80000000, 0x50000 | errno.EPERM
HEADERS = {"x86_64": "asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}
FORBIDDEN = "socket socketpair execve execveat ptrace kill io_uring_setup truncate linkat setrlimit"


def kernel_numbers(machine, names):
    source = "#define __ARCH_WANT_NEW_STAT\n#define __ARCH_WANT_SYS_CLONE3\n"
    source += f"#define __ARCH_WANT_SET_GET_RLIMIT\n#include <{HEADERS[machine]}>\n"
    source += "".join(f'"{name}" __NR_{name}\n' for name in names)
    expanded = subprocess.check_output(["cc", "-E", "-P", "-"], input=source, text=True, timeout=60)
    found = dict(re.findall(r'"(\w+)" (\d+)', expanded))
    return {name: int(found[name]) if name in found else None for name in names}


def judge(code, convention, number, *arguments):
    """Return what the kernel would make of the filter."""
    data = struct.pack("=II7Q", number, convention, 0, *arguments, *[0] * (6 - len(arguments)))
    program, place, held = list(struct.iter_unpack("=HBBI", code)), 0, 0
    while True:
        operation, if_true, if_false, operand = program[place]
        place += 1
        match operation:
            case 0x20:
                (held,) = struct.unpack_from("=I", data, operand)
            case 0x54:
                held &= operand
            case 0x15:
                place += if_true if held == operand else if_false
            case 0x06:
                return operand


@pytest.mark.parametrize("machine", MACHINES)
def test_the_numbers_are_the_kernels(machine):
    assert {name: number_of(name, machine) for name in NUMBERS} == kernel_numbers(machine, NUMBERS)


@pytest.mark.parametrize("uses_cuda", [False, True])
@pytest.mark.parametrize("machine", MACHINES)
def test_the_filter_allows_only_its_list(machine, uses_cuda):
    code = compile_filter(allowed_calls(PROCESS, uses_cuda), machine)

    def allows(name, *arguments):
        return judge(code, MACHINES[machine], number_of(name, machine), *arguments) == ALLOWED

    for number in kernel_numbers(machine, FORBIDDEN.split()).values():
        assert judge(code, MACHINES[machine], number) == REFUSED
    assert allows("read")
    assert allows("openat", 0, 0, os.O_WRONLY | os.O_TRUNC)
    assert not allows("openat", 0, 0, os.O_RDONLY | os.O_TRUNC)
    assert allows("tgkill", PROCESS)
    assert not allows("tgkill", PROCESS + 1)
    assert allows("prlimit64", 0, 2, 0)
    assert not allows("prlimit64", 0, 2, 1 << 32)
    fork, thread, driver_request = 0x1200011, 0x3D0F00, 0xC020462A
    assert not allows("clone", fork)
    assert allows("clone", thread) == allows("ioctl", 5, driver_request) == uses_cuda
    set_file_flags = 0x40086602
    assert not allows("ioctl", 5, set_file_flags)
    i386, x32 = 0x40000003, 0x40000000
    assert judge(code, i386, number_of("read", machine)) == KILLED
    assert judge(code, MACHINES[machine], x32 | number_of("read", machine)) == REFUSED


@pytest.mark.parametrize("machine", MACHINES)
def test_a_rank_can_use_its_connections_and_make_no_more(machine):
    def allows(is_rank, name, *arguments):
        code = compile_filter(allowed_calls(PROCESS, False, is_rank), machine)
        number = kernel_numbers(machine, [name])[name]
        return judge(code, MACHINES[machine], number, *arguments) == ALLOWED

    assert allows(True, "sendto")
    assert not allows(False, "sendto")
    assert not allows(True, "sendto", 3, 0, 0, 0, 1 << 32)
    assert not any(allows(True, name) for name in ("socket", "connect", "accept4", "sendmsg"))
