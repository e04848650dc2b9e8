"""Downloads by the hub's own client, from a hub of the test's on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

from capyflash.api import locate
from capyflash.cli.main import main
from capyflash.runtime.settings import Settings
from capyflash.weights.ninfer import writer
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import open_checkpoint, resolve
from capyflash.weights.recipes import find_recipe
from tests.weights.checks import assert_same_bits, refused
from tests.weights.test_huggingface import edit_config

ID, COMMIT = "capy/tiny", "0" * 40


class Answers(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.requests += 1
        name = path.partition("/resolve/")[2].partition("/")[2]
        if ID not in path:
            return self.begin(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.begin(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": ID, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.begin(200, json.dumps(info).encode())
        self.server.fetched.add(name)
        return self.begin(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": COMMIT})

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def begin(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves its `files` as the one repository, and notes which are `fetched`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        server.files, server.fetched, server.requests = {}, set(), 0
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def in_parts(qwen, tmp_path, monkeypatch):
    """The files of the tiny model as `tiny[1].ninfer`."""
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 2_000_000)
    (folder := tmp_path / "parts").mkdir()
    Conversion(open_checkpoint(str(qwen)), find_recipe("bf16")).write(folder / "tiny[1].ninfer")
    return files_of(folder)


def resolved_without_a_request(hub, **options):
    before, path = hub.requests, resolve(ID, **options)
    assert hub.requests == before
    return path


def test_only_needed_files_are_downloaded_and_only_once(hub, qwen):
    side_files = files_of(qwen)
    shard = {"layers-0.safetensors": side_files.pop("model.safetensors")}
    index = {"weight_map": {"any": "layers-0.safetensors"}}
    side_files["model.safetensors.index.json"] = json.dumps(index).encode()
    others = ("README.md", "pytorch_model.bin", "modeling.py", "spare.safetensors", "also.ninfer")
    others += ("variants/mtp-int8/model.safetensors",)
    hub.files = side_files | shard | dict.fromkeys(others, b"unwanted")

    assert resolve(ID, weights=False) == resolved_without_a_request(hub, weights=False)
    assert hub.fetched == side_files.keys()
    assert resolve(ID) == resolved_without_a_request(hub)
    assert hub.fetched == {*side_files, *shard}
    assert open_checkpoint(resolve(ID)).name == ID


def test_a_cached_drafter_needs_no_request_though_it_has_no_tokenizer(hub):
    config = json.dumps({"architectures": ["DFlash2DraftModel"]}).encode()
    hub.files = {"config.json": config, "model.safetensors": b"weights"}
    assert resolve(ID) == resolved_without_a_request(hub)


def test_a_cached_model_without_a_tokenizer_opens_offline(hub, qwen, monkeypatch):
    hub.files = {name: data for name, data in files_of(qwen).items() if "tokenizer" not in name}
    path = resolve(ID)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(ID) == path


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with 'hqq'"),
        ({"quantization_config": {"format": "mxfp4-pack-quantized"}}, "quantised with 'mxfp4"),
        ({"model_type": "qwen3"}, "'qwen3' is not supported"),
        ({"head_dim": 96}, "a head_dim of 64"),
    ],
)
def test_an_unreadable_model_is_refused_before_its_weights_are_fetched(hub, qwen, config, cause):
    edit_config(qwen, **config)
    hub.files = files_of(qwen)
    with refused(cause):
        locate(Settings(model=ID))
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    "line",
    [
        "{id} --prompt hi --quantize nvpf4",
        "{id} --prompt hi --spec dflash --drafter ./absent",
        "./absent --prompt hi --spec dflash --drafter {id}",
        "convert {id} --recipe fp8 --out {qwen}/tokenizer.json",
        "convert {id} --recipe fp8 --out {qwen}/a.ninfer --components vison",
        "convert {id} --recipe gguf-2bit --out {qwen}/a.ninfer",
    ],
)
def test_a_slip_in_the_command_costs_no_download(hub, qwen, line):
    hub.files = files_of(qwen)
    assert main(line.format(id=ID, qwen=qwen).split()) == 1
    assert "model.safetensors" not in hub.fetched


def test_a_hub_model_converts_and_answers(hub, qwen, tmp_path):
    hub.files = files_of(qwen)
    assert main(f"convert {ID} --recipe fp8 --device cpu --out {tmp_path}/a.ninfer".split()) == 0
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert main(f"{ID} --quantize fp8 --device cpu --prompt hi --max-new 1".split()) == 0


def test_an_index_left_over_from_a_merge_is_not_followed(hub, qwen):
    index = json.dumps({"weight_map": {"any": "gone.safetensors"}}).encode()
    hub.files = files_of(qwen) | {"model.safetensors.index.json": index}
    assert open_checkpoint(resolve(ID)).name == ID


def test_a_model_that_cannot_be_had_is_named(hub, monkeypatch):
    with refused("capy/absent is neither a local path nor a model on the hub"):
        resolve("capy/absent")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(f"cannot download {ID}"):
        resolve(ID)


def test_a_ninfer_file_is_downloaded_with_its_parts(hub, in_parts, qwen):
    hub.files = in_parts | {"config.json": b"{}", "README.md": b"unwanted"}
    with refused("this command fetches no weights"):
        resolve(ID, weights=False)
    hf_hub_download(ID, "tiny[1].ninfer")  # as an interruption would leave it

    path = resolve(ID)
    assert len(in_parts) > 2 and hub.fetched == in_parts.keys()
    assert path == resolved_without_a_request(hub) == resolved_without_a_request(hub, weights=False)
    norms = (open_checkpoint(str(p)).tensor("mtp/final_norm", (128,)) for p in (path, qwen))
    assert_same_bits(*norms)


def test_of_several_ninfer_files_the_user_fetches_one(hub, in_parts):
    hub.files = in_parts | {"other.ninfer": b"unwanted"}
    with refused(r"holds other.ninfer, tiny\[1\].ninfer"):
        resolve(ID)
    assert not hub.fetched
    entry, *_ = (hf_hub_download(ID, name) for name in sorted(in_parts))
    assert resolve(ID) == entry
