"""Deeply nested input raises an error, whatever was imported first. It never kills the process."""

import json
import subprocess
import sys

import pytest

from ledger.chain.endpoint import BadResponseFormat, _parse
from ledger.keys import _read_keystore
from market.base.errors import InputError
from market.settings.reading import load_settings
from node.operator.config import NodeConfig

DEEP = "[" * 60_000


@pytest.mark.parametrize(
    ("imports", "limit"),
    [
        ("import market.base, eth_keyfile", 1000),
        ("import py_ecc, market.base", 1000),
        ("sys.setrecursionlimit(3000); import market.base, py_ecc", 3000),
    ],
)
def test_py_ecc_does_not_raise_the_recursion_limit(imports, limit):
    script = f"import json, sys; {imports}; print(sys.getrecursionlimit()); json.loads('[' * 10**6)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert int(done.stdout) == limit
    assert "RecursionError" in done.stderr


def test_a_deeply_nested_keystore_is_refused(tmp_path):
    (tmp_path / "key.json").write_text(DEEP)
    with pytest.raises(InputError, match="is not a keystore"):
        _read_keystore(tmp_path / "key.json")


def test_a_deeply_nested_reply_of_an_endpoint_is_refused():
    with pytest.raises(BadResponseFormat):
        _parse(DEEP.encode())


@pytest.mark.parametrize("key", ["rate", "version", "limits"])
def test_a_config_is_refused_at_every_depth_near_the_limit(tmp_path, key):
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        (tmp_path / "config.json").write_text(f"{{{json.dumps(key)}: {'[' * depth}{']' * depth}}}")
        with pytest.raises(InputError):
            load_settings(tmp_path / "config.json", NodeConfig)
