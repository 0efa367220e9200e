import csv
import gzip
import io
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from market.base.errors import InputError
from node.poster.data import delimited, files, names
from node.poster.data.rows import RowParser

ROWS = [
    ["sepal length", "größe", "species"],
    ["5.1", "-0.25", "setosa"],
    ["4.9", "1234.5", "crème"],
    ["6.3", "0", "setosa"],
]
X = np.array([[5.1, -0.25], [4.9, 1234.5], [6.3, 0]], np.float32)


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CLEAN = written(ROWS)
COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
SPELLINGS = {
    "tabs": written(ROWS, delimiter="\t"),
    "bars": written(ROWS, delimiter="|"),
    "semicolons": written(ROWS, delimiter=";"),
    "decimal commas": written(COMMAS, delimiter=";"),
    "quoted decimal commas": written(COMMAS),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": written(COMMAS, delimiter=";").replace("1234", "1.234"),
    "thousands spaces": CLEAN.replace("1234", "1\u202f234"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.rstrip(),
    "title": "Flowers, by species\nspecies\n\n" + CLEAN,
    "padded title": "Survey of 2024,,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n , ,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("species", " SPECIES ").replace("sepal l", "Sepal_L"),
    "sep line": "sep=;\n" + written(COMMAS, delimiter=";"),
    "pandas index": written([[i - 1 if i else "", *row] for i, row in enumerate(ROWS)]),
    "pandas index twice": written(
        [[*((i, i) if i else ("", "Unnamed: 0")), *row] for i, row in enumerate(ROWS)]
    ),
    "margins": written([["", *row, "", ""] for row in ROWS]),
    "label first": written([[row[2], *row[:2]] for row in ROWS]),
    "joined files": written([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "comment header": "# " + CLEAN,
    "decomposed accents": CLEAN.replace("è", "e\u0300"),
    "full width": CLEAN.replace("5.1", "\uff15\uff0e\uff11").replace("seto", "\uff53eto", 1),
    "exponents": CLEAN.replace("1234.5", "1.2345E+03"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "negative in brackets": CLEAN.replace("-0.25", "(0.25)"),
    "joined files with marks": ("\ufeff" + written(ROWS[:2]) + "\ufeff" + written(ROWS[::2]))
    + written(ROWS[3:]),
    "quotes after spaces": written(ROWS, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "negative zero": CLEAN.replace(",0,", ",-0.0,"),
}


@pytest.fixture(params=["whole", "in pieces"])
def read(request, load, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(delimited, "RowParser", LineByLine)

    def read(content, label="species", categorical=True, **options):
        return load("table.csv", content, label=label, categorical=categorical, **options)

    return read


class LineByLine(RowParser):
    def parse(self, pieces):
        return super().parse("".join(pieces).splitlines(keepends=True))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_the_parser_reads_what_the_csv_module_writes(delimiter, quoting):
    draw = random.Random(0)
    cells = ["".join(draw.choices('aé",;|\t\n', k=draw.randint(0, 5))) for _ in range(900)]
    rows = [[*cells[start : start + start % 4], "x"] for start in range(len(cells))]
    text = written(rows, delimiter=delimiter, quoting=quoting)
    for parser in (RowParser, LineByLine):
        pieces = parser(delimiter, None).parse([text])
        parsed = [piece.row(index) for piece in pieces for index in range(len(piece.numbers))]
        assert parsed == list(enumerate(rows, 1))


def test_a_quoted_cell_cannot_outgrow_the_limit_of_a_row(read, monkeypatch):
    monkeypatch.setattr("node.poster.data.rows.MAX_ROW_CHARACTERS", 50)
    with pytest.raises(InputError, match=r"Row 3 has a quote .* limit of 50 characters"):
        read(CLEAN.replace("crème", '"' + "long\n" * 20 + '"'))


def test_clean_table(read):
    examples = read(CLEAN)
    np.testing.assert_array_equal(examples.x, X, strict=True)
    np.testing.assert_array_equal(examples.y, np.array([1, 0, 1], np.int64), strict=True)
    assert examples.features == ("sepal length", "größe")
    assert examples.classes == ("crème", "setosa")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_table_agree(read, spelling):
    examples = read(SPELLINGS[spelling])
    assert examples.digest == read(CLEAN).digest
    assert examples.classes == ("crème", "setosa")


@pytest.mark.parametrize(("old", "new"), [("5.1", "5.2"), ("crème", "tulip")])
def test_digest_covers_features_and_labels(read, old, new):
    assert read(CLEAN.replace(old, new)).digest != read(CLEAN).digest


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ("10 2 -1 2.0 02", ("-1", "2", "10"), [2, 1, 0, 1, 1]),
        ("10 2 king ace", ("10", "2", "ace", "king"), [0, 1, 3, 2]),
        ("a A b", ("A", "a", "b"), [1, 0, 2]),
        ("1.5 0.50 1.50", ("0.5", "1.5"), [1, 0, 1]),
        (f"{10**30 + 1} {10**30}", (str(10**30), str(10**30 + 1)), [1, 0]),
        ("species ham species", ("ham", "species"), [1, 0, 1]),
    ],
)
def test_class_order(read, labels, classes, numbers):
    examples = read("a,species\n" + "".join(f"1,{label}\n" for label in labels.split()))
    assert (examples.classes, examples.y.tolist()) == (classes, numbers)


def test_quantities_and_truth_values(read):
    examples = read("a;b;price\nTRUE;1,500;2,5\nfalse;2;-1\n", "price", categorical=False)
    assert examples.x.tolist() == [[1, 1.5], [0, 2]]
    np.testing.assert_array_equal(examples.y, np.array([2.5, -1], np.float32), strict=True)
    assert examples.classes is None


@pytest.mark.parametrize(("header", "label"), [("0,1,2", "2"), ("400,410,kind", "kind")])
def test_numbers_as_column_names(read, header, label):
    assert read(f"{header}\n0,1,2\n3,4,5\n", label).x.tolist() == [[0, 1], [3, 4]]


def test_names_that_differ_in_case_are_two_columns(read):
    training = read("x,X,species\n1,2,a\n3,4,b\n")
    assert read("X,x,species\n2,1,a\n4,3,b\n", like=training).digest == training.digest


def test_eval_file_follows_the_training_file(read):
    examples = read("Species;GRÖSSE;Sepal_Length\nsetosa;0,5;7\n", like=read(CLEAN))
    assert (examples.x.tolist(), examples.y.tolist()) == ([[7, 0.5]], [1])
    assert (examples.features, examples.classes) == (tuple(ROWS[0][:2]), ("crème", "setosa"))


def test_eval_file_with_only_the_numeric_classes(read):
    training = read("a,species\n1,02\n1,10\n1,king\n1,ace\n")
    assert read("a,species\n1,10\n1,02\n", like=training).y.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("crème", "rose"), "Row 3, column 'species': the class 'rose' is not in"),
        (CLEAN.replace("größe", "size"), "training file has 'größe' and this one does not"),
        (written([[*row, "1"] for row in ROWS]), "has '1' and the training file does not"),
    ],
)
def test_eval_file_that_does_not_fit(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, like=read(CLEAN))


FAULTS = {
    "Row 5, column 'sepal length': 'inf' is not a finite": "Title\n\n"
    + CLEAN.replace("4.9", "inf"),
    "Row 3, column 'größe': '1e39' is too large": CLEAN.replace("1234.5", "1e39"),
    "'2024_01' is not a finite number": CLEAN.replace("4.9", "2024_01"),
    "'4.9 cm' is not a finite number": CLEAN.replace("4.9", "4.9 cm"),
    r"'\\x1b\[2J' is not": CLEAN.replace("4.9", "\x1b[2J"),
    "'4,9' does not fit the decimal mark": CLEAN.replace("4.9", '"4,9"'),
    "Row 2: '1.234' may have decimals or a thousands": "a;species\n1.234;x\n5;y\n",
    "Row 3: '1,234' may have decimals or a thousands": 'a,species\n5,x\n"1,234",y\n',
    "has 3 cells, but row 3 has 4": CLEAN.replace("4.9", "4,9"),
    "has 3 cells, but row 4 has 2": CLEAN.replace("6.3,", ""),
    "an empty label is no class": CLEAN.replace("crème", ""),
    "'#REF!' stands for a missing label": CLEAN.replace("crème", "#REF!"),
    "spans lines": CLEAN.replace("crème", '"cr\nème"'),
    "Row 3 has a quote that is never closed": CLEAN.replace("crème", '"crème'),
    "Row 2 has a quote that is never closed": CLEAN.replace(",setosa", ',"setosa'),
    "not UTF-8 text: see line 4": CLEAN.encode().replace(b"6.3", b"6\xa03"),
    "'Setosa' and 'setosa' differ only": CLEAN.replace("crème", "Setosa"),
    "'setosa' and 'setosa.' differ only": CLEAN.replace("crème", "setosa."),
    "Row 4, column 'species': 'l' is text": "a,species\n1,1\n1,2\n1,l\n",
    "at least two classes": CLEAN.replace("crème", "setosa"),
    "look like quantities": "a,species\n" + "".join(f"1,{i}.5\n" for i in range(30)),
    "Row 5 holds totals": CLEAN + "16.3,1234.25,Total\n",
    "'größe' more than once": CLEAN.replace("sepal length", "größe"),
    "Several columns are named like": "a,Species,SPECIES\n1,2,3\n",
    "Column 2 has no name": CLEAN.replace("größe", ""),
    "Column 1 has no name": CLEAN.replace("sepal length", ""),
    "the only named column": ",species\n0,a\n1,b\n",
    "has no header": "5,3,1\n4,2,0\n",
    "Row 1 looks like an example": "1,2,setosa\n" + CLEAN,
    "a header but no rows": written(ROWS[:1]),
    "no table of two or more columns": "",
    "Excel workbook": b"\xd0\xcf\x11\xe0\xa1\xb1",
    "not UTF-8 text: see line 2": b"a,b\n\0\x81",
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named_in_two_printable_lines(read, message):
    with pytest.raises(InputError, match=message) as caught:
        read(FAULTS[message])
    lines = str(caught.value).split("\n")
    assert "table.csv" in lines[0]
    assert len(lines) <= 2
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("label", [None, "specie", "setosa"])
def test_missing_label_lists_the_columns(read, label):
    with pytest.raises(InputError, match="'sepal length', 'größe', 'species'"):
        read("Flowers\n" + written(COMMAS, delimiter=";"), label)


def test_limits(load, monkeypatch):
    monkeypatch.setattr(names, "MAX_COLUMNS", 2)
    with pytest.raises(InputError, match="limit of 2 columns"):
        load("table.csv", CLEAN, label="species")
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(InputError, match="Line 1 is over the limit of 10 characters"):
        load("table.csv", CLEAN, label="species")


def test_missing_file(load):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.csv"):
        load("gone.csv", label="a")


def test_shipped_digits(load, monkeypatch):
    path = Path(__file__).parents[3] / "node/testnet/digits/digits.csv"
    examples = load(path, label="digit")
    assert (examples.x.shape, examples.x.max()) == ((1797, 64), 16)
    assert np.bincount(examples.y).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    monkeypatch.setattr(files, "PIECE_BYTES", 50_000)
    monkeypatch.setattr("node.poster.data.examples.BLOCK_BYTES", 100_000)
    again = load(path, label="digit")
    assert [len(block["y"]) for block in again.examples.blocks()] == [378] * 4 + [285]
    assert again.digest == examples.digest


def test_ignored_columns(read):
    rows = [[*row, note] for row, note in zip(ROWS, ["Note", "a, b", "", "1,5"], strict=True)]
    training = read(written(rows), ignore=("note",))
    assert training.digest == read(CLEAN).digest
    assert read(CLEAN, ignore=("note",), like=training).digest == training.digest
    with pytest.raises(InputError, match=r"Row 2, column 'Note'.*\n.*categories or .data. ignore"):
        read(written([*rows[:2], [*ROWS[2], "7"]]))
    with pytest.raises(InputError, match="no column 'note'"):
        read(CLEAN, ignore=("note",))


@pytest.mark.parametrize(
    ("labels", "classes", "y"),
    [
        ("1 0 2", ("0", "1", "2"), [1, 0, 2]),
        ("1 3 2", None, [1.0, 3.0, 2.0]),
        ("0 0.5 1", None, [0.0, 0.5, 1.0]),
        ("0 1 king ace", ("0", "1", "ace", "king"), [0, 1, 3, 2]),
    ],
)
def test_labels_are_classes_only_if_that_changes_no_number(read, labels, classes, y):
    content = "a,species\n" + "".join(f"1,{label}\n" for label in labels.split())
    examples = read(content, categorical=None)
    assert (examples.classes, repr(examples.y.tolist())) == (classes, repr(y))


def test_a_later_cell_shows_the_decimal_mark(read):
    assert read("a;species\n1.234;x\n2.345;y\n0,5;y\n").x.tolist() == [[1234], [2345], [0.5]]


OBJECTS = [dict(zip(ROWS[0], [float(a), float(b), c], strict=True)) for a, b, c in ROWS[1:]]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def test_categories_become_ones_and_zeros_in_their_place(read):
    text = "a,Plan,b,species\n1,Pro,2,x\n3, basic ,4,y\n5,,6,x\n7,pro.,8,y\n"
    training = read(text, categories=("plan",))
    assert training.features == ("a", "plan=basic", "plan=pro", "b")
    assert training.x.tolist() == [[1, 0, 1, 2], [3, 1, 0, 4], [5, 0, 0, 6], [7, 0, 1, 8]]
    assert training.examples.preprocessing["categories"] == {"plan": ["basic", "pro"]}
    held_out = read("PLAN,b,a,species\nnew,2,1,x\nPRO,4,3,y\n", categories=("plan",), like=training)
    assert held_out.x.tolist() == [[1, 0, 0, 2], [3, 0, 1, 4]]


def test_numbered_categories_agree_in_every_format(load):
    columns = {"zone": [2.0, 10.0, None, 2.0, 10.0], "species": list("xyxyx")}
    lines = "\n".join(map(json.dumps, pa.table(columns).to_pylist()))
    files = {"a.csv": "zone,species\n2,x\n10.0,y\n,x\n02,y\n10,x\n", "a.jsonl": lines}
    for name, content in (files | {"a.parquet": parquet(pa.table(columns))}).items():
        examples = load(name, content, label="species", categories=("zone",))
        assert examples.x.tolist() == [[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]], name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": ("id",)}, "'id' has over 256 categories"),
        ({"categories": ("species",)}, "'species' is not a feature"),
        ({"categories": ("id",), "ignore": ("ID",)}, "'id' is not a feature"),
        ({"categories": ("name",)}, "no column 'name'"),
        ({"categories": ("id",), "text": "id"}, r"Remove \[data\] categories"),
    ],
)
def test_a_column_that_cannot_be_categories_is_named(read, options, message):
    with pytest.raises(InputError, match=message):
        read("id,species\n" + "".join(f"c{n},{n % 2}\n" for n in range(257)), **options)


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=2)
    return file.getvalue()


ARROW = pa.Table.from_pylist(OBJECTS)
FORMATS = {
    "packed.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "lines.jsonl": LINES,
    "unnamed": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "mixed types.jsonl": LINES.replace("4.9", '"4.9"').replace("0.0", "false"),
    "respelled.jsonl": LINES.replace('"species": "cr', '"Species": "cr'),
    "array.json": json.dumps(OBJECTS, indent=1),
    "lists.jsonl": "\n".join(
        json.dumps({"x": [float(a), float(b)], "species": c}) for a, b, c in ROWS[1:]
    ),
    "table.parquet": parquet(ARROW),
    "from pandas": parquet(
        ARROW.set_column(2, "species", ARROW["species"].dictionary_encode()).append_column(
            "__index_level_0__", [[7, 8, 9]]
        )
    ),
    "lists.parquet": parquet(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(X.ravel(), 2), "species": ARROW[2]})
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats_of_one_table_agree(load, name):
    examples = load(name, FORMATS[name], label="species")
    assert examples.digest == load("table.csv", CLEAN, label="species").digest
    assert examples.classes == ("crème", "setosa")


OTHER_FAULTS = {
    "Line 3, column 'sepal length': 'inf' is not": "\n" + LINES.replace("4.9", "Infinity"),
    "Line 2, column 'größe': '10+...' is too large": LINES.replace("1234.5", str(10**50)),
    "Line 2 has 'id'": LINES.replace("4.9", '4.9, "id": 1'),
    "Line 2: the key 'größe' is given twice": LINES.replace("4.9", '4.9, "größe": 1'),
    "Line 2, column 'sepal length': the cell holds a nested": LINES.replace("4.9", '{"a": 1}'),
    "Line 2, column 'species': the cell holds a nested": LINES.replace('"crème"', "[1]"),
    "Line 2 is nested too deeply": LINES.replace("4.9", "[" * 100_000),
    "Line 3 is not valid JSON": LINES[:-5],
    "Line 4 is not a JSON object": LINES + "3",
    "Line 2, column 'x': the cell holds a list of 1, where a list of 2": (
        FORMATS["lists.jsonl"].replace("4.9, ", "")
    ),
    r"Line 2, column 'x\[1\]': 'x' is not": FORMATS["lists.jsonl"].replace("1234.5", '"x"'),
    "Row 1, column 'a': the cell holds a nested": parquet(
        ARROW.append_column("a", [[{"b": 1}] * 3])
    ),
    "Parquet file is damaged": FORMATS["table.parquet"][:-9],
}


@pytest.mark.parametrize("message", OTHER_FAULTS)
def test_faults_in_json_and_parquet(load, message):
    with pytest.raises(InputError, match=message):
        load("table", OTHER_FAULTS[message], label="species")
