import gzip
import io
import random
import struct
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from market.base.errors import InputError
from node.poster.data import arrays

X = np.arange(24).reshape(4, 2, 3)
Y = np.array([0, 3, 1, 0])
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def read(load):
    return partial(load, categorical=True)


@pytest.fixture
def npz(tmp_path):
    def npz(save=np.savez, **stored):
        save(tmp_path / "data.npz", **(stored or {"x": X, "y": Y}))
        return tmp_path / "data.npz"

    return npz


def idx_bytes(array, code=0x08, dtype="u1"):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("u1", "u1"), ("i1", "i8"), ("u8", "i8"), (">i4", "i8"), ("f2", "f4"), (">f8", "f4")],
)
def test_feature_types(read, npz, stored, wanted):
    examples = read(npz(x=X.astype(stored), y=Y.astype("u1")))
    np.testing.assert_array_equal(examples.x, X.astype(wanted), strict=True)
    np.testing.assert_array_equal(examples.y, Y, strict=True)
    assert (examples.features, examples.classes) == (None, None)


def test_kinds_of_label(read, npz):
    assert read(npz(x=X, y=X)).y.tolist() == X.tolist()
    assert read(npz(x=X, y=Y.astype(float))).y.dtype == np.int64
    assert read(npz(x=X, y=Y > 0)).y.tolist() == [0, 1, 1, 0]
    np.testing.assert_array_equal(read(npz(), categorical=False).y, Y.astype("f4"), strict=True)
    named = read(npz(x=X, y=np.array(["dog", "cat", "dog", "ant"])))
    assert (named.classes, named.y.tolist()) == (("ant", "cat", "dog"), [2, 1, 2, 0])
    assert read(npz(x=X[:1], y=np.array([b"dog"])), like=named).y.tolist() == [2]


def test_digest_follows_the_values_and_not_the_format(read, npz, tmp_path):
    (tmp_path / "table.csv").write_text("a,b,kind\n0.1,2,dog\n3,4,cat\n")
    table = read(tmp_path / "table.csv", label="kind")
    x = np.asfortranarray([[0.1, 2], [3, 4]])
    assert read(npz(np.savez_compressed, X=x, Y=[1, 0])).digest == table.digest
    assert read(npz(x=x.reshape(2, 1, 2), y=[1, 0])).digest != table.digest
    with pytest.raises(InputError, match="same format"):
        read(npz(x=x, y=[1, 0]), like=table)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"x": X, "y_train": Y}, "no array 'y'; the archive holds 'x', 'y_train'"),
        ({"x": X, "y": Y[:3]}, "first axis of both"),
        ({"x": 1, "y": 1}, "first axis of both"),
        ({"x": X[:0], "y": Y[:0]}, "is empty"),
        ({"x": np.where(X == 7, np.nan, X), "y": Y}, r"x\[1, 0, 1\] = nan is not a finite"),
        ({"x": X * 1e300, "y": Y}, r"x\[0, 0, 1\] = 1e\+300 is not a finite"),
        ({"x": X.astype("u8") + 2**63, "y": Y}, "does not fit int64"),
        ({"x": X * 1j, "y": Y}, "x holds complex128"),
        ({"x": X.astype(object), "y": Y}, "pickled Python objects"),
        ({"x": X, "y": Y - 1}, r"y\[0\] = -1 is out of range"),
        ({"x": X, "y": Y * 10**6}, r"y\[1\] = 3000000 is out of range"),
        ({"x": X, "y": Y / 2}, r"y\[1\] = 1.5 is not a class number"),
        ({"x": X, "y": np.eye(4)}, "one-hot"),
    ],
)
def test_faulty_arrays(read, npz, stored, message):
    with pytest.raises(InputError, match=message):
        read(npz(**stored))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, :1], Y, r"here is x int64\[1, 3\].* it is x int64\[2, 3\]"),
        (X.astype("u1"), Y, "here is x uint8"),
        (X, Y[:, None], r"y int64\[1\]"),
        (X, Y.astype(str), "labels are text here"),
        (X, np.array([0, 1, 2, 3]), r"y\[2\] = 2 is not a class in the training file"),
    ],
)
def test_eval_arrays_that_do_not_fit(read, npz, x, y, message):
    training = read(npz())
    with pytest.raises(InputError, match=message):
        read(npz(x=x, y=y), like=training)


def test_eval_tokens_need_only_be_in_range(read, npz):
    training = read(npz(x=X, y=X * 2))
    assert read(npz(x=X, y=X), like=training).y.max() == 23
    with pytest.raises(InputError, match="47 is not a class"):
        read(npz(x=X, y=X * 2 + 1), like=training)


def test_arrays_have_no_label_column(read, npz):
    with pytest.raises(InputError, match=r"Remove \[data\] label"):
        read(npz(), label="age")


def test_huge_arrays_are_refused_from_their_headers(read, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 10**6)}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    (tmp_path / "images").write_bytes(struct.pack(">HBB2I", 0, 8, 2, 10**6, 10**9))
    (tmp_path / "labels").write_bytes(struct.pack(">HBBI", 0, 8, 1, 10**6))
    for name, message in (("huge.npz", "has room for"), ("images", "over the limit of 67,108,864")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_workbook(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="Save the sheet as CSV"):
        read(tmp_path / "data.xlsx")


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"),
        ("t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte"),
    ],
)
def test_idx_pair(read, tmp_path, images, labels):
    for name, data in ((images, idx_bytes(X)), (labels, idx_bytes(Y, 0x0C, ">i4"))):
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    examples = read(tmp_path / images)
    np.testing.assert_array_equal(examples.x, X.astype("u1"), strict=True)
    np.testing.assert_array_equal(examples.y, Y, strict=True)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("images-idx3", idx_bytes(X), "Put 'labels-idx1' in the same folder"),
        ("labels-idx1", idx_bytes(Y), "Give the images file"),
        ("images", idx_bytes(X)[:-1], "damaged or cut short"),
        ("images", idx_bytes(X) + b"!", "damaged or cut short"),
        ("images", idx_bytes(X[:0]), "is empty"),
        ("images.gz", gzip.compress(idx_bytes(X))[:-9], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_idx(read, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "labels").write_bytes(idx_bytes(Y[:0] if "empty" in message else Y))
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npz", "packed npz", "idx", "packed idx", "table"])
def test_damage_gives_an_input_error_and_no_other(read, npz, tmp_path, kind):
    intact = {
        "npz": npz().read_bytes(),
        "packed npz": npz(np.savez_compressed).read_bytes(),
        "idx": idx_bytes(X),
        "packed idx": gzip.compress(idx_bytes(X), mtime=0),
        "table": b'sep=;\n;a;y\n0;"1,5";2\n1;-3e2;4\n',
    }[kind]
    (tmp_path / "labels").write_bytes(idx_bytes(Y))
    chance = random.Random(0)
    for _ in range(100):
        damaged = bytearray(intact)
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        (tmp_path / "images").write_bytes(damaged)
        with suppress(InputError):
            examples = read(tmp_path / "images", label="y")
            assert len(examples.x) == len(examples.y)


@pytest.mark.slow
def test_fashion_mnist(read):
    examples = read(FASHION / "t10k-images-idx3-ubyte.gz")
    assert (examples.x.shape, examples.x.dtype) == ((10_000, 28, 28), np.uint8)
    assert np.bincount(examples.y).tolist() == [1000] * 10


@pytest.mark.parametrize("order", "CF")
def test_arrays_are_read_in_blocks(read, npz, monkeypatch, order):
    monkeypatch.setattr(arrays, "BLOCK_VALUES", 18)
    assert read(npz(np.savez_compressed, x=X.copy(order), y=Y)).x.tolist() == X.tolist()
    with pytest.raises(InputError, match=r"x\[3, 1, 0\] = nan"):
        read(npz(x=np.where(X == 21, np.nan, X).copy(order), y=Y))


def test_several_inputs(read, npz):
    named = read(npz(mask=X > 3, ids=X, y=np.where(X > 3, X, -100)), categorical=None)
    assert [(name, part.dtype) for name, part in named.arrays.items()] == [
        ("x.ids", "int64"),
        ("x.mask", "bool"),
        ("y", "int64"),
    ]
    numbered = read(npz(x1=X, x0=X / 2, y=Y / 2), categorical=None)
    assert list(numbered.arrays) == ["x0", "x1", "y"]
    assert numbered.y.tolist() == [0, 1.5, 0.5, 0]
