"""An agent runs torchrun for one host, until its ranks end or the launcher closes stdin."""

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import BinaryIO

from market.base.errors import TensorbidError
from node.rig.launch.hosts import interfaces
from node.rig.launch.messages import COMMAND_VARIABLE, HostOrder, report, versions
from node.rig.secret import SECRET_VARIABLE
from node.system.cores import count_cores
from node.system.heap import start_loading

_GRACE_SECONDS = 5
_RENDEZVOUS = "tensorbid"


def serve(order: HostOrder) -> bool:
    """Run this host's ranks, and return whether all of them succeeded."""
    import torch.distributed as dist
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    address = _own_address(order)
    _prepare(order, interfaces()[address])
    meeting, _store = order.meeting, None
    if meeting is None:
        # torchrun's own store would listen on every interface. It adopts one on the same port.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=1024)
        port = listener.getsockname()[1]
        how = {"wait_for_workers": False, "multi_tenant": True}
        _store = dist.TCPStore(address, port, None, True, master_listen_fd=listener.detach(), **how)
        meeting = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        report("listening", meeting)
    if os.environ.get("TENSORBID_DEBUG") != "1":
        logging.disable()
    flags = {
        "nnodes": order.hosts,
        "nproc-per-node": order.ranks,
        "rdzv-backend": _encrypt_rendezvous(order.secret),
        "rdzv-endpoint": meeting,
        "rdzv-conf": f"rank={order.number},timeout={order.start_seconds}",
        "local-addr": address,
        "log-dir": os.devnull,
        "shutdown-timeout": _GRACE_SECONDS,
    }
    rank = ["--no-python", sys.executable, "-P", "-m", "node.rig.launch.rank"]
    try:
        run(parse_args([*(f"--{name}={value}" for name, value in flags.items()), *rank]))
    except ChildFailedError as error:
        for index, (number, failure) in enumerate(error.failures.items()):
            # After the first, torchrun itself ends them with SIGTERM.
            if index == 0 or failure.exitcode != -signal.SIGTERM:
                report("exited", _describe_exit(failure.exitcode), number)
    except SignalException as error:
        report("refused", f"torchrun was stopped by {error.sigval.name}.")
    except dist.DistError as error:
        report(
            "refused", f"The hosts could not meet at {meeting}. Try --network-interface. {error}"
        )
    else:
        return True
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return False


def _encrypt_rendezvous(secret: str) -> str:
    """Register torchrun's static rendezvous with an encrypted store, and return its name."""
    from torch.distributed.elastic import rendezvous
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    from node.rig.authentication import EncryptedStore, Key

    class Encrypted(StaticTCPRendezvous):  # type: ignore[misc]
        def get_backend(self) -> str:
            return _RENDEZVOUS

        def next_rendezvous(self) -> rendezvous.RendezvousInfo:
            plain = super().next_rendezvous()
            store = EncryptedStore(plain.store, Key(secret.encode()))
            return rendezvous.RendezvousInfo(
                store, plain.rank, plain.world_size, plain.bootstrap_store_info
            )

    def create(given: rendezvous.RendezvousParameters) -> Encrypted:
        address, port = parse_rendezvous_endpoint(given.endpoint, -1)
        rank, seconds = (int(given.config[key]) for key in ("rank", "timeout"))
        return Encrypted(address, port, rank, given.max_nodes, given.run_id, seconds)

    rendezvous.rendezvous_handler_registry.register(_RENDEZVOUS, create)
    return _RENDEZVOUS


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"It exited with code {code}."
    hint = " Did memory run out?" * (code == -signal.SIGKILL)
    return f"It was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"


def _prepare(order: HostOrder, interface: str) -> None:
    try:
        os.chdir(order.folder)
    except OSError as error:
        raise TensorbidError(
            f"Cannot enter {order.folder}: {error.strerror}. Every host needs that folder."
        ) from None
    threads = max(count_cores() // order.ranks, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), "NCCL_SOCKET_IFNAME": interface}
    fixed = {"GLOO_SOCKET_IFNAME": interface, COMMAND_VARIABLE: json.dumps(order.command)}
    fixed[SECRET_VARIABLE] = order.secret
    os.environ.update(defaults | dict(os.environ) | order.variables | fixed)


def _own_address(order: HostOrder) -> str:
    """Return the IP address at which the other hosts reach this one."""
    if order.towards is None:
        return "127.0.0.1"
    own = interfaces()
    if order.interface:
        names = order.interface.split(",")
        if found := [address for address, name in own.items() if name in names]:
            return found[0]
        known = ", ".join(sorted(set(own.values())))
        raise TensorbidError(f"It has no interface {order.interface}, only {known}.")
    match os.environ.get("SSH_CONNECTION", "").split():
        case [_, _, address, _] if address in own:
            return address
    try:
        family, kind, _, _, place = socket.getaddrinfo(order.towards, 22, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # It sends nothing, and only picks a route.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise TensorbidError(
            f"It has no route to {order.towards}: {error.strerror}. Give --network-interface."
        ) from None


def _stop_when_closed(orders: BinaryIO) -> None:
    orders.read()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS + 1)
    os._exit(1)


def main() -> None:
    start_loading()
    orders = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Otherwise torch warns at each connection with no reverse DNS, and dumps a stack at a lost one.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch.distributed.run  # noqa: F401 - all hosts load it at once, before any order

    report("ready", versions())
    if not (line := orders.readline()):
        sys.exit(1)
    threading.Thread(target=_stop_when_closed, args=[orders], daemon=True).start()
    try:
        sys.exit(0 if serve(HostOrder(**json.loads(line))) else 1)
    except TensorbidError as error:
        report("refused", str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
