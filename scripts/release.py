"""Builds dist/ from the last commit, and runs the demo from installs of it, as a newcomer would.

It uses the standard library alone, so that nothing of the checkout's own environment can help.
"""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_SECONDS = 1800
_DROPPED = ("PYTHON", "TENSORBID_", "VIRTUAL_ENV", "XDG_")
_MADE_FOR_SDIST = ("PKG-INFO", "setup.cfg", "tensorbid.egg-info/")


def main() -> None:
    os.umask(0o022)
    stranger = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    if stranger and not can_run_python(stranger):
        sys.exit(f"Only root can run {sys.executable}. Try `make release PYTHON=/usr/bin/python3`.")
    with tempfile.TemporaryDirectory(prefix="tensorbid-release-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        clone = folder / "clone"
        run("git", "clone", "--quiet", ROOT, clone)
        wheel, sdist = build(clone, folder)

        say("Installing the wheel in a new environment.")
        run(sys.executable, "-m", "venv", folder / "venv")
        pip = folder / "venv" / "bin" / "pip"
        run(pip, "install", "--quiet", wheel)
        demo(folder, "wheel")
        if stranger:
            demo(folder, "wheel-not-root", stranger)

        run(pip, "uninstall", "--quiet", "--yes", "tensorbid")
        run(pip, "install", "--quiet", f"git+{clone.as_uri()}")
        demo(folder, "git-url")

        shutil.rmtree(ROOT / "dist", ignore_errors=True)
        (ROOT / "dist").mkdir()
        for file in (wheel, sdist):
            say(f"{shutil.copy(file, ROOT / 'dist')}: {file.stat().st_size:,} bytes")


def build(clone: Path, folder: Path) -> tuple[Path, Path]:
    say("Building an sdist, a wheel from it, and a wheel from the source.")
    run(sys.executable, "-m", "venv", folder / "tools")
    python = folder / "tools" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "build", "setuptools>=77")
    command = (python, "-m", "build", "--no-isolation", clone, "--outdir")
    run(*command, folder / "dist")
    run(*command, folder / "direct", "--wheel")
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")

    tracked = set(run("git", "-C", clone, "ls-files", "-z").split("\0")[:-1])
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    expect_same(
        "The sdist and the commit",
        {name for name in names if not name.startswith(_MADE_FOR_SDIST)},
        {name for name in tracked if not name.startswith(".")},
    )
    expect_same("The two wheels", contents(wheel), contents(folder / "direct" / wheel.name))
    return wheel, sdist


def demo(folder: Path, name: str, user: pwd.struct_passwd | None = None) -> None:
    """In an empty folder, with an empty home and no anvil."""
    place = folder / name
    place.mkdir()
    if user:
        os.chown(place, user.pw_uid, user.pw_gid)
    searched = (each for each in os.get_exec_path() if not shutil.which("anvil", path=each))
    variables = {"TENSORBID_HOME": str(place / "home"), "PATH": os.pathsep.join(searched)}
    if user:
        variables |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    say(f"Running the demo: {name}.")
    start = time.monotonic()
    command = (folder / "venv" / "bin" / "tensorbid", "demo", "--json")
    summary = json.loads(run(*command, cwd=place, variables=variables, **acting_as(user)))
    accuracy, seconds = summary["metrics"]["accuracy"], time.monotonic() - start
    if summary["state"] != "done" or accuracy < 0.9 or not Path(summary["model"]).is_file():
        sys.exit(f"The demo fell short: {summary}")
    say(f"Passed in {seconds:.0f} s, with {accuracy:.1%} held-out accuracy.")


def can_run_python(user: pwd.struct_passwd) -> bool:
    try:
        command = [sys.executable, "-I", "-c", "import venv"]
        subprocess.run(command, check=True, cwd="/", timeout=_SECONDS, **acting_as(user))
    except (PermissionError, subprocess.CalledProcessError):
        return False
    return True


def acting_as(user: pwd.struct_passwd | None) -> dict[str, Any]:
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}


def contents(wheel: Path) -> set[str]:
    with zipfile.ZipFile(wheel) as archive:
        return {f"{file.filename} ({file.CRC:08x})" for file in archive.infolist()}


def expect_same(what: str, first: set[str], second: set[str]) -> None:
    if first != second:
        sys.exit(f"{what} differ in: {', '.join(sorted(first ^ second))}")


def run(*command: str | Path, variables: dict[str, str] | None = None, **options: Any) -> str:
    """Returns stdout. Errors and progress go to this process's stderr."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(_DROPPED)}
    options = {"cwd": "/", "env": kept | (variables or {}), "timeout": _SECONDS} | options
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}`{' '.join(map(str, command))}` failed.")
    return str(done.stdout)


def say(text: str) -> None:
    print(f"== {text}", flush=True)


if __name__ == "__main__":
    main()
