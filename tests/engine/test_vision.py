"""Pictures on their way through the engine, against `transformers`."""

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from safetensors.torch import load_file

from capyflash.doctor.kernels.deviation import error
from capyflash.doctor.kernels.samples import CPU, GPU
from capyflash.errors import RequestError, SettingsError
from capyflash.model.config import text_config
from capyflash.model.loader import Loader
from capyflash.model.shard import Shard
from capyflash.model.vision import VisionTower, patches_of, position_offsets, vision_config
from capyflash.runtime.picture import Picture
from capyflash.runtime.sampling import Sampling
from capyflash.weights.open import open_checkpoint
from tests import tiny_models
from tests.driver import as_row, generate, on_gpu, record_branches, setups, start, submit

START, END, IMAGE, VIDEO = 1909, 1910, 1912, 1913
devices = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=[pytest.mark.gpu, pytest.mark.emulated])], ids=str
)


class Scene:
    """A prompt with two images and a video of two frame pairs, and what the oracle makes of it."""

    def __init__(self, folder):
        from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

        generator = torch.Generator().manual_seed(0)
        processor = Qwen2VLImageProcessorPil.from_pretrained(folder, do_resize=False)
        self.prompt, self.pictures, self.patches = [1901, 292, 198], [], []
        for frames, rows, columns in ((1, 3, 5), (2, 2, 3), (2, 2, 3), (1, 13, 11)):
            shape = (frames, 32 * rows, 32 * columns, 3)
            pixels = torch.randint(256, shape, dtype=torch.uint8, generator=generator).numpy()
            self.pictures.append(Picture(len(self.prompt) + 1, rows, columns, pixels.tobytes()))
            self.prompt += [START, *[IMAGE if frames == 1 else VIDEO] * (rows * columns), END, 13]
            stills = [processor(frame, return_tensors="pt").pixel_values for frame in pixels]
            pair = [still.view(-1, 3, 2, 256)[:, :, 0] for still in (stills[0], stills[-1])]
            self.patches.append(torch.stack(pair, dim=2).flatten(1))
        self.prompt += [286, 1299, 282] * 8
        self.pictures = tuple(self.pictures)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, reply=()):
        ids = torch.tensor([[*self.prompt, *reply]])
        return {
            "input_ids": ids,
            "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
            "image_grid_thw": torch.tensor([[1, 6, 10], [1, 26, 22]]),
            "video_grid_thw": torch.tensor([[2, 4, 6]]),
        }

    @torch.no_grad()
    def forward(self, reply=()):
        images, video = torch.cat(self.patches[::3]), torch.cat(self.patches[1:3])
        pixels = {"pixel_values": images, "pixel_values_videos": video}
        return self.model(**self.inputs(reply), **pixels, output_hidden_states=True)

    def check(self, core, tolerance=1e-4, length=5, **fields):
        count = core.token_count
        reply = generate(
            core, self.prompt, length, pictures=self.pictures, top_logprobs=count, **fields
        )
        want = self.forward(reply.tokens[:-1]).logits[0, -length:, :count].log_softmax(1)
        got = torch.stack([as_row(logprobs) for logprobs in reply.logprobs])
        assert (got - want).square().mean().sqrt() / want.std() < tolerance
        return reply.outcome


@pytest.fixture(scope="module")
def folder(capy_tiny):
    return capy_tiny / "model"


@pytest.fixture(scope="module")
def scene(folder):
    return Scene(folder)


def load_tower(path, device):
    checkpoint = open_checkpoint(str(path))
    loader, text = Loader(checkpoint, Shard(), device), text_config(checkpoint.configs["text"])
    tower = VisionTower(loader, vision_config(checkpoint, text), text.hidden_size)
    loader.load()
    return tower


def test_positions(scene):
    want, _ = scene.model.model.get_rope_index(**scene.inputs([13] * 9))
    grids = [(picture.start, picture.rows, picture.columns) for picture in scene.pictures]
    length = len(scene.prompt) + 9
    assert torch.equal(position_offsets(grids, length).T + torch.arange(length), want[:, 0])


@devices
def test_patches_and_tower(folder, scene, device, monkeypatch):
    monkeypatch.setattr("capyflash.model.vision._PATCHES_AT_ONCE", 256)
    tower = load_tower(folder, device)
    for picture, patches in zip(scene.pictures, scene.patches, strict=True):
        grid = (picture.rows, picture.columns)
        ours = patches_of(picture.pixels, *grid, device)
        assert torch.allclose(ours.cpu() / 127.5 - 1, patches, atol=1e-6)
        with torch.no_grad():
            want = scene.model.model.visual(patches, torch.tensor([[1, 2 * grid[0], 2 * grid[1]]]))
        assert error(tower(ours, *grid), want.pooler_output) < (1e-5 if device == CPU else 0.02)


@devices
def test_quantised_tower(third_party, device):
    expected = load_file(third_party / "ninfer/moe-groupwise.expected.safetensors")
    assert expected["vision.grid_thw"].flatten().tolist() == [1, 4, 6]
    tower = load_tower(third_party / "ninfer/moe-groupwise.ninfer", device)
    got = tower((127.5 * (expected["vision.patches"].float() + 1)).to(device), 2, 3)
    assert error(got, expected["vision.output"]) < (1e-5 if device == CPU else 0.02)


@setups("cpu-tp1", "cpu-tp2", "gpu-tp1", "gpu-peer", "gpu-mailbox", emulated=["gpu-tp1"])
def test_logits_with_a_picture_across_chunks(folder, scene, setup):
    where = {"vision_device": setup.get("devices", (0, 1))[1]} if "tp" in setup else {}
    with start(folder, vision=True, prefill_chunk=128, **where, **setup) as core:
        scene.check(core, 0.04 if on_gpu(setup) else 1e-4)


@pytest.mark.parametrize("spec", ["mtp", "dflash", "dflash2"])
def test_drafters(folder, scene, spec):
    drafter = {} if spec == "mtp" else {"drafter": str(folder.parent / spec)}
    with start(folder, device="cpu", vision=True, prefill_chunk=128, spec=spec, **drafter) as core:
        assert scene.check(core).drafted


@pytest.mark.parametrize(("spec", "tp"), [("mtp", 1), ("dflash", 2), ("dflash2", 1)])
def test_a_tree_after_pictures(folder, scene, spec, tp):
    drafter = {} if spec == "mtp" else {"drafter": str(folder.parent / spec)}
    with start(
        folder, device="cpu", tp=tp, vision=True, spec=spec, draft_tree=15, **drafter
    ) as core:
        branches = record_branches(core)
        scene.check(core, length=20, sampling=Sampling(temperature=1.0))
    assert any(branches)


def test_mtp_reads_the_pictures_embeddings(folder, scene):
    weights = {k: v.float() for f in folder.glob("*.safetensors") for k, v in load_file(f).items()}

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], 1 + weights[f"mtp.{name}.weight"], 1e-6)

    states = scene.forward().hidden_states
    embedded, hidden = states[0][0, 1:], states[-1][0, :-1]
    pair = (norm(embedded, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden"))
    x = norm(torch.cat(pair, dim=1) @ weights["mtp.fc.weight"].T, "layers.0.input_layernorm")
    with start(folder, device="cpu", vision=True, prefill_chunk=128, spec="mtp") as core:
        generate(core, scene.prompt, 1, pictures=scene.pictures)
        values = core._ranks.worker.assembly.drafter.attention.cache.read(0, 0, len(x))[:, 1]
    assert error(values.flatten(1), x @ weights["mtp.layers.0.self_attn.v_proj.weight"].T) < 1e-4


def test_the_cache_knows_pictures_by_their_pixels(folder, scene, monkeypatch):
    encoded, encode = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda *a: encoded.append(a[2:]) or encode(*a))
    *first, last = scene.pictures
    touched = replace(last, pixels=last.pixels[:-1] + bytes([last.pixels[-1] ^ 1]))
    turned = replace(last, rows=last.columns, columns=last.rows)
    with start(folder, device="cpu", vision=True, prefill_chunk=128, kv_capacity=4096) as core:
        assert scene.check(core).cached_tokens == 0
        assert encoded == [(3, 5), (2, 3), (2, 3), (13, 11)]
        assert scene.check(core).cached_tokens > last.stop and len(encoded) == 4
        for other in (touched, turned):
            reply = generate(core, scene.prompt, 1, pictures=(*first, other))
            assert reply.outcome.cached_tokens <= last.start


def test_a_prefill_cancelled_inside_a_picture_is_resumed(folder, scene):
    with start(folder, device="cpu", vision=True, prefill_chunk=128, kv_capacity=4096) as core:
        run = core._ranks.run

        def cancel_after_one_chunk(step):
            run(step)
            if any(piece.pictures for piece in getattr(step, "pieces", ())):
                core._ranks.run = run
                core.cancel(core._scheduler.running[0].request)

        core._ranks.run = cancel_after_one_chunk
        assert not submit(core, scene.prompt, 1, pictures=scene.pictures).wait().tokens
        generate(core, scene.prompt[:21], 1, pictures=scene.pictures[:1])
        assert scene.check(core).cached_tokens == 128


def test_the_tower_is_there_only_when_asked_for(folder, scene, tmp_path):
    tower = sum(
        tensor.numel()
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if "visual" in name
    )
    with start(folder, device="cpu", vision=True) as core:
        with_tower = core.budgets[0].weights
    with start(folder, device="cpu") as core:
        assert with_tower - core.budgets[0].weights == pytest.approx(4 * tower, rel=0.01)
        with pytest.raises(RequestError, match="--vision"):
            generate(core, scene.prompt, 1, pictures=scene.pictures)
    with pytest.raises(SettingsError, match="no vision tower"):
        start(tiny_models.write_qwen(tmp_path), device="cpu", vision=True)
