import pytest


@pytest.fixture(scope="session")
def llama():
    from tests.decoders import tiny_llama

    return tiny_llama()
