"""Set up Debian's Python for 64-bit ARM in a folder, with our kernels, to run under qemu."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

SOURCE = Path(__file__).parents[2]
PACKAGES = ("numpy", "pydantic", "blake3", "safetensors", "py-ecc", "coincurve", "safe-pysha3")
PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


def run(*command, **options):
    subprocess.run(
        list(map(str, command)), check=True, timeout=1200, stdout=subprocess.DEVNULL, **options
    )


def unpack_python(root):
    """Use apt with a state of its own, so that the system's stays as it is."""
    state = root / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures::": "arm64", "Dir::Cache": state}
    settings |= {"Dir::State": state, "Dir::State::status": state / "status"}
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for archive in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", archive, root)


def install_packages(root):
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    target = ["--target", root / "packages", "--python-version", version, "--only-binary=:all:"]
    locked = ["--constraint", SOURCE / "requirements.lock", "--no-compile"]
    platforms = [f"--platform={name}" for name in PLATFORMS]
    run(sys.executable, "-m", "pip", "install", "-q", *target, *locked, *platforms, *PACKAGES)


def copy_source(target):
    """Copy the source, and compile the kernels as `setup.py` would on such a machine."""
    for name in ("market", "tests"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(SOURCE / name, target / name, ignore=ignored, dirs_exist_ok=True)
    with (
        mock.patch("setuptools.setup") as setup,
        mock.patch("platform.machine", return_value="aarch64"),
    ):
        runpy.run_path(SOURCE / "setup.py")
    for each in setup.call_args.kwargs["ext_modules"]:
        built = target / f"{each.name.replace('.', '/')}.so"
        flags = [*each.extra_compile_args, "-shared", "-fPIC", "-lm"]
        run("aarch64-linux-gnu-gcc", *each.sources, *flags, "-o", built)


def arm_python(root):
    """Return the command that starts that Python, and the options to run it with."""
    if not (root / "packages").exists():
        unpack_python(root)
        install_packages(root)
    copy_source(root / "source")
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, root / "usr/bin/python3"]
    variables = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(root / "packages")}
    return command, {"cwd": root / "source", "env": os.environ | variables}
