"""Cached inputs outlive their job. The transfer is faked, and counts what it is asked for."""

from types import SimpleNamespace

import pytest

from market.base.blobs import digest_of
from market.base.errors import PeerError
from node.blobs import cache as cache_module
from node.blobs import job_blobs
from node.blobs.cache import BlobCache
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore
from tests.parties import POSTER, STRANGER, make_spec, make_terms, named

WORK, A, B, C = b"work", b"a" * 100, b"b" * 100, b"c" * 100


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Return the bytes of inputs that a new job has to fetch, and then end that job."""

    async def transfer(_peers, store, name, sources, _limit, _helpers):
        for data in sources:
            if digest_of(data) == name.blob:
                store.write(data)
                return len(data)
        raise PeerError("no peer has it")

    async def nobody():
        return []

    async def run_job(data, poster=POSTER, limit=250, is_served=True, stage_limit=None):
        spec = make_spec(work=digest_of(WORK), inputs=(digest_of(data),))
        spec = spec.model_copy(update={"max_blob_bytes": stage_limit or spec.max_blob_bytes})
        posting = SimpleNamespace(spec=spec, terms=make_terms(poster=poster.address))
        store, cache = BlobStore(tmp_path / "job"), BlobCache(tmp_path / "cache", limit)
        blobs = JobBlobs(named("job"), posting, store, None, cache, nobody)
        try:
            await blobs.fetch_inputs([WORK, data] if is_served else [WORK])
            if stage_limit:
                await blobs.fetch_stage([digest_of(data)], None, [])
            assert store.read(digest_of(data)) == data
        finally:
            store.remove()
        return blobs.traffic.data - len(WORK)

    monkeypatch.setattr(job_blobs, "fetch_blob", transfer)
    return run_job


async def test_an_input_travels_once_for_each_poster(fetched):
    assert [await fetched(A), await fetched(A, is_served=False)] == [100, 0]
    with pytest.raises(PeerError, match="no peer has it"):
        await fetched(A, STRANGER, is_served=False)
    assert await fetched(A, STRANGER) == 100


async def test_a_stage_takes_no_cached_blob_that_its_verifiers_would_refuse(fetched):
    assert [await fetched(A), await fetched(A, stage_limit=100)] == [100, 0]
    with pytest.raises(PeerError, match="over the job's limit"):
        await fetched(A, stage_limit=99)


async def test_a_damaged_copy_is_dropped_and_fetched_again(fetched, tmp_path):
    await fetched(A)
    (copy,) = (tmp_path / "cache").iterdir()
    copy.write_bytes(B)
    assert [await fetched(A), await fetched(A)] == [100, 0]


@pytest.mark.parametrize(("limit", "blobs"), [(250, 9), (900, 2)])
async def test_the_least_recently_used_goes_first(fetched, monkeypatch, limit, blobs):
    monkeypatch.setattr(cache_module, "MAX_CACHED_BLOBS", blobs)
    sizes = [await fetched(data, limit=limit) for data in (A, B, A, C, A, B)]
    assert sizes == [100, 100, 0, 100, 0, 100]


async def test_a_blob_past_the_limit_displaces_nothing_and_a_lower_limit_holds(fetched):
    assert [await fetched(data) for data in (A, B * 3, B * 3, A)] == [100, 300, 300, 0]
    assert await fetched(A, limit=0) == 100
