"""The benchmark's GGUF files, at a small size."""

import gguf

import capyflash
from bench.random_gguf import model_file
from bench.shapes import qwen3_5

SMALL = qwen3_5(
    hidden_size=256,
    layers=4,
    intermediate_size=512,
    num_attention_heads=2,
    num_key_value_heads=1,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    vocab_size=640,
)["text_config"]


def test_it_has_its_types_and_drafts_and_chats(tmp_path):
    path = model_file(tmp_path, "IQ2_XS", SMALL)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert set(types.values()) == {"F32", "Q8_0", "IQ2_XS"}
    assert (types["output.weight"], types["blk.0.ffn_up.weight"]) == ("Q8_0", "IQ2_XS")
    with capyflash.Engine(path, device="cpu", max_context=128, spec="mtp") as engine:
        reply = engine.generate("Hello", max_new=6, seed=0)
    assert len(set(reply.token_ids)) > 3 and reply.outcome.drafted
