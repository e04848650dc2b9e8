import pytest

from tests.frontend.loading import load_frontend
from tests.tiny_models import write_qwen

QWEN_TEMPLATES = ["3_5_think", "3_5_nothink", "3_6", "3_6_v2", "3_8", "3_8_v2"]


@pytest.fixture(scope="package")
def byte_model(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="package")
def byte_frontend(byte_model):
    """One token for each byte, and Qwen's control tokens."""
    return load_frontend(byte_model)


@pytest.fixture(scope="package")
def capy_frontend(capy_tiny):
    return load_frontend(capy_tiny / "model")


@pytest.fixture(scope="package", params=["capy-tiny", "qwen"])
def templates(request, capy_tiny):
    """Chat templates by name: our own, or every revision of Qwen's."""
    if request.param == "capy-tiny":
        return {"capy-tiny": (capy_tiny / "model/chat_template.jinja").read_text()}
    folder = request.getfixturevalue("third_party") / "qwen/chat_templates"
    return {name: (folder / f"qwen{name}.jinja").read_text() for name in QWEN_TEMPLATES}
