"""`job check` shows what a job made of its data, and the fixes that it suggests work as typed."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cli.job import app
from cli.output import console
from market.base.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(flags):
        runner = CliRunner(env={"TENSORBID_HOME": str(tmp_path / "home")})
        try:
            done = runner.invoke(app, ["check", *shlex.split(flags)], catch_exceptions=False)
        finally:
            # It would keep writing to the runner's streams.
            console.cache_clear()
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in flags else done.stdout

    return check


def write(name, header, rows, encoding="utf-8"):
    lines = [*filter(None, [header]), *(",".join(map(str, row)) for row in rows)]
    Path(name).write_text("\n".join(lines) + "\n", encoding)


def refusal(check, flags):
    with pytest.raises(InputError) as caught:
        check(flags)
    return str(caught.value)


def test_prices_are_a_regression(check):
    write("a.csv", "weight,price", [(1 + n / 50, 304 + 9 * n) for n in range(120)])
    flags = "--model mlp --data a.csv --label price --json"
    found = check(flags)
    assert found["parameters"] == check(f"{flags} --loss mse")["parameters"]
    assert (found["task"], found["classes"], found["truncated"]) == ("regression", None, 0)
    assert found["example"] == {"input": "weight: 1", "label": "304"}


def test_a_person_sees_the_classes_the_features_what_is_left_out_and_an_example(check):
    rows = [
        (1000 + n, "x", "y", "ab"[n % 2], 20 + n % 7, "no" if n % 9 else "yes") for n in range(90)
    ]
    write("a.csv", "customer_id,joined,note,town,age,left", rows)
    shown = check("--model mlp --data a.csv --label left --ignore joined,note --categories town")
    assert [" ".join(line.split()) for line in shown.splitlines()[:7]] == [
        "task classification",
        "classes 2: 'no', 'yes'",
        "features 3: 'town=a', 'town=b', 'age'",
        "left out 'customer_id' (a unique id), 'joined', 'note' (ignored)",
        "held out 18 examples, for scoring",
        "example input town=a: 1, town=b: 0, age: 20",
        "example label yes",
    ]


def test_the_encoding_that_the_refusal_offers_gives_the_classes(check):
    write("a.csv", "size,label", [(n % 5, ("хорошо", "плохо")[n % 2]) for n in range(40)], "cp1251")
    flags = "--model mlp --data a.csv --label label --json"
    assert '--encoding "cp1252"' in refusal(check, flags)
    assert check(f"{flags} --encoding cp1251")["classes"] == ["плохо", "хорошо"]


def test_the_flags_that_a_missing_header_is_told_to_use_read_every_row(check):
    write("a.csv", "", [(4 + n % 9 / 4, 2.5, ("red", "green")[n % 2]) for n in range(60)])
    message = refusal(check, "--model mlp --data a.csv --label red")
    fix = " ".join(re.search(r'(--header false) and (--label "\d")', message).groups())
    assert check(f"--model mlp --data a.csv {fix} --json")["examples"] == 60


def test_too_many_epochs_are_told_how_many_fit(check):
    write("a.csv", "size,label", [(n % 5, n % 2) for n in range(2000)])
    flags = "--model mlp --data a.csv --label label --json --epochs"
    most = re.search(r"Lower --epochs to (\d+)", refusal(check, f"{flags} 1000000"))[1]
    assert 9_000_000 > check(f"{flags} {most}")["steps"] > 7_000_000


def test_too_long_a_context_is_named_and_a_text_is_shown_decoded(check):
    Path("a.txt").write_text("Où est la gare ?\n" * 3)
    flags = "--model gpt --data a.txt --batch-size 2 --json --context"
    assert "at most 16,384 tokens at once. Lower --context" in refusal(check, f"{flags} 1000000")
    shorter = re.search(r"set --context (\d+)", refusal(check, f"{flags} 50"))[1]
    found = check(f"{flags} {shorter}")
    assert (found["task"], found["classes"], found["context"]) == ("language-model", None, 12)
    assert found["example"] == {"input": "Où est la ga"}


@pytest.mark.parametrize("flag", ["--context 8", "--image-size 8"])
def test_a_flag_that_changes_nothing_is_refused(check, flag):
    write("a.csv", "size,label", [(n % 5, n % 2) for n in range(40)])
    message = refusal(check, f"--model mlp --data a.csv --label label {flag}")
    assert message.startswith(f"{flag.split()[0]} is only for")


def test_a_model_that_expects_the_id_is_told_how_to_get_it(check):
    write("a.csv", "id,size,label", [(n, n % 5, n % 2) for n in range(40)])
    Path("net.py").write_text("from torch import nn\ndef build(): return nn.Linear(2, 2)")
    flags = "--model net.py:build --data a.csv --label label --json"
    assert "the id 'id'. If the model expects it, name it with --include" in refusal(check, flags)
    assert check(f"{flags} --include id")["features"] == ["id", "size"]
