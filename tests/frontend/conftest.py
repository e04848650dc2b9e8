import pytest

from tests.frontend.loading import load_frontend
from tests.tiny_models import write_qwen


@pytest.fixture(scope="package")
def byte_model(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="package")
def byte_frontend(byte_model):
    """One token for each byte, and Qwen's control tokens."""
    return load_frontend(byte_model)


@pytest.fixture(scope="package")
def capy_frontend(fixtures):
    return load_frontend(fixtures / "capy-tiny" / "model")
