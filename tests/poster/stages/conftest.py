"""These tests share the fixtures of the tests of a stage."""

from tests.compute.stages.conftest import distribute, one_thread, wide  # noqa: F401
