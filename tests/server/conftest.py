import json
import shutil

import pytest

from tests.frontend.loading import load_frontend
from tests.server.harness import MODEL, real_server, scripted_server
from tests.tiny_models import write_qwen

KEY = "sk-test-key"
# Shows the whole of every message, so that tests can read what a request became.
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' ~ call.function.name ~ call.function.arguments | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' ~ ('' if enable_thinking is false else '<think>\\n') }}"""


@pytest.fixture(scope="package")
def byte_model(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="package")
def long_model(byte_model, tmp_path_factory):
    """Its context takes so long to fill that no test can be too late to interrupt it."""
    folder = shutil.copytree(byte_model, tmp_path_factory.mktemp("long") / "qwen")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 65536}))
    return folder


@pytest.fixture(scope="package")
def byte_frontend(byte_model):
    return load_frontend(byte_model, TEMPLATE)


@pytest.fixture(scope="package")
def scripted(byte_frontend):
    settings = {"model_id": MODEL, "max_request_mib": 16, "response_store_max_records": 4}
    with scripted_server(byte_frontend, **settings) as server:
        yield server


@pytest.fixture(scope="package")
def capy(capy_tiny, tmp_path_factory):
    """The trained model on two ranks, with speculation."""
    folder = tmp_path_factory.mktemp("capy")
    flags = ["--tp", "2", "--spec", "mtp", "--max-context", "2048", "--kv-capacity", "4096"]
    flags += ["--kv-lease-window", "64", "--prefill-chunk", "256"]
    flags += ["--temperature", "0", "--api-key", KEY, "--request-log-jsonl", folder / "log.jsonl"]
    with real_server(capy_tiny / "model", folder, *flags, key=KEY) as server:
        yield server
