import os
import sys

from node.poster.usercode import UserFiles


def test_a_file_that_is_rewritten_within_a_second_is_read_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for width in (16, 32):
        (path := tmp_path / "model.py").write_text(f"def build():\n    return {width}\n")
        os.utime(path, (1e9, 1e9))
        with UserFiles() as files:
            assert files.function(f"{path}:build")() == width
