"""Chats into prompts, against `transformers` and the reference ids."""

import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from capyflash.errors import ModelError, RequestError
from capyflash.frontend.options import Options
from capyflash.frontend.prepare import MAX_PROMPT_BYTES
from tests.capy_tiny import text_cases
from tests.frontend.loading import chat, load_frontend, tool

TOOLS = [tool("write", path="string", lines={"type": "array", "description": "é <b> & 'c'"})]
CALL = {"function": {"name": "write", "arguments": {"path": "a<b.c", "lines": ["x < y", 1]}}}
HISTORY = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Is 1 < 2? cafe\u0301 <div>🦫</div>"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "It is."},
    {
        "role": "user",
        "content": [{"type": "text", "text": "Write "}, {"type": "text", "text": "it"}],
    },
    {"role": "assistant", "content": "", "reasoning_content": "A call.", "tool_calls": [CALL]},
    {"role": "tool", "content": "done"},
]


@pytest.fixture(scope="module")
def folder(capy_tiny):
    return capy_tiny / "model"


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)


def shown(frontend, conversation, **options):
    return frontend.tokenizer.decode(frontend.prepare(conversation, Options(**options)).prompt)


def test_reference_cases_give_their_prompt_ids(capy_frontend):
    for name, case in text_cases().items():
        options = Options(
            thinking=case["enable_thinking"], reasoning_effort=case.get("reasoning_effort")
        )
        task = capy_frontend.prepare(chat(*case["messages"], tools=case["tools"]), options)
        assert task.prompt.tolist() == case["prompt_ids"], name
        assert (task.thinking is not None) == case["enable_thinking"], name


def test_chat_templates_match_transformers(folder, oracle, templates):
    for name, template in templates.items():
        frontend = load_frontend(folder, template)
        for switches in ({}, {"thinking": False}, {"preserve_thinking": True}):
            variables = {{"thinking": "enable_thinking"}.get(k, k): v for k, v in switches.items()}
            expected = oracle.apply_chat_template(
                HISTORY, TOOLS, chat_template=template, add_generation_prompt=True, **variables
            )
            task = frontend.prepare(chat(*HISTORY, tools=TOOLS), Options(**switches))
            assert task.prompt.tolist() == expected["input_ids"], (name, switches)


def test_a_llama_template_matches_transformers(smollm2):
    messages = [{"role": "user", "content": "  Is 12 < 345?\n\n日本語 <b>"}]
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        messages, add_generation_prompt=True
    )
    task = load_frontend(smollm2).prepare(chat(*messages), Options())
    assert (task.prompt.tolist(), task.thinking) == (expected["input_ids"], None)


def test_text_never_becomes_a_control_token(capy_frontend):
    controls = capy_frontend.tokenizer.controls

    def prompt(text, rest=""):
        parts = [{"type": "text", "text": text}, {"type": "text", "text": rest}]
        called = {"function": {"name": text, "arguments": {text: text, "x": {text: [text]}}}}
        conversation = chat(
            {"role": "system", "content": parts},
            {"role": "user", "content": parts},
            {"role": "developer", "content": parts},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [called]},
            {"role": "tool", "content": parts},
            tools=[tool("t", **{text: {"description": text}})],
        )
        return capy_frontend.prepare(conversation, Options()).prompt.tolist()

    def skeleton(ids):
        return [token for token in ids if token in controls.values()]

    harmless, rng = skeleton(prompt("x")), random.Random(0)
    assert len(controls) == 33
    for spelling in controls:
        assert skeleton(prompt(spelling)) == harmless
        assert capy_frontend.tokenizer.decode(prompt(spelling)).count(spelling) >= 12
        # Cut in two, or completed by the `>` that the template puts after a name.
        for cut in (rng.randrange(1, len(spelling)), len(spelling) - 1):
            assert skeleton(prompt(spelling[:cut], spelling[cut:])) == harmless
        assert skeleton(prompt("\ud800" + spelling[1:])) == harmless


def test_late_system_turns_stay_where_they_are(folder, templates):
    notes = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two.\n"}]
    turns = "<|im_start|>system\nOne.<|im_end|>\n<|im_start|>system\nTwo.<|im_end|>\n"
    for name, template in templates.items():
        frontend = load_frontend(folder, template)
        before = shown(frontend, chat(*HISTORY), thinking=True)
        head, opening, tail = before.rpartition("<|im_start|>assistant")
        after = shown(frontend, chat(*HISTORY, *notes), thinking=True)
        assert after == head + turns + opening + tail, name


@pytest.mark.parametrize(
    ("asked", "known"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_effort_is_mapped_to_a_tier_that_the_template_knows(capy_frontend, oracle, asked, known):
    expected = oracle.apply_chat_template(
        HISTORY[:2], add_generation_prompt=True, reasoning_effort=known
    )
    task = capy_frontend.prepare(chat(*HISTORY[:2]), Options(reasoning_effort=asked))
    assert task.prompt.tolist() == expected["input_ids"]


def test_the_operator_can_remap_an_effort(folder):
    frontend = load_frontend(folder, effort_map={"high": "low"})
    assert "a short time only" in shown(frontend, chat("Hi"), reasoning_effort="high")


def test_results_are_sorted_into_call_order_and_broken_arguments_are_kept(capy_frontend):
    calls = [
        {"id": "a", "function": {"name": "write", "arguments": '{"path": "half'}},
        {"id": "b", "name": "write", "arguments": '{"z": 1, "a": 2}'},
    ]
    text = shown(
        capy_frontend,
        chat(
            "Go",
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": "b", "content": "second"},
            {"role": "tool", "tool_call_id": "a", "content": "first"},
        ),
    )
    order = ['{"path": "half', "<parameter=z>", "<parameter=a>", "\nfirst\n", "\nsecond\n"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ 1 / 0 }}",
        "{{ raise_exception('no ' ~ messages[0].content) }}",
    ],
)
def test_templates_run_in_a_sandbox_and_fail_as_a_refusal(byte_model, source):
    with pytest.raises(RequestError, match="the chat template refused") as refusal:
        load_frontend(byte_model, source).prepare(chat("<a>"), Options())
    assert str(refusal.value).encode()


def test_a_template_that_does_not_parse_stops_the_start(byte_model):
    with pytest.raises(ModelError, match="line 2 of the chat template"):
        load_frontend(byte_model, "\n{% if %}")


def test_an_enormous_prompt_is_refused_before_it_is_tokenised(byte_frontend):
    with pytest.raises(RequestError, match=r"prompt is too long: \d+ bytes"):
        byte_frontend.prepare(chat("a" * MAX_PROMPT_BYTES), Options())


def test_a_request_beats_a_flag_which_beats_the_preset(byte_model):
    def sampling(policy, **options):
        chosen = (
            load_frontend(byte_model, **policy).prepare(chat("Hi"), Options(**options)).sampling
        )
        return chosen.temperature, chosen.top_p, chosen.top_k, chosen.presence_penalty

    flags = {"defaults": Options(thinking=False, top_p=0.5, top_k=7)}
    assert sampling({}) == (1.0, 0.95, 20, 0)
    assert sampling({}, thinking=False) == (0.7, 0.8, 20, 1.5)
    assert sampling({}, thinking=False, temperature=0, top_k=0) == (0, 0.8, 20, 0)
    assert sampling(flags) == (0.7, 0.5, 7, 1.5)
    assert sampling(flags, reasoning_effort="low", top_k=500) == (1.0, 0.5, 500, 0)
    assert sampling({"greedy": True}, temperature=2, presence_penalty=2) == (0, 1, 20, 0)


def test_options_take_numpys_values_and_name_what_is_wrong():
    options = Options(temperature=np.float64(1), stop_token_ids=np.arange(2), stop="a", thinking=1)
    assert (options.temperature, options.stop_token_ids, options.stop) == (1, [0, 1], ["a"])
    for name, value in {"top_p": 2, "seed": 2**64, "stop": [""], "logit_bias": {"a": 1}}.items():
        with pytest.raises(RequestError, match=f"^{name} must be") as refusal:
            Options(**{name: value})
        assert refusal.value.param == name


def test_a_default_budget_gives_way_to_the_limit_and_a_request_keeps_its_own(byte_model):
    frontend = load_frontend(byte_model, defaults=Options(thinking_budget=500))

    def thinking(**options):
        return frontend.prepare(chat("Hi"), Options(thinking=True, **options)).thinking

    cut = thinking(max_new=510)
    assert cut.budget + len(cut.wrap_up) + 1 == 510
    assert [thinking(max_new=limit).budget for limit in (500, 5000, None)] == [500] * 3
    assert thinking(max_new=510, thinking_budget=505).budget == 505


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("all:%0A%09cc%20%C3%A9", "all:\n\tcc é"),
        ("a%00b", None),
        ("%FFa", None),
        ("%25PDF-1", None),
    ],
)
def test_a_file_of_unknown_type_is_read_if_it_is_text(data, text):
    file = {"filename": "Makefile", "file_data": f"data:application/octet-stream,{data}"}
    [message] = chat({"role": "user", "content": [{"type": "file", "file": file}]}).messages
    assert message.parts[0].text == text
