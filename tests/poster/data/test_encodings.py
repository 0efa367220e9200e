"""Bytes become text by a mark, by the stated encoding or as UTF-8, and never by a guess."""

import gzip
import json

import pytest

from market.base.errors import InputError
from market.base.text import read_text
from node.poster.data import files

CLASSES = {
    "cp1251": ("плохо", "хорошо"),
    "cp1250": ("dobře", "špatně"),
    "cp1252": ("crème", "größe"),
    "cp1253": ("κακό", "καλό"),
    "koi8_r": ("плохо", "хорошо"),
    "gbk": ("坏的", "好的"),
    "shift_jis": ("悪い", "良い"),
    "utf-16-le": ("bad", "good"),
}


def table(classes):
    return "size,label\n" + "".join(f"{n % 5},{classes[n % 2]}\n" for n in range(10))


@pytest.mark.parametrize("encoding", CLASSES)
def test_a_code_page_is_refused_until_it_is_named(load, encoding):
    content = table(CLASSES[encoding]).encode(encoding)
    with pytest.raises(InputError, match=r"not UTF-8 text: see line [12].*\n\[data\] encoding = "):
        load("a.csv", content, label="label")
    assert load("a.csv", label="label", encoding=encoding).classes == CLASSES[encoding]


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_stated_encoding(load, marked):
    content = table(CLASSES["cp1251"]).encode(marked)
    assert load("a.csv", content, label="label", encoding="cp1251").classes == CLASSES["cp1251"]


def test_every_kind_of_text_file_takes_the_encoding(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 7)
    classes, encoding = CLASSES["shift_jis"], "shift_jis"
    rows = [json.dumps({"size": 1, "label": name}, ensure_ascii=False) for name in classes]
    for name, text in {"a.jsonl": "\r\n".join(rows), "a.json": f"[{','.join(rows)}]"}.items():
        packed = gzip.compress(text.encode(encoding))
        assert load(name, packed, label="label", encoding=encoding).classes == classes
    (tmp_path / "texts").mkdir()
    plain = load("texts/a.txt", "良い悪い".encode(encoding), encoding=encoding, context=12)
    assert bytes(plain.arrays["tokens"][0]).decode() == "良い悪い\n"
    assert load("texts", encoding=encoding, context=12).digest == plain.digest


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_a_stated_encoding_that_does_not_fit_is_named(load, encoding):
    with pytest.raises(InputError, match=f"is not {encoding} text"):
        load("a.csv", table(CLASSES["cp1251"]), label="label", encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_a_password_or_settings_file_is_never_guessed_at(tmp_path, encoding):
    (path := tmp_path / "password").write_bytes("pässword".encode(encoding))
    with pytest.raises(InputError, match=r"not UTF-8 text: see line 1.* Save it as UTF-8"):
        read_text(path, 100)


@pytest.mark.parametrize(
    ("name", "line", "options"),
    [
        ("a.csv.gz", b"\n", {"label": "label"}),
        ("a.csv.gz", b",\n", {"label": "label"}),
        ("a.jsonl.gz", b"\n", {"label": "label"}),
        ("a.txt.gz", b"\n", {}),
    ],
)
def test_gigabytes_of_blank_lines_are_refused_from_their_start(load, name, line, options):
    """The file is damaged after its first 12 MB, so a reader that goes on says so instead."""
    start = gzip.compress(table("ab").encode() + line * (12_000_000 // len(line)))
    with pytest.raises(InputError, match="nearly all blank lines, over the limit of 2,000,000"):
        load(name, start + b"damaged", **options)


def test_long_blank_lines_have_a_limit_too(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_BLANK_CHARACTERS", 10_000)
    with pytest.raises(InputError, match="nearly all blank lines"):
        load("a.csv", table("ab") + (" " * 1000 + "\n") * 11, label="label")


def test_a_blank_line_after_every_row_is_no_fault(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_BLANK_LINES", 3)
    assert load("a.csv", table("ab").replace("\n", "\r\r\n"), label="label").examples.count == 10
