from types import SimpleNamespace

import pytest
from pydantic import ValidationError
from urllib3 import HTTPResponse

from market.base.blobs import CHUNK_BYTES, digest_of
from market.protocol.published import Published, PublishedFile
from node.blobs import job_blobs
from node.blobs.hub import Hub
from node.blobs.job_blobs import JobBlobs
from node.blobs.store import BlobStore, PartialBlob, manifest_of_file
from tests.hubs import NEW, open_hub
from tests.parties import make_spec, make_terms, named

WEIGHTS, WORK = bytes(range(256)) * 9000, b"work"
FILE = PublishedFile(repository="acme/open", commit=NEW, name="model.safetensors")
LIST = Published(files={digest_of(WEIGHTS): FILE}).encode()


@pytest.fixture
def hub(tmp_path):
    (tmp_path / NEW).mkdir()
    (tmp_path / NEW / FILE.name).write_bytes(WEIGHTS)
    with open_hub(tmp_path) as server:
        yield server


@pytest.fixture
def from_peers(tmp_path, monkeypatch):
    """Fetch a job's inputs, and return whether its weights had to come from a peer."""

    async def transfer(_peers, store, name, *_):
        (data,) = (each for each in served if digest_of(each) == name.blob)
        asked.append(data)
        store.write(data)
        return len(data)

    async def fetch(hub, listed=LIST):
        served.append(listed)
        inputs = {"inputs": (digest_of(WEIGHTS), digest_of(listed)), "published": digest_of(listed)}
        spec = make_spec(work=digest_of(WORK), max_blob_bytes=len(WEIGHTS), **inputs)
        posting, store = SimpleNamespace(spec=spec, terms=make_terms()), BlobStore(tmp_path / "job")
        await JobBlobs(named("job"), posting, store, None, None, None, hub).fetch_inputs([None])
        assert store.read(digest_of(WEIGHTS)) == WEIGHTS
        assert len(list(store.folder.iterdir())) == 3
        return WEIGHTS in asked

    served, asked = [WEIGHTS, WORK], []
    monkeypatch.setattr(job_blobs, "fetch_blob", transfer)
    return fetch


async def test_weights_come_from_the_hub_without_the_operators_password(
    hub, from_peers, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login operator password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert not await from_peers(Hub(hub.url))
    assert hub.asked == [("GET", f"/acme/open/resolve/{NEW}/model.safetensors", None)]


@pytest.mark.parametrize("content", [None, b"!", WEIGHTS[::-1], WEIGHTS + b"!"], ids=range(4))
async def test_peers_give_what_the_hub_lacks_or_gets_wrong(hub, from_peers, tmp_path, content):
    path = tmp_path / NEW / FILE.name
    path.unlink() if content is None else path.write_bytes(content)
    assert await from_peers(Hub(hub.url))


async def test_a_node_with_no_hub_asks_only_peers(from_peers):
    assert await from_peers(None)


async def test_a_list_that_names_another_place_is_ignored(hub, from_peers):
    assert await from_peers(Hub(hub.url), LIST.replace(b"acme/open", b"../../api"))
    assert not hub.asked


@pytest.mark.parametrize(
    "repository", ["a/../b", "/a", "a/b/c", "a?b", "@a", "a/b\n", "..", "a%2fb"]
)
def test_a_poster_can_name_nothing_but_a_models_file(repository):
    with pytest.raises(ValidationError):
        PublishedFile(repository=repository, commit=NEW, name=FILE.name)


def test_the_list_of_published_files_must_be_an_input():
    with pytest.raises(ValidationError, match="one of the inputs"):
        make_spec(inputs=(named("weights"),), published=named("the first task's state"))


async def test_what_a_slow_hub_has_sent_is_left_for_peers_to_finish(hub, tmp_path, monkeypatch):
    def read_then_wait(response, *arguments, **options):
        clock.now += response.tell() > CHUNK_BYTES
        return read(response, *arguments, **options)

    clock, read = SimpleNamespace(now=0, monotonic=lambda: clock.now), HTTPResponse.read1
    monkeypatch.setattr("node.blobs.hub.time", clock)
    monkeypatch.setattr(HTTPResponse, "read1", read_then_wait)
    store, manifest = BlobStore(tmp_path / "job"), manifest_of_file(tmp_path / NEW / FILE.name)
    assert not await Hub(hub.url).fetch(FILE, manifest.digest, store, len(WEIGHTS), 0.5)
    assert PartialBlob(store, manifest).missing() == [1, 2]
