from contextlib import ExitStack

import pytest
import torch

from tensorbid.distributed import DistributedModel
from tests.compute.stages.twin import Twin


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Use one thread, as a worker does. On tensors this small, a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def distribute():
    """Return a function that gives a distributed model and its in-process marketplace."""
    with ExitStack() as models:

        def open_model(source, *, replays=False, offers=(8 << 30,) * 6, **options):
            twin = Twin(offers, replays=replays)
            model = DistributedModel(source, marketplace=twin, **{"training": True, **options})
            return models.enter_context(model), twin

        yield open_model
