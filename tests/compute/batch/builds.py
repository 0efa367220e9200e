"""Build the programs that the tests run, from source."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import wasmtime

EXAMPLES = Path(__file__).parents[3] / "examples"
MISCHIEF = Path(__file__).with_name("mischief.c")
_BUILT = shutil.ignore_patterns("*.wasm", "*.tar", "out")


def build_example(folder, name):
    """Run the example's `make` in a copy, and return its job.toml. Texts are in data/chapters."""
    for each in {"wasm", name}:
        shutil.copytree(EXAMPLES / each, folder / each, ignore=_BUILT, dirs_exist_ok=True)
    image = f"IMAGE=localhost/test-{abs(hash(folder))}"
    _run("make", "--silent", "-C", folder / name, image)
    return folder / name / "job.toml"


def compile_wasm(source, folder):
    _run("clang-14", "--target=wasm32-wasi", "-O1", "-s", "-o", folder / "program.wasm", source)
    return (folder / "program.wasm").read_bytes()


def compile_static(source, folder):
    _run("cc", "-static", "-O1", "-s", "-o", folder / "program", source)
    return folder / "program"


def assemble(body, more="", pages=1):
    """Build a command whose `_start` is `body`, which is in WebAssembly's text format."""
    text = f'(module {more} (memory {pages}) (func (export "_start") {body}))'
    return bytes(wasmtime.wat2wasm(text))


def tar_of(members):
    """Each value is a file's bytes, or the attributes of another kind of member."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, value in members.items():
            member, data = tarfile.TarInfo(name), value if isinstance(value, bytes) else b""
            member.size, member.mode = len(data), 0o755
            for key in () if isinstance(value, bytes) else value:
                setattr(member, key, value[key])
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def save_image(path, *layers, machine="amd64", **config):
    """Make an image archive in the format of `docker save`."""
    files = {f"{number}.tar": tar_of(layer) for number, layer in enumerate(layers)}
    manifest = [{"Config": "config.json", "RepoTags": ["postgres:latest"], "Layers": list(files)}]
    facts = {"architecture": machine, "os": "linux", "config": config}
    files |= {"manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(tar_of(files | {"config.json": json.dumps(facts).encode()}))
    return path


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
