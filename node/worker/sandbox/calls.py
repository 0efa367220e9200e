"""A worker may make these system calls once it is ready. Any other fails."""

import errno
import fcntl
import os
import termios
from collections.abc import Iterator

from node.worker.sandbox.seccomp import Argument, Rule

_FREE = """
    futex read write mmap munmap mremap mprotect madvise brk close lseek readv writev pread64
    fstat stat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday getrusage sched_yield
    sched_getaffinity getcpu getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo
    rseq set_robust_list
"""
_FREE_WITH_CUDA = """
    eventfd2 pipe2 poll ppoll epoll_create1 epoll_ctl epoll_wait epoll_pwait memfd_create
    ftruncate mbind get_mempolicy set_mempolicy mlock munlock sched_get_priority_max
    sched_get_priority_min
"""
_FREE_IN_A_RIG = "epoll_ctl epoll_wait epoll_pwait recvfrom shutdown"
"""A rank needs these for its connections to the others. It can make and accept no more."""
_DRIVER_REQUESTS = (0, ord("F"), ord("G"))
"""These are the families of ioctl that nvidia-uvm, nvidia and WSL's dxg take."""
_THREAD = 0x10000
_NAME_THREAD = 15
_FEATURE_REQUESTS = (0x1021, 0x1022, 0x1023)
_ACCESS_MODE = 3


def allowed_calls(process: int, uses_cuda: bool, is_rank: bool = False) -> Iterator[Rule]:
    yield from map(Rule, _FREE.split())
    # Before Linux 6.2, Landlock lets a file that is opened for reading be truncated.
    yield Rule("openat", (Argument(2, 0, os.O_TRUNC),))
    for mode in (os.O_WRONLY, os.O_RDWR):
        yield Rule("openat", (Argument(2, mode, _ACCESS_MODE),))
    # Other commands take locks, or have the kernel signal another process.
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD_CLOEXEC):
        yield Rule("fcntl", (Argument(1, command),))
    for request in (termios.TCGETS, termios.FIOCLEX):
        yield Rule("ioctl", (Argument(1, request),))
    # abort() needs this.
    yield Rule("tgkill", (Argument(0, process),))
    # It may read its own limits, which is this call with no new ones.
    yield Rule("prlimit64", (Argument(0, 0), Argument(2, 0), Argument(2, 0, is_high=True)))
    # The matrix libraries ask for Intel's AMX at first use, and a refusal would change the bits.
    for request in _FEATURE_REQUESTS:
        yield Rule("arch_prctl", (Argument(0, request),))
    # A filter cannot see clone3's flags. This error makes the C library use clone.
    yield Rule("clone3", error=errno.ENOSYS)
    if is_rank:
        yield from map(Rule, _FREE_IN_A_RIG.split())
        # With an address, TCP's fast open would connect a closed socket anew.
        yield Rule("sendto", (Argument(4, 0), Argument(4, 0, is_high=True)))
    if uses_cuda:
        yield from map(Rule, _FREE_WITH_CUDA.split())
        for family in _DRIVER_REQUESTS:
            yield Rule("ioctl", (Argument(1, family << 8, 0xFF00),))
        yield Rule("clone", (Argument(0, _THREAD, _THREAD),))
        yield Rule("prctl", (Argument(0, _NAME_THREAD),))
        yield Rule("fcntl", (Argument(1, fcntl.F_SETFL), Argument(2, 0, os.O_ASYNC)))
