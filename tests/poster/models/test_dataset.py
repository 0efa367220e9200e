import numpy as np

from market.base.blobs import digest_of
from market.settings.jobfile import TrainSection
from node.poster.data import read_dataset
from node.poster.models.dataset import write_dataset


def test_a_fixed_count_holds_out_the_same_rows_whatever_the_steps(tmp_path):
    source = read_dataset([(np.float32([row]), row % 2) for row in range(1000)], tmp_path)

    def held_out(steps, held=None):
        train = TrainSection(steps=steps)
        return write_dataset(source, None, train, digest_of, tmp_path, held=held).held_out.digest()

    assert held_out(1) != held_out(600)
    assert held_out(1) == held_out(600, held=100)
