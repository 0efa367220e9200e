"""What becomes of a table's gaps, categories, booleans and dates, and which rows decide it."""

import csv
import io
import json
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from market.base.blobs import digest_of
from market.base.errors import InputError
from market.settings.jobfile import TrainSection
from node.poster.data import features, files, fitting
from node.poster.data.dates import readings
from node.poster.models.dataset import held_out_rows, write_dataset


def written(**columns):
    """Write the columns as CSV, with a label `y` unless they have one."""
    rows = len(next(iter(columns.values())))
    columns.setdefault("y", ["ab"[n % 2] for n in range(rows)])
    text = io.StringIO()
    csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


@pytest.fixture
def read(load):
    return lambda content, **options: load("a.csv", content, label="y", **options)


@pytest.mark.parametrize("gap", ["", " ", "NA", "n/a", "NaN", "?", "null", "None", "#N/A", "-"])
def test_a_gap_is_filled_with_the_median_and_marked(read, gap):
    table = read(written(age=[1, gap, 2, 9], size=[1, 2, 3, 4]))
    assert table.features == ("age", "age:missing", "size")
    assert table.x.tolist() == [[1, 0, 1], [2, 1, 2], [2, 0, 3], [9, 0, 4]]
    assert table.examples.decisions == {"age": "1 gap filled with the median, 2, and marked"}


def test_a_gap_that_only_the_eval_file_has_is_filled_too(read):
    training = read(written(age=[1, 2, 9]))
    assert read(written(age=["", 50]), like=training).x.tolist() == [[2], [50]]


def test_every_format_gives_the_same_gaps_booleans_categories_and_dates(load):
    columns = {
        "age": [None, 2.5, float("nan"), 4.0],
        "member": [True, None, False, True],
        "town": ["Ayr", "Ely", None, "Ayr"],
        "seen": [datetime(2024, 1, 31, 9), None, datetime(2023, 5, 2), datetime(2022, 7, 4)],
        "y": list("abab"),
    }
    pq.write_table(pa.table(columns), parquet := io.BytesIO())
    rows = [{k: v for k, v in r.items() if v is not None} for r in pa.table(columns).to_pylist()]
    rows[0] = {"age": None} | rows[0]
    contents = {
        "a.csv": written(**columns),
        "a.parquet": parquet.getvalue(),
        "a.jsonl": "\n".join(json.dumps(row, default=str) for row in rows),
    }
    tables = [load(name, content, label="y") for name, content in contents.items()]
    assert len({table.digest for table in tables}) == 1
    assert list(tables[0].examples.decisions) == ["age", "member", "town", "seen"]


def test_words_become_categories_and_rare_ones_share_a_feature(read):
    towns = ["Ayr", " ely", "ELY", "none"] * 100 + ["Bude", "Cork", "NA", ""]
    training = read(written(town=towns))
    assert training.features == ("town=ayr", "town=ely", "town=none", "town:other")
    assert training.x.sum(0).tolist() == [100, 200, 100, 2]
    assert training.examples.decisions == {
        "town": "3 categories; rarer ones share a feature, in 2 rows; zeros for 2 gaps"
    }
    new = read(written(town=["Ely", "Oban", "?"]), like=training)
    assert new.x.tolist() == [[0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]


def test_only_the_commonest_of_very_many_categories_have_a_feature(read):
    table = read(written(shop=[f"s{n % 150}x" for n in range(1000)]))
    assert set(table.features) == {*(f"shop=s{n}x" for n in range(100)), "shop:other"}


def test_categories_beyond_the_memory_for_them_count_as_rare(read, monkeypatch):
    monkeypatch.setattr(features, "KEPT_BYTES", 200)
    table = read(written(town=["Ayr", "Ely", "Oban"] * 9))
    assert table.features == ("town=ayr", "town=ely", "town:other")


def test_names_and_empty_columns_are_left_out_of_training_and_eval_data(read):
    columns = {"name": [f"Ann {n}th" for n in range(30)], "note": [""] * 30, "age": range(30)}
    training = read(written(**columns))
    assert training.examples.left_out == {"name": "text that seldom repeats", "note": "empty"}
    assert read(written(**columns), like=training).digest == training.digest
    with pytest.raises(InputError, match=r"No feature is left.*\n.*\[data\] text"):
        read(written(name=columns["name"]))


@pytest.mark.parametrize("words", [("Yes", "no"), ("Y", "N"), ("TRUE", "false"), ("t", "f")])
def test_a_boolean_is_one_feature(read, words):
    table = read(written(member=words * 2))
    assert (table.features, table.x.tolist()) == (("member",), [[1], [0], [1], [0]])
    with pytest.raises(InputError, match="Row 3, column 'member': 'maybe' is neither"):
        read(written(member=["no", "maybe"]), like=table)


AGES = list(range(20, 80))


@pytest.mark.parametrize(
    ("cells", "stray"),
    [
        ([*AGES, "4o"], "4o"),
        ([0, 1, 2] * 30 + ["two"], "two"),
        (AGES + ["unknown"] * 100, "unknown"),
        ([*AGES, "#DIV/0!"], "#DIV/0!"),
        ([f"{age} kg" for age in AGES], "20 kg"),
        ([f"${age}.50" for age in AGES] * 9, r"\$20.50"),
        ([1.5] * 11_000 + ["late"], "late"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_word_among_numbers_is_neither_a_category_nor_a_gap(read, cells, stray):
    with pytest.raises(InputError, match=f"column 'size': '{stray}' is not a finite number"):
        read(written(size=cells))


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        ([0, 1, 2, "3+"] * 10, 4),
        (["36 months", "60 months"] * 10, 2),
        ([*range(100, 160), *(f"PC {n}" for n in range(30))] * 6, 90),
    ],
)
def test_levels_and_codes_are_categories_although_some_are_numbers(read, cells, count):
    assert read(written(kind=cells)).examples.decisions == {"kind": f"{count} categories"}


@pytest.mark.parametrize(
    ("cell", "hour"),
    [
        *((day, 0) for day in ("2024-03-15", "2024/3/15", "15.03.2024", "3/15/24", "15-Mar-24")),
        *((day, 0) for day in ("March 15th, 2024", "Fri, 15 Mar 2024", "3/15/2024 12:10 AM")),
        ("2024-03-15T17:45:00.123+02:00", 17),
        ("15/03/2024 5:45 pm", 17),
    ],
)
def test_spellings_of_a_date(cell, hour):
    assert set(readings(cell).values()) == {(date(2024, 3, 15) - date(1970, 1, 1)).days * 24 + hour}


def test_a_date_gives_its_days_and_its_place_in_the_year_and_the_week(read):
    table = read(written(seen=["1970-01-05", "1970-04-06", "", "1970-04-07"]))
    assert table.features == (
        *("seen:days", "seen:month sin", "seen:month cos"),
        *("seen:weekday sin", "seen:weekday cos", "seen:missing"),
    )
    assert table.x[:3].tolist() == [[4, 0, 1, 0, 1, 0], [95, 1, 0, 0, 1, 0], [95, 0, 0, 0, 0, 1]]


def test_the_order_of_a_date_is_shown_or_stated_and_never_guessed(read, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 16)
    unclear = ["01/02/2024", "03/04/2024", "05/06/2024"]
    with pytest.raises(InputError, match=r"Row 2, column 'seen'.*\n.*\[data\] date_order = .dmy"):
        read(written(seen=unclear))
    stated = read(written(seen=unclear), date_order="dmy")
    assert stated.digest == read(written(seen=["2024-02-01", "2024-04-03", "2024-06-05"])).digest
    shown = read(written(seen=[*unclear, "07/13/2024"]))
    assert shown.x[0, 0] == (date(2024, 1, 2) - date(1970, 1, 1)).days
    assert read(written(seen=unclear), like=shown).x.tolist() == shown.x[:3].tolist()
    with pytest.raises(InputError, match=r"Row 3.*another order.*\nSee also row 4 \('soon'\)"):
        read(written(seen=["13/01/2024", "01/13/2024", "soon"]))


@pytest.mark.parametrize("options", [{}, {"categorical": False}, {"text": "size"}])
def test_rows_with_no_label_are_left_out_and_counted(read, options):
    table = read(written(size=[1, 2, 3, "word", 5], y=[0, "", 1, "NA", 0]), **options)
    assert table.y.tolist() == [0, 1, 0]
    assert table.examples.left_out == {"2 rows": "no label, or only 'NA'"}
    with pytest.raises(InputError, match="No row has a label in 'y'"):
        read(written(size=[1, 2], y=["", "?"]), **options)


def split(table, scratch):
    return write_dataset(table.examples, None, TrainSection(seed=3), digest_of, scratch)


def test_the_held_out_rows_teach_the_recipe_nothing(read, scratch, monkeypatch):
    monkeypatch.setattr("node.poster.models.dataset._KEYS_AT_ONCE", 7)
    held = held_out_rows(50, 10, seed=3).tolist()
    ages, towns = list(range(50)), ["Ayr", "Ely"] * 25
    plain = split(read(written(age=ages, town=towns)), scratch)
    assert next(plain.held_out.blocks())["x"][:, 0].tolist() == held
    for row in held:
        ages[row], towns[row] = 1000 if row != held[0] else "", "Oban"
    changed = split(read(written(age=ages, town=towns)), scratch)
    assert changed.source.preprocessing == plain.source.preprocessing
    assert changed.shards == plain.shards
    median = np.median([age for age in range(50) if age not in held])
    assert next(changed.held_out.blocks())["x"][:2].tolist() == [[median, 0, 0], [1000, 0, 0]]


def test_a_module_of_ones_own_gets_the_features_that_its_user_counts(read, scratch):
    towns = ["Ayr", "Ely"] * 25
    towns[held_out_rows(50, 10, seed=3)[0]] = "Oban"
    content = written(age=["", *range(49)], town=towns)
    own = split(read(content, categories=("town",), own_module=True), scratch)
    assert own.source.features == ("age", "town=ayr", "town=ely", "town=oban")
    built_in = split(read(content, categories=("town",)), scratch)
    assert built_in.source.features == ("age", "age:missing", "town=ayr", "town=ely")


def test_a_large_table_gets_the_median_of_a_sample(read, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_CELLS", 1000)
    table = read(written(age=["", *range(4999)], rare=[7] + [""] * 4999))
    assert table.x[0, 0] == pytest.approx(2500, abs=300)
    assert table.x[1, 2] == 7


def test_one_run_reports_every_problem_by_column(read, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 200)
    ages, sizes, labels = list(range(100)), [1.5] * 100, ["cat", "dog"] * 50
    ages[3], ages[60], labels[9] = "4o", "old", "Dog"
    sizes[80:90] = ["1.5 m"] * 9 + ["inf"]
    content = written(age=ages, size=sizes, y=labels) + "1,2\n1,2,cat\n1,2,cat,4\n"
    with pytest.raises(InputError) as caught:
        read(content)
    message = str(caught.value)
    assert message.count("\n- ") == 4
    for part in (
        "There are 15 problems.",
        "Row 5, column 'age': '4o'",
        "See also row 62 ('old').",
        "Row 82, column 'size': '1.5 m'",
        "row 87 ('1.5 m') and 4 more.",
        "but row 102 has 2",
        "See also row 104.",
        "'Dog' and 'dog' differ",
    ):
        assert part in message


def test_a_report_is_bounded(read, load):
    with pytest.raises(InputError, match="And 30 more, in other columns") as caught:
        read(written(**{f"c{n}": [1, 2, 3, "x"] for n in range(50)}))
    assert str(caught.value).count("\n- ") == 21
    with pytest.raises(InputError, match=r"994 more.\n.*not read beyond line 1001"):
        load("a.jsonl", '{"a": 1, "y": 0}\n' + "oops\n" * 5000, label="y")
