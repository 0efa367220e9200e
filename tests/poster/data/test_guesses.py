"""What the readers decide alone: the task, the header, the quotes and the columns to leave out."""

import csv
import io
import json
import random
import zipfile

import numpy as np
import pytest
from PIL import Image

from market.base.errors import InputError


def written(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header.split(","), *rows])
    return text.getvalue()


def labelled(labels):
    return written("size,label", [(n % 7, label) for n, label in enumerate(labels)])


def arrays(**named):
    np.savez(file := io.BytesIO(), **named)
    return file.getvalue()


@pytest.fixture
def choose(load):
    return lambda labels: load("a.csv", labelled(labels), label="label", chooses_task=True)


BELL = np.random.default_rng(0).normal(45, 9, 2000).round().astype(int).tolist()


@pytest.mark.parametrize(
    "labels",
    [
        [300 + 7 * n for n in range(100)],
        [304, 323, 336, 352, 410],
        [n % 30 + 0.5 for n in range(900)],
        list(range(50)),
        BELL,
    ],
)
def test_labels_that_look_like_quantities_stay_numbers(choose, labels):
    examples = choose(labels)
    assert (examples.classes, examples.y.tolist()) == (None, labels)


@pytest.mark.parametrize(
    "classes",
    [[0, 1], [-1, 1], [1, 2, 3, 4, 5], [200, 404, 500], range(100), range(1, 41), "ab"],
)
def test_labels_that_look_like_classes_are_classes(choose, classes):
    assert choose(list(classes) * 3).classes == tuple(map(str, classes))


def test_class_numbers_may_skip_one(choose):
    letters = [n for n in range(25) if n != 9]
    assert choose(letters * 20).classes == tuple(map(str, letters))


@pytest.mark.parametrize("name", ["class", "Product_Code", "author id"])
def test_whole_numbers_in_a_column_that_is_named_for_classes_are_classes(load, name):
    content = written(f"size,{name}", [(n % 7, label) for n, label in enumerate(BELL)])
    examples = load("a.csv", content, label=name, chooses_task=True)
    assert examples.classes == tuple(map(str, sorted(set(BELL))))


def test_labels_that_could_be_either_need_a_loss(choose, load):
    codes = list(range(100, 400, 10))
    with pytest.raises(InputError, match=r"30 whole numbers from 100 to 390.*\nSet \[model\] loss"):
        choose(codes * 20)
    assert len(load("a.csv", label="label", categorical=True).classes) == 30
    assert load("a.csv", label="label", categorical=False).y.tolist() == codes * 20


@pytest.mark.parametrize(
    ("labels", "cell"),
    [
        ([f"${n}" for n in BELL], r"'\$46'"),
        ([f"{n} kg" for n in BELL], "'46 kg'"),
        (BELL + ["unknown"] * 100, "'unknown'"),
    ],
)
def test_quantities_with_a_unit_or_a_word_do_not_become_classes(choose, labels, cell):
    with pytest.raises(InputError, match=f"{cell} is not a plain number"):
        choose(labels)


def test_a_class_for_each_row_is_refused_even_under_cross_entropy(load):
    with pytest.raises(InputError, match=r'60 different labels.* Set \[model\] loss = "mse"'):
        load("a.csv", labelled(range(300, 360)), label="label", categorical=True)


def test_answers_in_words_are_no_classes(load):
    rows = [{"prompt": f"2 times {n} is", "completion": f" {2 * n}, I say."} for n in range(40)]
    lines = "\n".join(map(json.dumps, rows))
    with pytest.raises(InputError, match="40 examples have 40 different labels"):
        load("a.jsonl", lines, text="prompt", label="completion", categorical=True)


def test_a_chat_is_not_told_to_remove_its_rows(load):
    chat = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    with pytest.raises(InputError, match="write all of its messages as one text"):
        load("a.jsonl", chat, text="messages")


def test_a_context_that_is_nearly_all_padding_is_refused(load):
    with pytest.raises(InputError, match=r"longest text has 5 tokens.* Remove \[data\] context"):
        load("a.csv", "t,y\nhello,a\nhi,b\n", text="t", label="y", context=1_000_000)


def test_arrays_of_quantities_do_not_become_classes(load):
    x, prices = np.ones((60, 2)), np.arange(300, 360)
    for y in (prices * 1.0, prices / 7):
        assert load("a.npz", arrays(x=x, y=y), chooses_task=True).y.dtype == np.float32
    assert load("a.npz", arrays(x=x, y=prices % 3 * 1.0), chooses_task=True).y.dtype == np.int64
    with pytest.raises(InputError, match="60 different integers in 60 examples"):
        load("a.npz", arrays(x=x, y=prices), chooses_task=True)
    assert load("a.npz", categorical=True).y.tolist() == prices.tolist()


def texts_of(examples):
    rows = zip(examples.x.tolist(), examples.arrays["mask"].sum(1), strict=True)
    return [bytes(row[:length]).decode() for row, length in rows]


@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_lose_no_row(load, delimiter, order):
    texts = [f"message number {n}" for n in range(45)]
    texts[8], texts[10] = '"call me when you land', 'monitor on sale: 27"'
    rows = [("label", "text"), *zip(["ham", "spam"] * 23, texts, strict=False)]
    content = "".join(delimiter.join(row[::order]) + "\n" for row in rows)
    with pytest.raises(InputError, match=r"quote in row 10 joins 3 lines.*\n.*quotes = false"):
        load("a.tsv", content, text="text", label="label")
    assert texts_of(load("a.tsv", text="text", label="label", quotes=False)) == texts
    assert load("a.tsv", text="text", label="label", quotes=True).examples.count == 43


def test_a_quote_that_is_never_closed_names_the_setting_that_reads_it(load):
    content = 'label\ttext\nham\t"call me\nspam\tbuy now\n'
    with pytest.raises(InputError, match=r"never closed.*\n.*quotes = false"):
        load("a.tsv", content, text="text", label="label")
    examples = load("a.tsv", text="text", label="label", quotes=False)
    assert texts_of(examples) == ['"call me', "buy now"]


@pytest.mark.parametrize("delimiter", "\t,;")
def test_quoted_texts_of_several_lines_need_no_setting(load, delimiter):
    draw = random.Random(0)
    words = ["well", "so,", "then;", '"yes"', "no\nand", "12", "end.\n\nNext"]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 6))) for _ in range(300)]
    rows = zip(["ham", "spam"] * 150, texts, strict=True)
    content = written("label,text", rows, delimiter=delimiter)
    assert texts_of(load("a.csv", content, text="text", label="label")) == texts


FLOWERS = [(4.3 + n % 20 / 8, 2 + n % 9 / 8, ("red", "green", "blue")[n % 3]) for n in range(60)]


def bare(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("content", "label", "number"),
    [
        (bare(FLOWERS), "red", "3"),
        (bare(FLOWERS), "colour", "3"),
        (bare(FLOWERS, ";").replace(".", ","), "red", "3"),
        (bare(row[::-1] for row in FLOWERS), "red", "1"),
        (bare([(4.8, 2.1, "pink"), *FLOWERS[1:]]), "pink", "3"),
        ("sep=|\n" + bare(FLOWERS, "|"), "red", "3"),
    ],
    ids=["plain", "another name", "decimal commas", "label first", "a rare class", "sep line"],
)
def test_a_table_with_no_header_loses_no_row(load, content, label, number):
    fix = rf'no header.*\n.*\[data\] header = false and \[data\] label = "{number}"'
    with pytest.raises(InputError, match=fix):
        load("a.csv", content, label=label)
    examples = load("a.csv", label=number, header=False)
    assert examples.x.shape == (60, 2)
    assert examples.x[-1].tolist() in ([np.float32(6.675), 2.625], [2.625, np.float32(6.675)])


def test_a_table_of_texts_with_no_header_loses_no_row(load):
    rows = [(("ham", "spam")[n % 2], f"well, message number {n}") for n in range(30)]
    with pytest.raises(InputError, match=r'\[data\] text = "2" and \[data\] label = "1"'):
        load("a.tsv", bare(rows, "\t"), label="ham", text="text")
    examples = load("a.tsv", label="1", text="2", header=False)
    assert texts_of(examples) == [text for _, text in rows]


def test_a_header_that_looks_like_an_example_can_be_vouched_for(load):
    content = written("4.5,2.5,colour", FLOWERS)
    with pytest.raises(InputError, match="header = true"):
        load("a.csv", content, label="colour")
    assert load("a.csv", label="colour", header=True).features == ("4.5", "2.5")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (
            "What did you think,Would you come again",
            [("It was fine", "not at all"), ("Meh", "yes")],
        ),
        ("0,label", [(0, "a"), (1, "b")]),
    ],
)
def test_an_unusual_header_is_a_header(load, header, rows):
    text, label = header.split(",")
    assert load("a.csv", written(header, rows * 2), text=text, label=label).examples.count == 4


@pytest.mark.parametrize("name", ["label", "Class"])
def test_numbers_beside_a_usual_name_for_the_label_are_a_header(load, name):
    assert load("a.csv", written(f"4,2,{name}", FLOWERS), label=name).features == ("4", "2")


@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize("text", ['"Hi" she said', '"Hi" and "bye"', '"a ""b"""!', '""Hi""'])
def test_a_cell_that_starts_with_a_quotation_keeps_its_quotes(load, delimiter, text):
    rows = [("text", "label"), *[("plain", "a"), ('"whole ""cell"""', "b")] * 40, (text, '"a"')]
    examples = load("a.tsv", bare(rows, delimiter), text="text", label="label")
    assert texts_of(examples)[-3:] == ["plain", 'whole "cell"', text]
    assert examples.classes == ("a", "b")


def test_binary_features_are_not_taken_for_numbered_columns(load):
    with pytest.raises(InputError, match="no header"):
        load("a.csv", "0,1,red\n1,1,blue\n1,0,red\n", label="red")


def customers(name, ids):
    return written(f"{name},age,left", [(i, 20 + n % 9, n % 2) for n, i in enumerate(ids)])


SCATTERED = random.Random(0).sample(range(10**6), 40)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("customer_id", range(1000, 1040)),
        ("PassengerId", SCATTERED),
        ("ID", SCATTERED[:1] + SCATTERED[:39]),
        ("index", SCATTERED),
        ("uuid", [f"{n:x}-c" for n in SCATTERED]),
        ("Kundennummer", range(40, 0, -1)),
    ],
)
def test_a_unique_id_is_left_out_of_training_and_eval_data(load, name, ids):
    training = load("a.csv", customers(name, ids), label="left")
    assert (training.features, training.examples.left_out) == (("age",), {name: "a unique id"})
    for content in (customers(name, [5, 5]), "age,left\n20,0\n21,1\n"):
        assert load("b.csv", content, label="left", like=training).x.tolist() == [[20], [21]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("store_id", [1, 2, 3, 4] * 10),
        ("income", SCATTERED),
        ("paid", SCATTERED),
        ("index", [n / 7 for n in SCATTERED]),
        ("year", range(2000, 2040)),
        ("x", range(40)),
        ("area", range(50, 90)),
        ("temperature", range(40)),
        ("load (kg)", range(1, 41)),
        ("NO", SCATTERED[:1] + SCATTERED[:39]),
    ],
)
def test_a_column_that_is_no_id_stays(load, name, values):
    assert load("a.csv", customers(name, values), label="left").features == (name, "age")


def test_a_count_that_the_labels_quantity_follows_is_a_feature(load):
    def features(labels):
        rows = [(n + 1, n % 7, label) for n, label in enumerate(labels)]
        return load("a.csv", written("workers,site,output", rows), label="output").features

    assert features([n**0.5 + n % 3 / 4 for n in range(40)]) == ("workers", "site")
    assert features(SCATTERED) == ("site",)
    assert features([0] * 20 + [1] * 20) == ("site",)


@pytest.mark.parametrize(
    ("size", "left_out"), [(16, []), (17, ["the last token"]), (23, ["the last 7 tokens"])]
)
def test_the_tokens_after_the_last_window_are_counted(load, tmp_path, size, left_out):
    (tmp_path / "texts").mkdir()
    for examples in (
        load("texts/a.txt", "x" * size, context=8),
        load("texts", context=8),
        load("a.csv", "text\n" + "x" * size, text="text", context=8),
    ):
        assert (examples.examples.count, list(examples.examples.left_out)) == (2, left_out)


def test_an_id_stays_if_it_is_asked_for_or_is_the_only_feature(load):
    content = customers("id", range(40))
    assert load("a.csv", content, label="left", include=("ID",)).features == ("id", "age")
    assert load("a.csv", label="left", ignore=("age",)).features == ("id",)
    assert len(load("a.csv", label="left", categories=("id",)).features) == 41


def test_a_row_of_totals_under_an_unused_column_is_no_example(load):
    content = "name,size,price\nant,1,2.5\nbee,2,3.5\nTotal,3,6\n,,\n"
    with pytest.raises(InputError, match="last row holds totals"):
        load("a.csv", content, label="price", ignore=("name",), categorical=False)


def test_a_list_of_columns_is_split_at_commas_that_no_name_has(load):
    content = 'a,b,"b,c",c,d,label\n1,2,3,4,5,x\n1,2,3,4,5,y\n'
    assert load("a.csv", content, label="label", ignore=("a, b",)).features == ("b,c", "c", "d")
    assert load("a.csv", label="label", ignore=("b,c",)).features == ("a", "b", "c", "d")
    assert load("a.csv", label="label", categories=("a,d",)).features[::4] == ("a=1", "d=5")


LINES = '{"a": 1, "b": 2, "label": "x"}\n' * 3 + '{"a": 1, "b": 2, "label": "y", "note": "n"}\n'


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", LINES, {"label": "label", "ignore": ("note,bb",)}, "no column 'bb'"),
        ("a.jsonl", LINES, {"text": "label", "ignore": ("label",)}, "is the text or the label"),
        ("a.csv", "t,y\nhi,0\n", {"text": "t", "ignore": ("z",)}, "no column 'z'"),
        ("a.txt", "some text", {"ignore": ("z",)}, "plain text and has no columns"),
    ],
)
def test_a_column_setting_that_changes_nothing_is_refused(load, name, content, options, message):
    with pytest.raises(InputError, match=message):
        load(name, content, context=2, **options)


def test_whatever_is_not_read_is_listed(load, tmp_path):
    def left_out(*arguments, **options):
        return list(load(*arguments, **options).examples.left_out)

    titled = "Survey\n,a,b,label\n0,1,2,x\n1,3,4,y\n"
    assert left_out("a.csv", titled, label="label", ignore=("b",)) == ["row 1", "column 1", "b"]
    assert left_out("a.jsonl", LINES, label="label", ignore=("note",)) == ["note"]
    assert left_out("a.jsonl", text="a", label="label") == ["b", "note"]
    assert left_out("a.csv", "a,b,c\n1,,x\n2,,y\n", label="c", categories=("b",)) == ["b"]
    assert left_out("a.npz", arrays(x=np.ones(2), y=np.arange(2), x_test=np.ones(2))) == ["x_test"]
    for name in ("ant/1.png", "bee/1.png", "loose.png"):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(path)
    (tmp_path / "images/ant/2.dcm").touch()
    assert left_out("images") == ["ant/2.dcm", "loose.png"]


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("xl/workbook.xml", "Save the sheet as CSV"),
        ("word/document.xml", "Save it as plain text"),
        ("data/data.pkl", "torch.save"),
        ("table.csv", "ZIP archive. Unpack it"),
    ],
)
def test_a_zipped_format_is_named_although_a_label_is_set(load, member, message):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(member, "")
    with pytest.raises(InputError, match=message):
        load("a.xlsx", file.getvalue(), label="price")


def test_a_class_folder_whose_name_is_not_text_is_named(load, tmp_path):
    for name in ("ant", "caf\udce9"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / name / "1.png")
    with pytest.raises(InputError, match="is not UTF-8"):
        load("images")
