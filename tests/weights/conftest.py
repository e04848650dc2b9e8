import copy
import shutil

import pytest

from tests.tiny_models import write_qwen
from tests.weights.artifacts import Artifact


@pytest.fixture(scope="session")
def pristine_artifact():
    return Artifact()


@pytest.fixture
def artifact(pristine_artifact):
    return copy.deepcopy(pristine_artifact)


@pytest.fixture(scope="session")
def pristine_qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def qwen(pristine_qwen, tmp_path):
    """A Hugging Face folder that the test may damage."""
    return shutil.copytree(pristine_qwen, tmp_path / "tiny-qwen")
