"""Models on a hub of the test's own, on loopback."""

import copy
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save

from capyflash.api import locate
from capyflash.cli.main import main
from capyflash.errors import CapyflashError, ModelError
from capyflash.planning import planner
from capyflash.runtime.settings import Settings
from capyflash.weights.hub import transfer
from capyflash.weights.huggingface.folder import Folder
from capyflash.weights.huggingface.shards import Shards
from capyflash.weights.ninfer import writer
from capyflash.weights.ninfer.convert import Conversion
from capyflash.weights.open import headers_of, open_checkpoint, resolve
from capyflash.weights.recipes import find_recipe
from tests.cli import fake_gpus
from tests.cli.fake_gpus import card
from tests.weights.checks import assert_same_bits, refused
from tests.weights.gguf_files import model_draft
from tests.weights.mock_hub import ID, Hub, etag, files_of
from tests.weights.test_huggingface import edit_config

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process, and any that it starts, use it with an empty cache."""
    with Hub() as server:
        cache = str(tmp_path / "cache")
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_hang_up.set()
        server.shutdown()


def partial_files():
    return [*Path(constants.HF_HUB_CACHE).rglob("*.incomplete")]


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
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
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


def test_of_several_ninfer_files_the_id_names_one(hub, in_parts, monkeypatch):
    hub.files = in_parts | {"tiny[1]_large.ninfer": b"unwanted"}
    for name in ("", ":tiny", ":absent"):
        with refused(r"holds tiny\[1\].ninfer, tiny\[1\]_large.ninfer"):
            resolve(ID + name)
    assert not hub.sent

    path = resolve(f"{ID}:tiny[1]")
    assert hub.fetched == in_parts.keys()
    requests = hub.requests
    assert resolve(f"{ID}:tiny[1].ninfer") == resolve(ID) == path and hub.requests == requests
    assert resolve(f"{ID}:LARGE").endswith("_large.ninfer")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(f"{ID}:1].nin") == path


def test_a_tag_fetches_one_gguf_model_with_its_mtp_file(hub, qwen, tmp_path, monkeypatch):
    (folder := tmp_path / "shards").mkdir()
    draft = model_draft(qwen)
    mtp = copy.copy(draft)
    mtp.tensors = {n: draft.tensors.pop(n) for n in [*draft.tensors] if n.startswith("blk.4.")}
    draft.write(folder / "tiny-Q4_0.gguf", tensors_per_shard=30)
    needed = {f"Q4_0/{name}": data for name, data in files_of(folder).items()}
    needed["mtp-tiny.gguf"] = mtp.write(tmp_path / "mtp.gguf").read_bytes()
    hub.files = needed | dict.fromkeys(("tiny-Q8_0.gguf", "config.json"), b"unwanted")
    with refused(r"holds Q4_0/tiny-Q4_0-00001-of-00002.gguf, tiny-Q8_0.gguf"):
        resolve(f"{ID}:Q5_0")
    with pytest.raises(ModelError, match=f"`hf download {ID} {' '.join(sorted(needed))}`"):
        resolve(f"{ID}:Q4_0", weights=False)

    path = locate(Settings(model=f"{ID}:q4_0", spec="mtp")).model
    assert hub.fetched == needed.keys() and "mtp" in open_checkpoint(path).configs
    sent = hub.sent.total()
    assert locate(Settings(model=f"{ID}:q4_0")).model == path and hub.sent.total() == sent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(f"{ID}:Q4_0") == path


@pytest.mark.parametrize(
    "cause", ["architecture 'gemma3'", "pre-tokenizer 'tekken'", "type TQ2_0", "lacks the shard"]
)
def test_a_gguf_file_that_cannot_run_is_refused_from_its_header(hub, qwen, tmp_path, cause):
    draft = model_draft(qwen, pre="tekken" if "tekken" in cause else "qwen35")
    draft.architecture = "gemma3" if "gemma3" in cause else draft.architecture
    if "TQ2_0" in cause:
        draft.quantise_one("blk.0.ffn_down.weight", "TQ2_0")
    name = "a-00001-of-00002.gguf" if "shard" in cause else "a.gguf"
    hub.files = {name: draft.write(tmp_path / "a.gguf").read_bytes()}
    with refused(cause):
        locate(Settings(model=ID))
    assert hub.sent[name] < len(hub.files[name]) / 4


@pytest.mark.parametrize("name", ["", ":tiny"])
def test_a_repository_with_no_such_model_says_so(hub, name):
    hub.files = {"pytorch_model.bin": b"", "README.md": b""}
    with refused("has no .ninfer or .gguf files" if name else "neither a config.json nor a"):
        resolve(ID + name)


def test_a_killed_download_goes_on_from_where_it_was(hub, qwen):
    hub.files = files_of(qwen)
    weights = hub.files[WEIGHTS]
    half = hub.breaks_at[WEIGHTS] = len(weights) // 2
    hub.may_hang_up.clear()
    command = [sys.executable, "-m", "capyflash", "serve", ID, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command) as server:
        while hub.breaks_at or [path.stat().st_size for path in partial_files()] != [half]:
            assert server.poll() is None
            time.sleep(0.05)
        server.kill()

    # The hub's own client leaves the first of these, and a file since replaced the second.
    for stranded in (f"{etag(WEIGHTS, weights)}.0badcafe", "f" * 64):
        partial_files()[0].with_name(f"{stranded}.incomplete").write_bytes(b"stranded")
    hub.sent.clear()
    assert Path(resolve(ID), WEIGHTS).read_bytes() == weights
    assert hub.sent == {WEIGHTS: len(weights) - half} and not partial_files()


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_broken_connection_is_made_again(hub, qwen, serves_ranges):
    hub.files, hub.serves_ranges, hub.breaks_at = files_of(qwen), serves_ranges, {WEIGHTS: 1000}
    assert Path(resolve(ID), WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert hub.sent[WEIGHTS] == len(hub.files[WEIGHTS]) + (0 if serves_ranges else 1000)


def test_a_file_with_the_wrong_hash_is_not_kept(hub, qwen):
    hub.files, hub.corrupts = files_of(qwen), True
    with refused("does not match its SHA-256"):
        resolve(ID)
    hub.corrupts = False
    assert not partial_files() and Path(resolve(ID), WEIGHTS).read_bytes() == hub.files[WEIGHTS]


def test_a_full_disk_is_reported_before_the_download(hub, qwen, monkeypatch):
    hub.files = files_of(qwen)
    room = SimpleNamespace(free=len(hub.files[WEIGHTS]) - 1)
    monkeypatch.setattr(transfer.shutil, "disk_usage", lambda _: room)
    with refused("GB more in .* GB free"):
        resolve(ID)
    assert WEIGHTS not in hub.sent


def test_a_fault_of_ours_is_not_blamed_on_the_connection(hub, qwen, monkeypatch):
    hub.files = files_of(qwen)
    monkeypatch.delattr(transfer.RemoteFile, "download")
    with pytest.raises(AttributeError):
        resolve(ID)


@pytest.mark.parametrize("kind", ["checkpoint", "ninfer"])
def test_plan_and_inspect_say_from_headers_what_they_say_of_the_files(
    hub, qwen, tmp_path, monkeypatch, capsys, kind
):
    hub.files = files_of(qwen)
    if kind == "ninfer":
        monkeypatch.setattr(writer, "MAX_FILE_BYTES", 700_000)
        (folder := tmp_path / "converted").mkdir()
        Conversion(open_checkpoint(str(qwen)), find_recipe("nvfp4")).write(folder / "a.ninfer")
        hub.files = files_of(folder)
        assert len(hub.files) > 1

    def output():
        assert main(["inspect", ID, "--parameters"]) == 0
        assert main(["plan", ID, "--vram-mib", "3000,4000", "--tp", "2", "--profile", "auto"]) == 0
        return capsys.readouterr().out

    from_headers = output()
    assert "cannot run" not in from_headers and ("nvfp4" in from_headers) == (kind == "ninfer")
    assert hub.sent.total() < sum(map(len, hub.files.values())) / 2
    assert not any(".ninfer" in name or name == WEIGHTS for name in hub.fetched)
    resolve(ID)
    assert output() == from_headers


def test_the_headers_come_with_the_column_orders_that_readers_check(hub):
    order = torch.arange(4096, dtype=torch.int32) // 128
    tensors = {"a.qweight": torch.ones(2**18, dtype=torch.int32), "b.g_idx": order}
    hub.files = {"config.json": b"{}", WEIGHTS: save(tensors)}
    with headers_of(ID, None) as (path, _):
        assert torch.equal(Shards(Folder(Path(path))).view("b.g_idx"), order)
    assert hub.sent[WEIGHTS] < 2 * order.nbytes and not os.path.exists(path)


@pytest.mark.parametrize(
    ("cards", "settings", "cause"),
    [
        ([card(capability=(7, 5))], {}, "compute capability 7.5"),
        ([card()], {"tp": 2}, "there is no GPU 1"),
        ([card(free=10)], {}, "does not fit card 0"),
        ([card()], {"vision": True}, "vision"),
        ([], {}, "does not fit cpu"),
    ],
)
def test_what_this_machine_cannot_run_is_refused_before_the_download(
    hub, qwen, tmp_path, monkeypatch, cards, settings, cause
):
    hub.files = files_of(qwen)
    fake_gpus.install(monkeypatch, tmp_path, cards)
    monkeypatch.setattr(planner, "free_host_bytes", lambda: 10 << 20)
    with pytest.raises(CapyflashError, match=cause):
        locate(Settings(model=ID, **settings))
    assert WEIGHTS not in hub.fetched
