import json

import pytest
from eth_account import Account

from ledger.books import Books
from ledger.keys import derive_secret, load_key, parse_key, password_path, save_key, stated_address
from market.base.errors import InputError
from tests.parties import MINER, POSTER


def test_the_books_file_survives_a_power_cut(tmp_path):
    with Books(tmp_path / "books.sqlite").database.engine.connect() as link:
        assert link.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert link.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_a_file_that_is_no_database_is_set_aside(tmp_path, caplog):
    (tmp_path / "books.sqlite").write_bytes(junk := b"not a database" * 100)
    assert Books(tmp_path / "books.sqlite").open_leases() == []
    (kept,) = tmp_path.glob("books.sqlite.damaged-*")
    assert (kept.read_bytes(), kept.name in caplog.text) == (junk, True)


def test_a_keystore_is_standard_private_and_never_overwritten(tmp_path):
    path = tmp_path / "key.json"
    save_key(MINER, path, password=None)
    assert (
        Account.decrypt(json.loads(path.read_text()), password_path(path).read_text()) == MINER.key
    )
    assert {file.stat().st_mode & 0o777 for file in (path, password_path(path))} == {0o600}
    with pytest.raises(InputError, match="is taken"):
        save_key(POSTER, path, password=None)
    assert stated_address(path) == load_key(path).address == MINER.address


def test_a_password_file_may_come_from_any_editor(tmp_path):
    path, password = tmp_path / "key.json", tmp_path / "secret.txt"
    path.write_text(json.dumps(Account.encrypt(MINER.key, "pässword ", iterations=2)))
    password.write_bytes("pässword \r\n".encode("utf-16"))
    assert load_key(path, password).address == MINER.address
    password.write_text("wrong")
    with pytest.raises(InputError, match="Wrong password"):
        load_key(path, password)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"crypto": 1}', '{"crypto": {}, "version": 3}'])
def test_a_damaged_keystore_is_named(tmp_path, text):
    (tmp_path / "key.json").write_text(text)
    with pytest.raises(InputError, match=r"key\.json"):
        load_key(tmp_path / "key.json", ask=lambda _: "")


def test_a_bad_private_key_is_not_repeated():
    with pytest.raises(InputError) as raised:
        parse_key("ab" * 31)
    assert "abab" not in str(raised.value)


def test_derived_secrets_differ_by_key_and_purpose():
    secrets = {derive_secret(key, purpose) for key in (MINER, POSTER) for purpose in "ab"}
    assert len(secrets) == 4
    assert derive_secret(MINER, "a") in secrets
