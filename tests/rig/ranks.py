"""Run each module's checks on its `SIZES` of ranks: `python -m tests.rig.ranks FOLDER`.

The ranks are forks, so torch is loaded once. Each writes a line for a check that it has passed.
"""

import os
import socket
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

import tensorbid.hvd as hvd
from node.system.heap import finish_loading, start_loading
from tests.rig import collective_checks, join_checks, process_set_checks, training_checks

MODULES = (collective_checks, training_checks, process_set_checks, join_checks)


def run_rank(folder, rank, size, listener):
    port = listener.getsockname()[1]
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if size > 1:
        os.environ["TENSORBID_HOME"] = str(Path(folder, "home"))
        os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    if size > 1 and rank == 0:
        how = {"wait_for_workers": False, "multi_tenant": True}
        _store = dist.TCPStore(
            "127.0.0.1", port, None, True, master_listen_fd=listener.detach(), **how
        )
    warnings.simplefilter("error")
    # Torch 2.11 says this even to a caller that has made its choice.
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (rank, size, rank, size)
    with Path(folder, f"{size}-{rank}").open("w", buffering=1) as passed:
        for module in MODULES:
            for name, check in list(vars(module).items()):
                if name.startswith("check_") and size in module.SIZES:
                    check(rank, size)
                    print(name, file=passed)
    hvd.shutdown()


def main():
    torch.set_num_threads(1)
    start_loading()
    finish_loading()
    for size in sorted({size for module in MODULES for size in module.SIZES}):
        children = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(size):
                if not (child := os.fork()):
                    return run_rank(sys.argv[1], rank, size, listener)
                children.append(child)
        if any([os.waitpid(child, 0)[1] for child in children]):  # noqa: C419
            sys.exit(f"A rank of {size} failed.")
    return None


if __name__ == "__main__":
    main()
