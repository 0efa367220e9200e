from contextlib import ExitStack

import pytest

from tensorbid.distributed import DistributedModel
from tests.stages.twin import Twin


@pytest.fixture
def distribute():
    """Returns the model and its twin."""
    with ExitStack() as models:

        def open_model(source, *, replays=False, offers=(8 << 30,) * 6, **options):
            twin = Twin(offers, replays=replays)
            model = DistributedModel(source, marketplace=twin, **{"training": True, **options})
            return models.enter_context(model), twin

        yield open_model
