"""A worker limits its files and then its system calls, both before it reads its first call."""

import errno
import fcntl
import os
import resource
import site
import sys
import sysconfig
import termios
from collections.abc import Iterator
from pathlib import Path

from node.worker.calls import Launch
from node.worker.sandbox import landlock, seccomp
from node.worker.sandbox.landlock import CONTROL_DEVICE, CREATE, LIST, READ, REMOVE, TRUNCATE, WRITE
from node.worker.sandbox.seccomp import Argument, Rule

_OPEN_FILES = 64
_OPEN_FILES_WITH_CUDA = 1024
_OWN_PACKAGES = ("market", "node")
_CODE = (".py", ".pyc", ".so")
_SYSTEM = """
    /lib /lib64 /usr/lib /usr/lib64 /etc/ld.so.cache /proc/cpuinfo /proc/meminfo /proc/self/auxv
    /proc/self/statm /sys/devices/system/cpu /sys/devices/system/node /dev/urandom
"""
_FOR_CUDA = """
    /usr/local/cuda /proc/self /proc/driver/nvidia /proc/devices /proc/modules /proc/sys/vm
    /sys/bus/pci /sys/devices /sys/module
"""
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


def confine_files(launch: Launch) -> None:
    """Restrict files. Landlock binds only the calling thread and those that it starts later."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise OSError(errno.EBUSY, "a library started a thread that Landlock would not bind")
    landlock.restrict(allowed_files(launch))


def confine_calls(launch: Launch) -> None:
    """Restrict system calls. Open the device first, so that the calls for that can be refused."""
    assert launch.memory is not None
    limit(resource.RLIMIT_CORE, 0)
    limit(resource.RLIMIT_FSIZE, launch.memory)
    limit(resource.RLIMIT_NOFILE, _OPEN_FILES_WITH_CUDA if launch.uses_cuda else _OPEN_FILES)
    # RLIMIT_DATA misses shared mappings. CUDA reserves far more addresses than it uses.
    if not launch.uses_cuda:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit(resource.RLIMIT_AS, mapped + launch.memory)
    seccomp.restrict(allowed_calls(os.getpid(), launch.uses_cuda, bool(launch.seat)))


def limit(kind: int, most: int) -> None:
    """Lower a limit for good, unless the operator's own is lower."""
    present = resource.getrlimit(kind)[0]
    if present != resource.RLIM_INFINITY:
        most = min(most, present)
    resource.setrlimit(kind, (most, most))


def allowed_files(launch: Launch) -> Iterator[tuple[Path, int]]:
    folder = Path(launch.folder)
    yield folder / "in", READ | LIST
    yield folder / "out", WRITE | CREATE | TRUNCATE
    for path in (*_python_install(), *_SYSTEM.split()):
        yield Path(path), READ | LIST
    for name in _OWN_PACKAGES:
        for package in map(Path, sys.modules[name].__path__):
            # Grant file by file, since an operator may keep anything beside the source.
            yield package, LIST
            code = (file for file in package.rglob("*") if file.suffix in _CODE)
            yield from ((file, READ) for file in code if not file.is_symlink())
    if launch.seat:
        # gloo looks for its network card in these files, and fails if they are refused.
        yield (devices := Path("/sys/bus/pci/devices")), LIST
        yield from ((file, READ) for file in devices.glob("*/class"))
        yield from ((net, LIST) for net in devices.glob("*/net"))
    if launch.seat and launch.seat.backend == "nccl":
        # NCCL's proxy keeps its queue in a file there, even when its transports use none.
        yield Path("/dev/shm"), READ | WRITE | CREATE | TRUNCATE | REMOVE
    if launch.uses_cuda:
        yield from _cuda_files()


def _python_install() -> Iterator[str]:
    """Yield Python's library folders, and not `sys.prefix`, which may be a checkout or a home."""
    yield sysconfig.get_path("stdlib")
    yield from (entry for entry in sys.path if entry.endswith("lib-dynload"))
    yield from site.getsitepackages()
    for name in ("torch", "numpy"):
        if name in sys.modules:
            yield from sys.modules[name].__path__


def _cuda_files() -> Iterator[tuple[Path, int]]:
    yield from ((Path(path), READ | LIST) for path in _FOR_CUDA.split())
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        yield from ((library, READ) for library in Path(folder).glob("*.so*"))
    for device in (*Path("/dev").glob("nvidia*"), Path("/dev/dxg")):
        yield device, READ | WRITE | CONTROL_DEVICE
    # The driver names its threads.
    yield Path("/proc/self/task"), WRITE | TRUNCATE


def allowed_calls(process: int, uses_cuda: bool, is_rank: bool = False) -> Iterator[Rule]:
    """Yield the system calls that a worker may make once it is ready. Any other fails."""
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
    # Kernels must ask for Intel's AMX before they first use it.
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
