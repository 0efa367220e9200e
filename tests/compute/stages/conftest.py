from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch

from market.compute.program.building.builder import Builder
from market.compute.stages.language import programs
from node.poster.stages.model import parts
from tensorbid.distributed import DistributedModel
from tests.compute.stages.twin import Twin


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Use one thread. On tensors this small, a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@contextmanager
def wide_products():
    """Give every product 28 bits, so that results can be held to float32's own rounding."""
    programs.build.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "Builder", partial(Builder, is_wide=True))
        patch.setattr(parts, "Builder", lambda is_wide: Builder(is_wide=True))
        yield
    programs.build.cache_clear()


@pytest.fixture
def wide():
    with wide_products():
        yield


@pytest.fixture
def distribute():
    """Return a function that gives a distributed model and its in-process marketplace."""
    with ExitStack() as models:

        def open_model(source, *, replays=False, offers=(8 << 30,) * 6, **options):
            twin = Twin(offers, replays=replays)
            model = DistributedModel(source, marketplace=twin, **{"training": True, **options})
            return models.enter_context(model), twin

        yield open_model
