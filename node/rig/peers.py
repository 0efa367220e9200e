"""The ranks of a Horovod script talk through authenticated groups and signed objects."""

import copy
import io
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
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
        self._name = f"hvd{restarts}.{next(_generations)}"
        plain = dist.PrefixStore(self._name, store)
        self._rank, self.ranks = rank, list(range(ranks))
        self.key = Key.agree(load_secret(), plain, rank, ranks)
        self.store = EncryptedStore(plain, self.key)
        self._groups, self._subsets = count(), count()
        self.may_overlap = True
        """Whether gradients may be sent during the backward pass, beside another group's calls."""
        self.post("")
        for other in range(ranks):
            try:
                self.read_post(other)
            except StrangerError:
                raise StrangerError(
                    f"Rank {other} does not have the secret of rank {rank}. {SECRET_ADVICE}"
                ) from None

    def subset(self, ranks: Sequence[int]) -> "RankPeers":
        """Return the peers among `ranks`. Ranks outside them call this too, to keep one count."""
        peers = copy.copy(self)
        peers._name = f"{self._name}.set{next(self._subsets)}"
        peers.ranks, peers._groups = list(ranks), count()
        return peers

    def post(self, text: str) -> None:
        """Replace this rank's text in the store. This waits for no rank, and for no answer."""
        self.store.set(f"post {self._rank}", text)

    def read_post(self, rank: int) -> str:
        return self.store.get(f"post {rank}").decode()

    def new_group(self) -> dist.ProcessGroup:
        """Return a group of these ranks, each of which has proved itself on it."""
        # `dist.new_group` needs the ranks outside the group to call it too. It also meets in the
        # default group's store, which is plain if the script made that group.
        c10d, name = dist.distributed_c10d, f"{self._name}.{next(self._groups)}"
        assert dist.group.WORLD is not None
        group: dist.ProcessGroup = c10d._new_process_group_helper(
            len(self.ranks),
            self.ranks.index(self._rank),
            self.ranks,
            dist.get_backend(),
            self.store,
            name,
            timeout=PATIENCE,
            device_id=dist.group.WORLD.bound_device_id,
        )[0]
        c10d._world.pg_group_ranks[group] = {rank: n for n, rank in enumerate(self.ranks)}
        self.check(group)
        return group

    def check(self, group: dist.ProcessGroup) -> None:
        """Check gloo's connections. NCCL itself admits only the ranks that can read the store."""
        if "gloo" in dist.get_backend_config(group):
            interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
            check_connections(group, self.key, group.group_name, PATIENCE, interfaces)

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


def destroy_group(group: dist.ProcessGroup) -> None:
    # torch has forgotten the group if the whole world has been destroyed.
    with suppress(ValueError):
        dist.destroy_process_group(group)
