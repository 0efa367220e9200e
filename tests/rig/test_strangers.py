"""A stranger who reaches the ranks' ports can stop a start, and do nothing more."""

import io
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from market.base.errors import InputError
from node.rig.authentication import EncryptedStore, Key, StrangerError, check_connections
from node.rig.secret import SECRET_VARIABLE, load_secret
from tests.commands import ROOT

SECONDS = timedelta(seconds=60)
SCRIPT = """
import os, sys, pathlib, torch, torch.distributed as dist, tensorbid.hvd as hvd

class Deed:
    def __reduce__(self):
        return pathlib.Path(sys.argv[1]).touch, ()

if sys.argv[2] == "own group":
    dist.init_process_group("gloo")
hvd.init()
hvd.broadcast_object(Deed() if hvd.rank() else None, root_rank=1)
"""
MINER = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from node.worker.rig import group
from node.worker.calls import Introductions, RigPlace

entries, barrier = {}, threading.Barrier(2, timeout=60)
group._stop_listening = list  # It would close the other thread's socket too.

def introduce(rank, own):
    entries.update(own.entries)
    barrier.wait()
    heard = dict(entries)
    barrier.wait()
    # The stranger finds the ports, as a scan would, but hears nothing else that the node passes on.
    guesses = {key: "00" for key in heard if rank and "nonce" in key}
    return Introductions(entries=heard | guesses)

def join(rank):
    alike = {"ranks": 2, "neighbours": 1, "address": "127.0.0.1", "backend": "gloo", "min_gain": 0}
    return group.RankGroup(RigPlace(rank=rank, **alike), "cpu", lambda own: introduce(rank, own))

with ThreadPoolExecutor(2) as pool:
    print([pool.submit(join, rank) for rank in range(2)][0].exception())
"""


def launch(folder, secrets, mode):
    """Start two ranks as torchrun would, and return the first one's exit code and stderr."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    how = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    _store = dist.TCPStore("127.0.0.1", port, None, True, **how)
    common = os.environ | {
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"},
        **{"WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"},
    }
    command = [sys.executable, "-c", SCRIPT, folder / "done", mode]
    start = partial(subprocess.Popen, command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    ranks = [start(env=common | own | {"RANK": str(rank)}) for rank, own in enumerate(secrets)]
    try:
        said = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return ranks[0].returncode, said[0]


@pytest.mark.slow
def test_another_users_process_cannot_join_and_its_pickle_is_not_loaded(tmp_path):
    homes = [{"TENSORBID_HOME": str(tmp_path / name)} for name in ("owner", "stranger")]
    code, said = launch(tmp_path, homes, "")
    assert not (tmp_path / "done").exists()
    assert code == 1
    assert "Rank 1 does not have the secret of rank 0. Give every host the same" in said

    shared = [home | {SECRET_VARIABLE: "0123456789abcdef"} for home in homes]
    assert launch(tmp_path, shared, "own group") == (0, "")
    assert (tmp_path / "done").exists()


@pytest.mark.slow
def test_a_miners_rank_refuses_a_stranger_that_has_found_its_port():
    said = subprocess.check_output([sys.executable, "-c", MINER], cwd=ROOT, text=True, timeout=200)
    assert said == "a stranger connected in the place of a rank\n"


@pytest.mark.parametrize(("material", "name"), [(b"other", "group"), (b"key", "earlier group")])
def test_a_connection_needs_a_proof_made_for_it(material, name):
    store, both = dist.HashStore(), threading.Barrier(2, timeout=60)

    def join(rank, key, name):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group = dist.ProcessGroupGloo(store, rank, 2, options)
        try:
            check_connections(group, key, name, SECONDS)
        finally:
            both.wait()

    with ThreadPoolExecutor(2) as pool:
        honest = pool.submit(join, 0, Key(b"key"), "group")
        pool.submit(join, 1, Key(material), name)
        with pytest.raises(StrangerError, match="in the place of rank 1"):
            honest.result()


def test_the_store_shows_a_stranger_nothing_and_takes_nothing_from_one():
    plain = dist.HashStore()
    store = EncryptedStore(plain, Key(b"key"))
    store.set("rank 0", b"10.0.0.1:4000")
    assert store.get("rank 0") == b"10.0.0.1:4000"
    assert b"10.0.0.1" not in plain.get("rank 0")
    for planted in (b"", b"10.6.6.6:4000", plain.get("rank 0")):
        plain.set("rank 1", planted)
        with pytest.raises(StrangerError, match="rendezvous store"):
            store.get("rank 1")


def test_an_object_that_was_changed_or_is_from_another_run_is_not_loaded():
    key, earlier = (Key.agree(b"secret", dist.HashStore(), 0, 1) for _ in range(2))
    pickle.dump("hello", file := io.BytesIO())
    signed = key.sign(file)
    assert pickle.load(key.verify(signed)) == "hello"
    changed = signed.clone()
    changed[14] ^= 1
    for wrong in ((key, changed), (key, signed[:5]), (earlier, signed)):
        with pytest.raises(StrangerError, match="no rank had signed"):
            Key.verify(*wrong)


def test_ranks_with_no_launcher_share_a_secret_that_only_their_user_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBID_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: load_secret(), range(8)))) == 1
    assert [(file.name, file.stat().st_mode & 0o77) for file in tmp_path.iterdir()] == [
        ("rig.key", 0)
    ]
    monkeypatch.setenv(SECRET_VARIABLE, "password")
    with pytest.raises(InputError, match="needs 16 characters"):
        load_secret()
