import numpy as np
import pytest

from node.poster.data import read_dataset, read_examples
from node.poster.data.examples import Reading


class Loaded:
    """Examples with all their rows in memory."""

    def __init__(self, examples):
        blocks = list(examples.blocks())
        self.examples, self.digest = examples, examples.digest()
        self.features, self.classes = examples.features, examples.classes
        self.arrays = {
            c.name: np.concatenate([b[c.name] for b in blocks]) for c in examples.columns
        }
        self.x, self.y = self.arrays.get("x"), self.arrays.get("y")
        for column in examples.columns:
            array = self.arrays[column.name]
            assert (array.dtype, array.shape) == (column.dtype, (examples.count, *column.shape))


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def load(tmp_path, scratch):
    def load(name, content=None, like=None, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Loaded(read_examples(path, Reading(**options), scratch, like and like.examples))

    return load


@pytest.fixture
def load_dataset(scratch):
    return lambda dataset, like=None: Loaded(read_dataset(dataset, scratch, like and like.examples))
