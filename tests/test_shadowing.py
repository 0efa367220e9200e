"""A user's files may have the names of our top-level packages."""

import subprocess
import sys

import pytest

from market.base.errors import InputError
from node.poster.usercode import UserFiles


def run_beside(folder, file):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("SIZE = 3\n")
    (folder / "script.py").write_text("import tensorbid\n")
    command = [sys.executable, folder / "script.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("file", ["market.py", "ledger.py", "node.py", "node/__init__.py"])
def test_a_file_that_hides_a_package_is_named(tmp_path, file):
    assert f"{tmp_path / file} hides Tensorbid's" in run_beside(tmp_path, file).stderr


@pytest.mark.parametrize("file", ["cli.py", "market/prices.csv"])
def test_other_files_are_no_trouble(tmp_path, file):
    assert run_beside(tmp_path, file).returncode == 0


def test_a_job_file_that_imports_such_a_sibling_is_told_why_it_fails(tmp_path):
    (tmp_path / "market.py").write_text("SIZE = 3\n")
    (tmp_path / "model.py").write_text("from market import SIZE\n")
    with UserFiles() as files, pytest.raises(InputError, match=r"rename your market\.py"):
        files.function(f"{tmp_path / 'model.py'}:build")
