import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from market.base.errors import InputError

X = torch.arange(6.0).reshape(2, 3)
Y = torch.tensor([1, 0], dtype=torch.int32)


@pytest.mark.parametrize(
    ("item", "columns"),
    [
        ((X.double(), Y[0]), "x float32[2, 3], y int64[]"),
        (([1, 2], 0.5), "x int64[2], y float32[]"),
        ((X.bfloat16(), Y, Y), "x0 float32[2, 3], x1 int32[2], y int64[2]"),
        (((X > 1, np.ones(2, "u1")), True), "x0 bool[2, 3], x1 uint8[2], y int64[]"),
        (({"b": 1.5, "a": Y}, 1), "x.a int32[2], x.b float32[], y int64[]"),
        ({"labels": [5, -100], "input_ids": [4, 5]}, "x.input_ids int64[2], y int64[2]"),
        ({"input_ids": [4, 5]}, "x.input_ids int64[2]"),
    ],
)
def test_forms_of_item(load_dataset, item, columns):
    found = load_dataset([item] * 2).examples.columns
    assert ", ".join(f"{c.name} {c.dtype}{list(c.shape)}" for c in found) == columns


def test_a_dataset_equals_the_same_arrays_in_a_file(load_dataset, load, tmp_path):
    np.savez(tmp_path / "data.npz", x=X.numpy(), y=Y.numpy())
    assert load_dataset(TensorDataset(X, Y)).digest == load("data.npz").digest


def test_text_labels_are_classes(load_dataset):
    training = load_dataset([(1.0, "rose"), (2.0, "iris"), (3.0, "rose")])
    assert (training.classes, training.y.tolist()) == (("iris", "rose"), [1, 0, 1])
    assert load_dataset([(1.0, "rose")], training).y.tolist() == [1]
    with pytest.raises(InputError, match="eval dataset: Item 1: the class 'tulip' is not in"):
        load_dataset([(1.0, "rose"), (1.0, "tulip")], training)


class Reusing:
    buffer = np.zeros(1, np.float32)

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.buffer[0] = [5, 6][index]
        return self.buffer, index


def test_items_are_copied(load_dataset):
    assert load_dataset(Reusing(2)).x.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(X, 0), (X[0], 1)], r"Item 1: 'x' is float32\[3\], but in item 0 it is float32\[2, 3\]"),
        ([(X, 0), (X, 0.5)], r"Item 1: 'y' is float32\[\], but in item 0 it is int64"),
        ([(X, 0), (X, X, 0)], "Item 1 has 'x0', 'x1', 'y', but item 0 has 'x', 'y'"),
        ([(X, 0), (X / X, 1)], "Item 1: 'x' holds NaN"),
        ([(Image.new("L", (2, 2)), 0)], "Item 0: 'x' is a PIL image"),
        ([{"text": "hello", "label": 0}], "Item 0: 'x.text' is text"),
        ([([[1], [1, 2]], 0)], "not a dense array"),
        ([(X, None)], "'y' is of type NoneType"),
        ([], "empty"),
        (ChainDataset([]), "cannot be read by index"),
        (DataLoader([(X, 0)]), "loader.dataset"),
        (Reusing(3), r"Reading item 2 of the dataset failed at .*test_items.py, line \d+: IndexE"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_faults(load_dataset, dataset, message):
    with pytest.raises(InputError, match=message):
        load_dataset(dataset)
