"""What the machine's other users can read of a home."""

import os
import stat

import pytest

from market.base.blobs import CHUNK_BYTES, Manifest
from market.base.files import write_file
from node.blobs.cache import BlobCache
from node.blobs.store import BlobStore, PartialBlob
from node.system.home import Home


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_home_is_closed_to_other_users_whether_it_is_new_or_old(tmp_path):
    (old := tmp_path / "old").mkdir(0o755)
    write_file(Home(tmp_path / "a" / "new").network, b"")
    assert [mode(tmp_path / "a" / "new"), mode(Home(old).root)] == [0o700, 0o700]
    assert mode(tmp_path / "a") == 0o755


def test_a_folder_that_all_users_share_is_not_taken_from_them(tmp_path):
    tmp_path.chmod(0o1777)
    assert mode(Home(tmp_path).root) == 0o1777


def test_blobs_are_their_owners_alone_however_they_arrive(tmp_path):
    (tmp_path / "blobs").mkdir(0o755)
    store = BlobStore(tmp_path / "blobs")
    store.write(b"written")
    (tmp_path / "taken").write_bytes(b"adopted")
    store.adopt(tmp_path / "taken")
    PartialBlob(store, Manifest.of([bytes(CHUNK_BYTES), b"1"])).missing()
    BlobCache(tmp_path / "cache", 100)
    assert [mode(path) for path in store.folder.iterdir()] == [0o600] * 3
    assert [mode(store.folder), mode(tmp_path / "cache")] == [0o700, 0o700]


def test_an_output_follows_its_users_umask(tmp_path):
    write_file(tmp_path / "open", b"")
    os.umask(0o077)
    write_file(tmp_path / "closed", b"")
    assert [mode(tmp_path / "open"), mode(tmp_path / "closed")] == [0o644, 0o600]
