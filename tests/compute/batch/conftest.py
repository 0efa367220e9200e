import platform

import pytest

from market.compute.batch.work import ContainerWork
from node.blobs.store import BlobStore
from node.poster.batch.archives import read_archive
from tests.compute.batch.builds import MISCHIEF, compile_static, compile_wasm, save_image


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return BlobStore(tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="package")
def module(tmp_path_factory):
    return compile_wasm(MISCHIEF, tmp_path_factory.mktemp("wasm"))


@pytest.fixture(scope="package")
def binary(tmp_path_factory):
    return compile_static(MISCHIEF, tmp_path_factory.mktemp("static"))


@pytest.fixture(scope="package")
def contained(binary, store):
    """Return the work of a job whose image holds `binary`."""
    machine = "arm64" if platform.machine() == "aarch64" else "amd64"
    layer = {"mischief": binary.read_bytes()}
    path = save_image(binary.with_suffix(".tar"), layer, machine=machine, Cmd=["/mischief"])
    image = read_archive(path, store.write)
    return ContainerWork(
        files=image.files, command=image.command, machine=machine, memory=32 << 20, processes=8
    )
