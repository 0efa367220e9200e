import gzip
import io
import tarfile

import pytest

from market.base.errors import InputError, TaskError
from market.compute.batch.images import ImageEntry, pack_files, write_tar
from market.compute.batch.work import ContainerWork
from market.settings.limits import is_image_name
from node.poster.batch import archives
from node.poster.batch.archives import read_archive
from node.worker.containers.settings import Containers
from tests.compute.batch.builds import save_image, tar_of

DIGEST = "@sha256:" + "0" * 64
LOCALHOST = [b"127.0.0.1", b"localhost"]
FOLDER = {"type": tarfile.DIRTYPE}


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


def unpacked(blob):
    """Return what the engine is given."""
    write_tar(blob, packed := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        assert {(each.uid, each.mode & ~0o111) for each in tar} == {(0, 0o644)}
        found = {
            each.name: tar.extractfile(each).read() if each.isreg() else each.linkname or "/"
            for each in tar
        }
    assert (found.pop("etc"), found.pop("etc/hosts").split()[:2]) == ("/", LOCALHOST)
    return found


def test_layers_are_flattened_and_only_plain_files_are_left(tmp_path, store):
    below = {
        "./usr/bin/old": b"1",
        "usr/bin/kept": b"2",
        "bin": link("/usr/../../usr/bin"),
        "cache/stale": b"3",
        "su": {"mode": 0o4700, "uid": 7},
        "disk": {"type": tarfile.BLKTYPE},
        "proc": link("/elsewhere"),
    }
    above = {
        "usr/bin/.wh.old": b"",
        "bin/new": b"4",
        "cache/fresh": b"5",
        "cache/.wh..wh..opq": b"",
        "usr/bin/twin": link("bin/kept", tarfile.LNKTYPE),
    }
    config = {"Entrypoint": ["a"], "Cmd": ["b"], "Env": ["A=1"], "Volumes": {"/data": {}}}
    image = read_archive(save_image(tmp_path / "a.tar", below, above, **config), store.write)
    assert (image.command, image.environment, image.directory) == (("a", "b"), ("A=1",), None)
    assert unpacked(store.read(image.files)) == {
        "bin": "/usr/../../usr/bin",
        "cache": "/",
        "cache/fresh": b"5",
        "su": b"",
        "usr": "/",
        "usr/bin": "/",
        "usr/bin/kept": b"2",
        "usr/bin/new": b"4",
        "usr/bin/twin": "usr/bin/kept",
    }
    (tmp_path / "a.tgz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    assert read_archive(tmp_path / "a.tgz", store.write) == image


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        ({"../escape": b""}, "outside the image"),
        ({"a": link("b"), "b": link("a"), "a/file": b""}, "as a folder"),
        ({"file": b"", "file/inner": b""}, "as a folder"),
        ({"twin": link("/etc/shadow", tarfile.LNKTYPE)}, "which it lacks"),
        ({"d/" * 200 + "file": b""}, "too long"),
        ({"caf\udce9": b""}, "not UTF-8"),
        ({"large": bytes(1001)}, "unpacks to over"),
    ],
)
def test_a_bad_layer_is_refused(tmp_path, store, monkeypatch, layer, complaint):
    monkeypatch.setattr(archives, "MAX_IMAGE_BYTES", 1000)
    with pytest.raises(InputError, match=complaint):
        read_archive(save_image(tmp_path / "image.tar", layer), store.write)


def test_what_is_not_one_linux_image_is_refused(tmp_path, store):
    whole = save_image(tmp_path / "whole.tar", {"file": bytes(50_000)}).read_bytes()
    for data, complaint in [
        (b"", "not an image archive"),
        (whole[:20_000], "cut short"),
        (tar_of({"bin/sh": b""}), "podman save"),
        (tar_of({"manifest.json": b"[]"}), "holds 0 images"),
        (tar_of({"manifest.json": b"[" * 100_000}), "does not describe"),
        (save_image(tmp_path / "s390.tar", {}, machine="s390x").read_bytes(), "--platform"),
    ]:
        (tmp_path / "image.tar").write_bytes(data)
        with pytest.raises(InputError, match=complaint):
            read_archive(tmp_path / "image.tar", store.write)
    with pytest.raises(InputError, match="Check the path"):
        read_archive(tmp_path / "missing.tar", store.write)


@pytest.mark.parametrize(
    "entries",
    [
        [("../escape", "file", "")],
        [("/etc", "folder", "")],
        [("..", "folder", "")],
        [("etc", "link", "/etc"), ("etc/passwd", "file", "")],
        [("etc", "link", "/etc"), ("etc", "folder", "")],
        [("key", "alias", "/etc/shadow")],
        [("way", "link", "/etc/shadow"), ("key", "alias", "way")],
        [("proc", "link", "/")],
        [(".wh..wh..opq", "file", "")],
    ],
)
def test_a_node_refuses_files_that_could_lead_out_of_the_image(entries):
    listed = [ImageEntry(path=path, kind=kind, target=target) for path, kind, target in entries]
    with pytest.raises(TaskError, match="may not hold"):
        write_tar(pack_files(listed, []), io.BytesIO())


def test_a_node_refuses_sizes_that_the_blob_does_not_have():
    with pytest.raises(TaskError, match="not as long"):
        write_tar(pack_files([ImageEntry(path="a", kind="file", size=1 << 40)], []), io.BytesIO())


@pytest.mark.parametrize(
    "name",
    [
        "example.org/tool:latest",
        "tool" + DIGEST,
        "team/tool" + DIGEST,
        "--privileged" + DIGEST,
        "docker-archive:/etc/a.tar" + DIGEST,
        "example.org/team/../tool" + DIGEST,
        "example.org/tool" + DIGEST + "\n",
    ],
)
def test_an_image_is_named_by_registry_and_digest_alone(name):
    assert not is_image_name(name)
    sound = ContainerWork(image="example.org/tool" + DIGEST)
    with pytest.raises(TaskError):
        ContainerWork.read(sound.model_copy(update={"image": name}).encode())


def test_only_the_operators_registries_are_allowed():
    settings = Containers(engine="podman", registries=("https://Example.org/team/",))
    assert settings.allows("example.org/team/tool" + DIGEST)
    for other in ("example.org/teammate/tool", "example.org.example.com/team/tool"):
        assert not settings.allows(other + DIGEST)
    assert not Containers(engine="podman").allows("localhost/tool" + DIGEST)
