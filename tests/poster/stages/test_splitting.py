import pytest

from market.base.errors import InputError
from node.poster.stages.splitting import TensorGroup, split

MIB = 1 << 20


def sizes(efforts, offers, stages=None, replicas=1, memories=None):
    memories = memories or [10] * len(efforts)
    pairs = enumerate(zip(memories, efforts, strict=True))
    groups = [TensorGroup((f"layer{n}",), memory * MIB, effort) for n, (memory, effort) in pairs]
    runs = split(groups, [offer * MIB for offer in offers], 5 * MIB, stages, replicas)
    assert [group for run in runs for group in run] == groups
    return [len(run) for run in runs]


def test_there_are_as_few_stages_as_fit_and_the_slowest_is_as_fast_as_can_be():
    assert sizes([1] * 6, [100, 100]) == [6]
    assert sizes([1] * 6, [45] * 4) == [3, 3]
    assert sizes([5, 1, 1, 1, 1, 1], [100] * 2, stages=2) == [1, 5]
    assert sizes([0, 0, 9], [100] * 3, stages=3) == [1, 1, 1]


def test_memory_comes_before_balance_and_every_replica_must_fit():
    assert sizes([1] * 6, [15, 55]) == [5, 1]
    assert sizes([1] * 6, [100, 45, 25, 25], replicas=2) == [4, 2]
    assert sizes([1] * 6, [45, 25], stages=3) == [2, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offers": [], "stages": None}, "No miner that can run"),
        ({"offers": [45], "replicas": 2}, "does not fit"),
        ({"offers": [99] * 9, "stages": 4}, "at most 3 stages"),
        ({"offers": [30] * 3, "stages": 1}, "offer 30, 30, 30 MiB .* It needs 30 MiB.*more stages"),
        ({"offers": [30] * 3, "memories": [1, 50, 1]}, "layer1 with .* needs 50 MiB"),
    ],
)
def test_a_model_that_cannot_be_placed_is_told_why(options, message):
    with pytest.raises(InputError, match=message):
        sizes([1] * 3, **options)
