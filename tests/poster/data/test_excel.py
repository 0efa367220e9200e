from datetime import date

import pytest

from market.base.errors import InputError
from node.poster.data import excel
from tests.workbooks import workbook

ROWS = [
    ["size", "seen", "member", "town", "kind"],
    [1.234, date(2024, 1, 2), True, 'Ayr, "old"\ntown', 1],
    ["#N/A", date(2024, 3, 4), False, "Ély", 2],
    [7, None, True, "Ély", 1],
]
CSV = (
    'size,seen,member,town,kind\n1.234,2024-01-02,true,"Ayr, ""old"" town",1\n'
    ",2024-03-04,false,Ély,2\n7,,true,Ély,1\n"
)
TITLED = [[], [None, "Members in 2024"], [], *([None, *row] for row in ROWS)]


@pytest.fixture
def read(load):
    def read(content, **options):
        return load("a.xlsx", content, label="kind", categorical=True, **options)

    return read


@pytest.mark.parametrize("rows", [ROWS, TITLED], ids=["plain", "titled"])
def test_a_workbook_gives_what_its_csv_file_does(read, load, monkeypatch, rows):
    monkeypatch.setattr(excel, "PIECE_BYTES", 20)
    table, plain = (
        read(workbook(Blank=[], Data=rows)),
        load("a.csv", CSV, label="kind", categorical=True),
    )
    assert (table.digest, table.features) == (plain.digest, plain.features)
    assert (table.examples.format, table.classes) == ("Excel", ("1", "2"))


def test_a_fault_has_the_row_that_the_spreadsheet_shows(read):
    with pytest.raises(InputError, match="Row 8, column 'size': '#DIV/0!'"):
        read(workbook(Data=[*TITLED, [None, "#DIV/0!", *ROWS[2][1:]]]))


def test_one_of_several_sheets_must_be_named(read):
    content = workbook(Old=ROWS[:3], New=ROWS)
    with pytest.raises(InputError, match=r"Several sheets.*'Old', 'New'.\n.*\[data\] sheet"):
        read(content)
    with pytest.raises(InputError, match="no sheet 'Newer'"):
        read(content, sheet="Newer")
    assert read(content, sheet="new").examples.count == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (workbook(Data={"A1": "size", "CA1048576": 1}), "limit of 2,048 MiB of memory"),
        (workbook(Data=ROWS)[:-30], "workbook is damaged or cut short"),
        (workbook(Data=[]), "no table of two or more columns"),
    ],
    ids=["far cell", "cut", "empty"],
)
def test_a_workbook_that_cannot_be_read_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_sheet_that_spans_too_many_cells_is_refused(read):
    with pytest.raises(InputError, match="limit of 20,000,000 cells"):
        read(workbook(Data={"A1": "size", "T1048576": 1}))


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_TEXT_BYTES"])
def test_a_small_file_that_unpacks_to_too_much_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(excel, limit, 100_000)
    content = workbook(Data=[*ROWS, ["x" * 200_000]])
    assert len(content) < 3000
    with pytest.raises(InputError, match="over the limit of 100,000"):
        read(content)
