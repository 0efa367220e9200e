"""The ranks of a Horovod script talk through authenticated groups and signed objects."""

import io
import os
import pickle
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from node.rig.authentication import EncryptedStore, Key, StrangerError, check_connections
from node.rig.secret import SECRET_ADVICE, load_secret

PATIENCE = timedelta(minutes=30)
"""A rank waits this long for the others, one of which may be scoring or saving the model."""

_generations = count()


class RankPeers:
    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        """Meet the others in `store`. Raise `StrangerError` unless all have this rank's secret."""
        # The store outlives a shutdown or a restart, and still holds what was written before it.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        plain = dist.PrefixStore(f"hvd{restarts}.{next(_generations)}", store)
        self.key = Key.agree(load_secret(), plain, rank, ranks)
        self.store = EncryptedStore(plain, self.key)
        self._groups = count()
        self.may_overlap = True
        """Whether gradients may be sent during the backward pass, beside another group's calls."""
        self.store.set(f"greeting {rank}", b"")
        for other in range(ranks):
            try:
                self.store.get(f"greeting {other}")
            except StrangerError:
                raise StrangerError(
                    f"Rank {other} does not have the secret of rank {rank}. {SECRET_ADVICE}"
                ) from None

    def new_group(self) -> dist.ProcessGroup:
        """Return a group of all the ranks, each of which has proved itself on it."""
        # A group meets in the default group's store, which is plain if the script made that group.
        known, default = dist.distributed_c10d._world.pg_map, dist.group.WORLD
        assert default is not None
        backend, store = known[default]
        known[default] = backend, self.store
        try:
            group: dist.ProcessGroup = dist.new_group(timeout=PATIENCE)
        finally:
            known[default] = backend, store
        self.check(group)
        return group

    def check(self, group: dist.ProcessGroup) -> None:
        """Check gloo's connections. NCCL itself admits only the ranks that can read the store."""
        name = str(next(self._groups))
        if "gloo" in dist.get_backend_config(group):
            interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
            check_connections(group, self.key, name, PATIENCE, interfaces)

    def gather(self, own: object, group: dist.ProcessGroup) -> list[Any]:
        """Return every rank's object, in the order of the ranks."""
        file = io.BytesIO()
        pickle.dump(own, file)
        device = dist.distributed_c10d._get_object_coll_device(group)
        data = self.key.sign(file).to(device)
        lengths = [torch.tensor([len(data)], device=device) for _ in range(group.size())]
        dist.all_gather(lengths, lengths[0].clone(), group)
        sizes = [int(length) for length in lengths]
        parts = [data.new_empty(max(sizes)) for _ in sizes]
        dist.all_gather(parts, torch.cat([data, data.new_zeros(max(sizes) - len(data))]), group)
        signed = (part[:size].cpu() for part, size in zip(parts, sizes, strict=True))
        return [pickle.load(self.key.verify(each)) for each in signed]
