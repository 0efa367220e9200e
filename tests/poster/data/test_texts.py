import csv
import io
import json
import re

import numpy as np
import pytest

from market.base.errors import InputError
from node.poster.data import files, texts

VERSE = "In the beginning God created the heaven and the earth.\nVoilà, the light was good.\n"


class Words:
    """Like GPT-2's, a token is a word with the space before it."""

    size, padding, separator, start, limit = 1000, 999, (998,), (), None

    def encode(self, texts, limit):
        words = [re.findall(r" ?\S+|\s", text) for text in texts]
        return [[sum(word.encode()) % 997 for word in text][:limit] for text in words]

    def decode(self, tokens):
        return str(tokens)


class StartedWords(Words):
    start = (997,)


def joined(examples):
    rows = examples.arrays["tokens"]
    assert rows[:-1, -1].tolist() == rows[1:, 0].tolist()
    return [*rows[:, :-1].ravel().tolist(), rows[-1, -1]]


@pytest.mark.parametrize(
    "content",
    [
        VERSE,
        VERSE.rstrip(),
        VERSE.replace("\n", "\r\n"),
        VERSE.replace("\n", "\r").encode("utf-16"),
        VERSE.encode("utf-8-sig"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("piece", [5, 1000])
def test_plain_text_gives_its_bytes(load, monkeypatch, content, piece):
    monkeypatch.setattr(files, "PIECE_BYTES", piece)
    examples = load("verse.txt", content, context=2)
    assert bytes(joined(examples)) == VERSE.encode()
    assert examples.arrays["tokens"].dtype == np.uint8
    assert examples.examples.preprocessing == {"tokenizer": "utf-8 bytes", "context": 2}


def test_cuts_change_no_token(load, monkeypatch):
    monkeypatch.setattr(texts, "PIECE_CHARACTERS", 20)
    examples = load("verse", VERSE, context=1, tokenizer=Words())
    assert joined(examples) == [*Words().encode([VERSE.rstrip()], None)[0], 998]
    assert examples.arrays["tokens"].dtype == np.int32
    assert examples.examples.preprocessing == {"context": 1}


def test_documents_in_a_folder_or_a_column_agree(load, tmp_path):
    documents = ['One, "two"\nthree', "four"]
    (tmp_path / "books").mkdir()
    for name, text in zip(["a.txt", "b.TXT", ".hidden.txt"], [*documents, "no"], strict=True):
        (tmp_path / "books" / name).write_text(text)
    table = io.StringIO()
    csv.writer(table).writerows([["text"], *([text] for text in documents)])
    lines = "\n".join(json.dumps({"text": text.replace("\n", "\r\n")}) for text in documents)
    for examples in (
        load("books", context=1),
        load("books.csv", table.getvalue(), text="text", context=1),
        load("books.jsonl", lines, text="text", context=1),
    ):
        assert bytes(joined(examples)).decode() == "\n".join(documents) + "\n"


def test_labelled_texts_are_padded_and_cut(load):
    content = 'id,Review,mood\nfirst, ok ,good\n,"très, très",bad\n'
    options = {"text": "review", "label": "mood", "context": 4}
    examples = load("reviews.csv", content, **options)
    assert examples.x.tolist() == [[*b"ok", 0, 0], [*"trè".encode()]]
    assert examples.arrays["mask"].tolist() == [[True, True, False, False], [True] * 4]
    assert (examples.y.tolist(), examples.classes) == ([1, 0], ("bad", "good"))
    line = '{"mood": "good", "review": "so \\ud83d"}'
    held_out = load("eval.jsonl", line, like=examples, tokenizer=Words(), **options)
    assert (held_out.x[0, 2:].tolist(), held_out.y.tolist()) == ([999, 999], [1])


def test_rows_are_as_wide_as_the_longest_text_up_to_the_models_limit(load):
    content = "t,y\n" + "".join(f"{'so ' * n}good,{n % 2}\n" for n in (210, 1, 299, 300))
    options = {"text": "t", "label": "y", "context": None}
    tokenizer = Words()
    whole = load("a.csv", content, tokenizer=tokenizer, **options)
    assert whole.arrays["mask"].sum(1).tolist() == [211, 2, 300, 301]
    assert (whole.examples.context, whole.examples.truncated) == (301, 0)
    tokenizer.limit = 300
    cut = load("a.csv", tokenizer=tokenizer, **options)
    assert (cut.examples.context, cut.examples.truncated) == (300, 1)
    assert cut.x.tolist() == whole.x[:, :300].tolist()
    assert load("a.csv", tokenizer=tokenizer, **options | {"context": 211}).examples.truncated == 2


def test_texts_of_bytes_are_kept_whole_and_an_endless_one_is_cut(load, monkeypatch):
    monkeypatch.setattr("node.poster.data.examples.BLOCK_BYTES", 1)
    options = {"text": "t", "label": "y", "context": None}
    examples = load("a.csv", f"t,y\nno,0\n{'é' * 100}yes,1\nnot,0\n", **options)
    rows = [
        row[mask].tolist() for row, mask in zip(examples.x, examples.arrays["mask"], strict=True)
    ]
    assert [examples.examples.decode(row) for row in rows] == ["no", f"{'é' * 100}yes", "not"]
    endless = load("b.csv", f"t,y\nno,0\n{'a' * 100_000},1\n", **options).examples
    assert (endless.context, endless.truncated) == (texts.LONGEST_DEFAULT_CONTEXT, 1)


@pytest.mark.parametrize("context", [2, 3, 4, 7])
def test_a_start_token_opens_every_document_and_every_row_once(load, monkeypatch, context):
    monkeypatch.setattr(texts, "PIECE_CHARACTERS", 6)
    monkeypatch.setattr(texts, "_CALL_SIZE", 40)
    documents = ["a b c d e f g", "h", "i j k", "l m n o p q r s t"]
    content = "t\n" + "\n".join(documents)
    rows = load("a.csv", content, text="t", context=context, tokenizer=StartedWords())
    rows = rows.arrays["tokens"]
    assert (rows[:, 0] == 997).all()
    assert (rows[:, 1] != 997).all()
    assert (rows[:, 1:][rows[:, :-1] == 998] == 997).all()
    stream = [token for text in Words().encode(documents, None) for token in (*text, 998)]
    kept = rows[rows != 997].tolist()
    assert kept == stream[: len(kept)]
    assert len(stream) - len(kept) <= context


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "short", {}, "has 6 tokens, and one example takes 129"),
        (
            "a.csv",
            "t,y\nhi,0\n ,1\n",
            {"text": "t", "label": "y"},
            "Row 3, column 't': the text is",
        ),
        ("a.csv", "t,y\nhi,0\n", {"text": "body"}, r"with \[data\] text"),
        ("a.jsonl", '{"t": {"role": "user"}}', {"text": "t"}, "Line 1, column 't': .* nested"),
    ],
)
def test_faults(load, name, content, options, message):
    with pytest.raises(InputError, match=message):
        load(name, content, **options)
