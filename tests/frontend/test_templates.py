"""Templates see text as it is, any order of roles renders, and a turn can go on as it stood."""

import itertools
import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from capyflash.frontend.options import Options
from tests.frontend.loading import chat, load_frontend, tool

TAGS = ["<think>", "</think>", "<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>"]
TAGS += ["<tool_response>", "</tool_response>", "<|image_pad|>", "<", "|im_end|>", "\n", " ", "a"]
QUESTION = {"role": "user", "content": "Go"}


@pytest.fixture(scope="module")
def oracle(byte_model):
    return AutoTokenizer.from_pretrained(byte_model)


def prompt_of(frontend, conversation, **options):
    return frontend.prepare(conversation, Options(**options)).prompt.tolist()


def controls_of(frontend, prompt):
    spellings = {token: text for text, token in frontend.tokenizer.controls.items()}
    return [spellings[token] for token in prompt if token in spellings]


def tagged_chat(rng):
    """Each message's text stands between guillemets, so that its place in a prompt can be found."""

    def text():
        return f"«{''.join(rng.choices(TAGS, k=rng.randrange(5)))}»"

    messages = [{"role": "system", "content": text()}, {"role": "user", "content": text()}]
    for _ in range(rng.randrange(1, 4)):
        called = {"function": {"name": "f", "arguments": {"a": text(), "b": [text()]}}}
        thought = f"<think>\n«old»\n</think>\n\n{text().replace('think>', 'b>')}"
        reply = rng.choice([{"content": text(), "reasoning_content": text()}, {"content": thought}])
        if rng.random() < 0.5:
            messages.append({"role": "assistant", "tool_calls": [called], **reply})
            messages.append({"role": "tool", "content": text()})
        else:
            messages.append({"role": "assistant", **reply})
            wrapped = f"<tool_response>{text()}</tool_response>"
            messages.append({"role": "user", "content": rng.choice([text(), wrapped])})
    return messages, [tool("f", a={"description": text()})]


def test_chats_that_hold_tags_render_as_in_transformers_and_stay_text(
    byte_model, oracle, templates
):
    for name, template in templates.items():
        frontend, rng = load_frontend(byte_model, template), random.Random(name)
        for _ in range(25):
            messages, tools = tagged_chat(rng)
            expected = oracle.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            prompt = prompt_of(frontend, chat(*messages, tools=tools))
            assert frontend.tokenizer.decode(prompt) == expected, name

            # With every byte a token, what is left between the control tokens is easily read.
            controls = frontend.tokenizer.controls.values()
            data = (b"\0" if t in controls else frontend.tokenizer.token_bytes(t) for t in prompt)
            texts = [piece.partition("»")[0] for piece in b"".join(data).decode().split("«")[1:]]
            assert texts and not any("\0" in text for text in texts), name
            turns = sum(message["role"] != "system" for message in messages) + 1
            assert controls_of(frontend, prompt).count("<|im_end|>") == turns, name


@pytest.mark.parametrize(
    ("template", "controls"),
    [
        ("{{ text.split('</think>')[-1] }}<|im_end|>", ["<|im_end|>"]),
        ("{% set tag = '</' ~ 'think>' %}{{ text.rpartition(tag) | join('|') }}", []),
        ("{{ text | replace('<think>', '') }}{{ text.replace('<', '&lt;') }}", []),
        ("{{ text.startswith(('<think>', '<b>')) }} {{ text.find('</think>') }}", []),
        ("{{ text[:7] == '<think>' }} {{ text[:7] in ['<think>'] }} {{ text | length }}", []),
        ("{{ [text[:7]] | select('eq', '<think>') | list | length }}{{ text | tojson }}", []),
        ("{{ text.removeprefix('<think>') }}{{ text | e }}{{ text.strip('<>') }}", []),
        ("{{ ('<|im_end|>' ~ text ~ '<|im_end|>').split('</think>') | join }}", ["<|im_end|>"] * 2),
        (
            "{{ '<|im_' ~ ('start' if text else 'end') ~ '|>' }}{{ eos_token }}",
            ["<|im_start|>", "<|im_end|>"],
        ),
        ("<{{ text[-8:] }}>", []),
    ],
)
def test_templates_may_inspect_text_in_any_way(byte_model, oracle, template, controls):
    template = "{% set text = messages[0].content %}" + template
    message = {"role": "user", "content": "<think>a</think>b<|im_end|>|im_end|"}
    frontend = load_frontend(byte_model, template)
    prompt = prompt_of(frontend, chat(message))
    expected = oracle.apply_chat_template([message], chat_template=template, tokenize=False)
    assert frontend.tokenizer.decode(prompt) == expected
    assert controls_of(frontend, prompt) == controls


ALTERNATING = """\
{%- for message in messages %}
    {%- if message.role != ['user', 'assistant'][loop.index0 % 2] %}
        {{- raise_exception('roles must alternate') }}
    {%- endif %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}"""


def test_any_order_of_roles_renders(byte_model, templates):
    roles, rng = ("system", "developer", "user", "assistant", "tool"), random.Random(0)
    orders = [order for n in (1, 2, 3) for order in itertools.product(roles, repeat=n)]
    orders += [rng.choices(roles, k=rng.randint(4, 9)) for _ in range(40)]
    for name, template in (templates | {"alternating": ALTERNATING}).items():
        frontend = load_frontend(byte_model, template)
        for order in orders:
            messages = [{"role": role, "content": f"[{i}]"} for i, role in enumerate(order)]
            text, _ = frontend.render(chat(*messages), Options())
            places = [text.index(message["content"]) for message in messages]
            assert places == sorted(places), (name, order)
            assert text.rindex("<|im_start|>assistant\n") > places[-1], (name, order)


def test_a_turn_with_reasoning_goes_on_as_it_stood(byte_model, oracle, templates):
    def continued(frontend, **fields):
        conversation = chat(QUESTION, {"role": "assistant", **fields})
        conversation.continues = True
        task = frontend.prepare(conversation, Options())
        return task.prompt.tolist(), task.rules.starts_in_reasoning

    for name, template in templates.items():
        frontend = load_frontend(byte_model, template)
        turn = {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}
        expected = oracle.apply_chat_template(
            [QUESTION, turn], chat_template=template, continue_final_message=True
        )["input_ids"]
        assert continued(frontend, content="It is", reasoning="Hm.") == (expected, False), name
        spelled = "<think>\nHm.\n</think>\n\n"
        assert continued(frontend, content=f"{spelled}It is") == (expected, False), name
        assert continued(frontend, content=spelled) == (expected[: -len("It is")], False), name
        thinking = (expected[: -len(frontend.encode("\n</think>\n\nIt is"))], True)
        assert continued(frontend, content="", reasoning="Hm.") == thinking, name
        assert continued(frontend, content="<think>\nHm.") == thinking, name


def changed_model(folder, tmp_path, name, change):
    """The model's small files, with one of them changed."""
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.safe*"), dirs_exist_ok=True)
    (tmp_path / name).write_text(json.dumps(change(json.loads((tmp_path / name).read_text()))))
    return tmp_path


@pytest.mark.parametrize(
    ("config", "thinking", "not_thinking"),
    [
        ({"temperature": 1.0, "top_p": 0.95, "top_k": 20}, (1.0, 0.95, 20, 1), (0.7, 0.8, 20, 1)),
        ({"temperature": 0.25, "top_p": 0.95}, (0.25, 0.95, 20, 1), (0.25, 0.8, 20, 1)),
        ({"top_p": 0.5, "top_k": 7, "repetition_penalty": 2}, (1.0, 0.5, 7, 2), (0.7, 0.5, 7, 2)),
        ({"do_sample": False, "top_k": "many"}, (0, 0.95, 20, 1), (0, 0.8, 20, 1)),
    ],
)
def test_a_fine_tune_sets_its_own_defaults(byte_model, tmp_path, config, thinking, not_thinking):
    folder = changed_model(byte_model, tmp_path, "generation_config.json", lambda c: c | config)

    def sampling(policy, **options):
        rule = load_frontend(folder, **policy).prepare(chat("Hi"), Options(**options)).sampling
        return rule.temperature, rule.top_p, rule.top_k, rule.repetition_penalty

    assert (sampling({}), sampling({}, thinking=False)) == (thinking, not_thinking)
    assert sampling({}, temperature=2)[0] == sampling({"defaults": Options(temperature=2)})[0] == 2


def test_a_split_pattern_that_lost_its_marks_is_mended_as_in_transformers(capy_tiny, tmp_path):
    thai = "ที่นี่"

    def resaved(definition):
        pattern = definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]
        assert r"\p{M}" in pattern["Regex"]
        pattern["Regex"] = pattern["Regex"].replace(r"\p{M}", "")
        # One token spans the end of a consonant and the start of its vowel sign.
        model, unused = definition["model"], definition["model"]["merges"].pop()
        model["vocab"]["Ĺà"] = model["vocab"].pop("".join(unused).replace(" ", ""))
        model["merges"].insert(0, ["Ĺ", "à"] if isinstance(unused, list) else "Ĺ à")
        return definition

    folder = changed_model(capy_tiny / "model", tmp_path, "tokenizer.json", resaved)
    oracle = AutoTokenizer.from_pretrained(folder)
    assert "Ĺà" in oracle.tokenize(thai)
    assert load_frontend(folder).encode(thai) == oracle.encode(thai)
