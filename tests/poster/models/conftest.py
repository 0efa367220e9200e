"""These tests share the fixtures of the training tests."""

from tests.compute.training.conftest import (  # noqa: F401
    _one_torch_thread,
    job,
    job_file,
    local_job,
    module_job,
    settings_job,
    wide_products,
)
