import pickle
import random

from transformers import AutoTokenizer

from capyflash.frontend.options import Options
from capyflash.frontend.token_cache import TokenCache
from tests.frontend.loading import chat


def recording_cache(capacity_bytes):
    seen = []

    def encode(texts):
        seen.extend(texts)
        return [[*map(ord, text)] for text in texts]

    return TokenCache(encode, capacity_bytes), seen


def test_only_new_texts_are_tokenised_and_the_oldest_make_room():
    cache, seen = recording_cache(12_000)  # two texts of 1,000 characters
    a, b, c = (letter * 1000 for letter in "abc")
    for texts in ([a, b, a], [a], [c], [a, c], [b]):
        found = cache.encode(texts)
        assert [list(found[text]) for text in texts] == [[*map(ord, text)] for text in texts]
    assert seen == [a, b, c, b]


def test_a_text_too_large_to_keep_is_still_encoded():
    cache, seen = recording_cache(100)
    for _ in range(2):
        assert list(cache.encode(["a" * 200])["a" * 200]) == [97] * 200
    assert len(seen) == 2


def test_growing_and_edited_chats_get_the_tokens_that_transformers_gives(capy_tiny, capy_frontend):
    oracle, rng = AutoTokenizer.from_pretrained(capy_tiny / "model"), random.Random(0)
    pieces = [
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
        "\n",
        " ",
        "the",
        " cat",
        "é",
        "e\u0301",
        "<",
    ]
    markup = []
    for _ in range(200):
        markup.insert(rng.choice([len(markup), rng.randint(0, len(markup))]), rng.choice(pieces))
        ids = capy_frontend.encode("".join(markup))
        assert ids == oracle.encode("".join(markup), add_special_tokens=False)
        ids.clear()  # This must not reach the cache.


def test_a_task_comes_through_a_pipe_unchanged(capy_frontend):
    task = capy_frontend.prepare(chat("Hello"), Options())
    assert pickle.loads(pickle.dumps(task)) == task
