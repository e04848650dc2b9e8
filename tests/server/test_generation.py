"""The official SDKs against a real two-rank server with a trained model."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.capy_tiny import text_cases
from tests.frontend.loading import tool
from tests.server.conftest import KEY
from tests.server.dialects import DIALECTS, NO_THINKING, ChatCompletions
from tests.server.harness import MODEL, wait_for

# The SDK marks all of Completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
STORY = [{"role": "user", "content": "Tell me a story about a fox."}]


@pytest.fixture(scope="module")
def cases():
    return text_cases()


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return request.param


def complete(server, messages, **fields):
    response = server.post("/v1/chat/completions", messages=messages, **NO_THINKING | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_tool_round_trip(capy, cases, dialect):
    client, case = dialect(capy, stream=True), cases["tool_two_calls_think"]
    first = client.ask(case["messages"], case["tools"])
    assert first.reasoning == "I should call get_weather for London and 北京."
    assert first.calls == [(call["name"], call["arguments"]) for call in case["tool_calls"]]
    assert (first.text, first.ending) == ("", "tool_calls")
    assert first.usage[::2] == (len(case["prompt_ids"]), len(case["greedy_ids"]))

    expected = cases["tool_two_results"]
    answers = [message["content"] for message in expected["messages"][-2:]]
    out_of_order = client.results(list(zip(first.call_ids, answers, strict=True))[::-1])
    second = client.ask(case["messages"] + first.turn + out_of_order, case["tools"], **NO_THINKING)
    assert (second.text + "<|im_end|>", second.ending) == (expected["greedy_text"], "stop")


def test_tool_choice_is_obeyed(capy, cases, dialect):
    client, case = dialect(capy, stream=False), cases["tool_two_calls_think"]
    weather, tools = case["messages"], case["tools"]
    single = client.ask(weather, tools, single=True, **NO_THINKING)
    assert (single.calls, single.ending) == (
        [("get_weather", {"city": "London", "days": 2})],
        "tool_calls",
    )
    named = client.ask(weather, tools, choice="shell", **NO_THINKING)
    assert [name for name, _ in named.calls] == ["shell"]
    required = client.ask("Hello", tools, choice="required", single=True)
    assert required.reasoning and (required.text, len(required.calls)) == ("", 1)
    none = client.ask(weather, tools, choice="none", limit=8, **NO_THINKING)
    assert not none.calls and none.text and "<tool_call>" not in none.text


def test_a_strict_tool_gets_only_arguments_that_fit(capy, cases):
    strict = tool(
        "get_weather",
        True,
        city={"enum": ["Lima"]},
        days={"type": "integer", "minimum": 7, "maximum": 9},
    )
    reply = ChatCompletions(capy, False).ask(
        cases["tool_weather"]["messages"], [strict], single=True, **NO_THINKING
    )
    [(_, arguments)] = reply.calls
    assert arguments["city"] == "Lima" and arguments["days"] in (7, 8, 9)


def test_a_schema_binds_the_answer_but_not_the_reasoning(capy, dialect):
    properties = {
        "sum": {"type": "integer", "minimum": 0, "maximum": 999},
        "sure": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "required": ["sum", "sure"]}
    reply = dialect(capy, True).ask("What is 3+4?", schema=schema)
    assert reply.reasoning.startswith("I need 3+4")
    assert {k: type(v) for k, v in json.loads(reply.text).items()} == {"sum": int, "sure": bool}


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": "[0-9]{3}-[a-z]{2}"}, "[0-9]{3}-[a-z]{2}"),
        ({"choice": ["oui 🦫", "non"]}, "oui 🦫|non"),
        ({"grammar": 'root ::= "(" [a-c] ")"'}, r"\([a-c]\)"),
    ],
)
def test_other_formats_hold_when_sampled_and_after_a_budget(capy, outputs, pattern):
    thinking = {"chat_template_kwargs": {}, "thinking_budget": 3}
    reply = complete(capy, HELLO, structured_outputs=outputs, temperature=1, seed=1, **thinking)
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])


def test_a_budget_wraps_the_reasoning_up_unless_it_ends_first(capy, cases):
    case, client = cases["arith_budget"], ChatCompletions(capy, True)
    reply = client.ask(case["messages"], thinking_budget=case["thinking_budget"])
    assert f"{reply.reasoning}\n</think>\n\n{reply.text}<|im_end|>" == case["greedy_text"]
    assert reply.usage[2] == len(case["greedy_ids"])
    whole = cases["arith_mul_think"]
    reply = client.ask(whole["messages"], thinking_budget=len(whole["greedy_ids"]) - 4)
    assert f"{reply.reasoning}\n</think>\n\n{reply.text}<|im_end|>" == whole["greedy_text"]


def test_an_end_token_cannot_leave_the_reply_inside_its_reasoning(capy, cases):
    eager_to_end = {str(cases["hello"]["greedy_ids"][-1]): 100}
    reply = complete(capy, HELLO, chat_template_kwargs={}, logit_bias=eager_to_end, logprobs=True)
    # One token that is not the end, a newline and the closing tag; then the gap and the end.
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert reply["usage"]["completion_tokens"] == 5


def test_a_call_written_while_thinking_ends_the_turn(capy, cases):
    case = cases["tool_weather"]
    close, opening = capy.post("/tokenize", content="</think><tool_call>").json()["tokens"]
    fields = {"chat_template_kwargs": {}, "logit_bias": {close: -100, opening: 11}}
    reply = complete(capy, case["messages"], tools=case["tools"], max_tokens=90, **fields)
    [choice], usage = reply["choices"], reply["usage"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris", "days": 3}
    assert choice["finish_reason"] == "tool_calls"
    assert usage["completion_tokens_details"]["reasoning_tokens"] == usage["completion_tokens"]


def test_large_output_limits_share_the_pool_and_a_long_prompt_shares_the_time(capy):
    def open_story():
        fields = {"max_tokens": 64000, "ignore_eos": True, "timings_per_token": True}
        return capy.open_request("/v1/chat/completions", messages=STORY, stream=True, **fields)

    # Each may fill the context, and the pool holds only two contexts.
    with open_story() as first, open_story(), open_story():
        wait_for(lambda: capy.metrics()["requests_processing"] == 3)
        assert 0 < capy.metrics()["kv_cache_usage_ratio"] <= 1

        def tokens_so_far():
            return int(
                wait_for(lambda: re.findall(rb'"predicted_n":([1-9]\d*),', first.recv(2**22)))[-1]
            )

        before = tokens_so_far()
        capy.post("/v1/completions", prompt="7" * 1536, max_tokens=0)
        assert tokens_so_far() - before > 1536 // 256
    wait_for(lambda: capy.metrics()["requests_processing"] == 0)


def test_limits_and_stops_cut_a_drafted_round_at_the_right_token(capy, cases, capy_tiny):
    tokenizer = AutoTokenizer.from_pretrained(capy_tiny / "model")
    case = cases["repeat_unicode"]
    for limit in (0, 2, 3, 4, 7):
        reply = complete(capy, case["messages"], max_tokens=limit)
        [choice] = reply["choices"]
        assert choice["message"]["content"] == tokenizer.decode(case["greedy_ids"][:limit])
        assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", limit)
    message = capy.anthropic.messages.create(
        model="any",
        messages=case["messages"],
        max_tokens=99,
        stop_sequences=["🦫"],
        thinking={"type": "disabled"},
    )
    assert (message.content[0].text, message.stop_sequence) == ("你好，世界 ", "🦫")  # noqa: RUF001
    spent = next(n for n in range(99) if "🦫" in tokenizer.decode(case["greedy_ids"][:n]))
    assert message.usage.output_tokens == spent


def test_a_seeded_request_gives_the_same_text_alone_and_beside_others(capy):
    def texts(seed, **fields):
        reply = complete(capy, STORY, seed=seed, temperature=1.5, top_k=50, max_tokens=24, **fields)
        return [choice["message"]["content"] for choice in reply["choices"]]

    alone = texts(7)
    with ThreadPoolExecutor() as pool:
        together = [text for [text] in pool.map(texts, [7, 8, 9, 7])]
    assert [together[0]] == [together[3]] == alone
    assert len(set(together)) == 3
    assert texts(7, n=6)[:3] == together[:3]  # More choices than run at once.


@pytest.fixture(scope="module")
def reference(capy_tiny):
    """The log-probabilities that `transformers` gives after each of some tokens."""
    model = AutoModelForImageTextToText.from_pretrained(capy_tiny / "model", dtype=torch.float32)
    model.requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0, :, :1933].log_softmax(-1)


def test_logprobs_are_those_of_transformers(capy, cases, reference):
    case = cases["story_a"]
    prompt, output = case["prompt_ids"], case["greedy_ids"][:6]
    logprobs = reference(prompt + output)[len(prompt) - 1 : -1]
    expected = pytest.approx(logprobs.topk(3).values.flatten().tolist(), abs=1e-2)

    common = {"model": MODEL, "extra_body": NO_THINKING, "top_logprobs": 3}
    chunks = capy.openai.chat.completions.create(
        messages=case["messages"], max_tokens=6, logprobs=True, stream=True, **common
    )
    scores = [s for c in chunks if c.choices[0].logprobs for s in c.choices[0].logprobs.content]
    assert [top.logprob for score in scores for top in score.top_logprobs] == expected
    assert case["greedy_text"].encode().startswith(b"".join(bytes(s.bytes) for s in scores))

    response = capy.openai.responses.create(
        input=case["messages"],
        max_output_tokens=6,
        include=["message.output_text.logprobs"],
        **common,
    )
    scores = response.output[0].content[0].logprobs
    assert [top.logprob for score in scores for top in score.top_logprobs] == expected

    raw = capy.openai.completions.create(model=MODEL, prompt=prompt, max_tokens=6, logprobs=3)
    tops = raw.choices[0].logprobs.top_logprobs
    assert [p for top in tops for p in sorted(top.values(), reverse=True)] == expected


def test_a_prompts_logprobs_are_those_of_transformers(capy, cases, reference):
    case = cases["arith_mul"]
    # The first prompt ends where the model ends its turn, and the second spans prefill chunks.
    prompts = [case["prompt_ids"] + case["greedy_ids"][:-1], case["prompt_ids"] * 16]
    fields = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1}
    choices = capy.post("/v1/completions", **fields).json()["choices"]
    chunks = [chunk["choices"][0] for chunk in capy.events("/v1/completions", **fields)]
    ranked = capy.post("/v1/completions", prompt=prompts, prompt_logprobs=0, max_tokens=0).json()
    for index, prompt in enumerate(prompts):
        logprobs = reference(prompt)
        chosen = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
        # As evaluation harnesses read it: the output is exactly one token, even the end token.
        scores = choices[index]["logprobs"]
        assert scores["token_logprobs"] == pytest.approx(
            [None, *chosen, float(logprobs[-1].max())], abs=2e-2
        )
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(logprobs.max(-1).values.tolist(), abs=2e-2)
        own = [c["logprobs"] for c in chunks if c["index"] == index and c["logprobs"]]
        assert [p for part in own for p in part["token_logprobs"]] == scores["token_logprobs"]
        entries = zip(ranked["choices"][index]["prompt_logprobs"][1:], prompt[1:], strict=True)
        assert [e[str(t)]["logprob"] for e, t in entries] == pytest.approx(chosen, abs=2e-2)
    alone = capy.post("/v1/completions", prompt=[5], echo=True, logprobs=0, max_tokens=0).json()
    assert alone["choices"][0]["logprobs"]["token_logprobs"] == [None]
    too_long = capy.post("/v1/completions", prompt=["a"] * 9 + ["7" * 2100], stream=True)
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def test_other_servers_limits_and_constraints_change_the_reply(capy):
    def reply(**fields):
        done = complete(capy, [{"role": "user", "content": "Repeat: cat cat cat cat"}], **fields)
        return done["choices"][0]["message"]["content"], done["usage"]["completion_tokens"]

    text, length = reply()
    assert reply(min_tokens=length + 3, n_predict=length + 3)[1] == length + 3
    assert reply(min_tokens=length - 1) == (text, length)
    assert reply(repeat_penalty=50, n_predict=12)[0] != text
    assert reply(repeat_penalty=50, repeat_last_n=0)[0] == text
    assert "cat cat" not in reply(bad_words=["cat cat"], n_predict=12)[0]
    assert reply(grammar='root ::= "true" | "false"')[0] in ("true", "false")
    probable = capy.post(
        "/completion", prompt="1 2", n_predict=2, n_probs=2, return_tokens=True
    ).json()
    assert [p["top_logprobs"][0]["id"] for p in probable["completion_probabilities"]] == probable[
        "tokens"
    ]


def test_a_named_call_has_its_required_arguments(capy, dialect):
    answer = tool("answer", answer={"type": "integer", "minimum": 0, "maximum": 9})
    [(_, arguments)] = dialect(capy, False).ask("Hello", [answer], "answer", **NO_THINKING).calls
    assert arguments["answer"] in range(10)


def test_penalties_and_any_top_k_reach_the_sampler(capy):
    echo = [{"role": "user", "content": "Repeat: cat cat cat cat"}]

    def text(**fields):
        return complete(capy, echo, max_tokens=12, **fields)["choices"][0]["message"]["content"]

    assert text() == text(top_k=1, temperature=2) == "cat cat cat cat"
    assert text(repetition_penalty=50) != "cat cat cat cat"
    assert text(top_k=100_000, temperature=0.01, presence_penalty=0) == "cat cat cat cat"


def test_raw_completions_and_the_token_routes(capy, cases):
    case = cases["arith_mul"]
    prompt = capy.post("/apply-template", messages=case["messages"], **NO_THINKING).json()["prompt"]
    assert capy.post("/tokenize", content=prompt).json() == {"tokens": case["prompt_ids"]}
    assert capy.post("/detokenize", tokens=case["prompt_ids"]).json() == {"content": prompt}
    api = capy.openai.completions
    echoed = api.create(model=MODEL, prompt=case["prompt_ids"], echo=True)
    assert echoed.choices[0].text == prompt + "17*23 = 391."
    chunks = api.create(model=MODEL, prompt=prompt, stream=True, stop=" =")
    assert "".join(chunk.choices[0].text for chunk in chunks) == "17*23"
    longer = api.create(model=MODEL, prompt=prompt, max_tokens=20, extra_body={"ignore_eos": True})
    assert longer.usage.completion_tokens == 20 > len(case["greedy_ids"])


def test_counts_and_stored_responses(capy, cases):
    case, api = cases["needle_earlier_turn"], capy.openai.responses
    common = {"model": MODEL, "extra_body": NO_THINKING}
    assert api.input_tokens.count(input=case["messages"], **common).input_tokens == len(
        case["prompt_ids"]
    )
    counted = capy.anthropic.messages.count_tokens(messages=case["messages"], **common)
    assert counted.input_tokens == len(case["prompt_ids"])

    first = api.create(input=case["messages"][:3], **common)
    with api.stream(input=case["messages"][-1:], previous_response_id=first.id, **common) as stream:
        second = stream.get_final_response()
    assert second.output_text == "The code for Alice is 48213."
    assert second.usage.input_tokens == len(case["prompt_ids"])
    assert api.retrieve(second.id).output_text == second.output_text
    items = api.input_items.list(second.id, limit=2, order="asc")
    assert [item.content[0].text for item in items] == [m["content"] for m in case["messages"]]
    with pytest.raises(openai.BadRequestError):
        api.cancel(first.id)
    with pytest.raises(openai.BadRequestError):
        api.compact(model=MODEL, input="Hello")
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="is not stored"):
        api.create(input="Hello", previous_response_id=first.id, **common)


def test_the_model_is_described(capy):
    [model] = capy.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 2048)
    assert capy.openai.models.retrieve(MODEL) == model
    assert [entry.id for entry in capy.anthropic.models.list()] == [MODEL]
    props = capy.http.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 2048)
    assert props["default_generation_settings"]["params"]["top_p"] == 0.95
    assert props["modalities"] == {"vision": False, "audio": False}


def test_a_full_context_is_reported_as_each_client_expects(capy):
    long = [{"role": "user", "content": "7" * 2100}]
    wording = r"prompt is too long: 21\d\d tokens > 2048 maximum"
    with pytest.raises(anthropic.BadRequestError, match=wording):
        capy.anthropic.messages.create(model="any", messages=long, max_tokens=9, stream=True)
    with pytest.raises(openai.BadRequestError, match=wording) as refusal:
        capy.openai.responses.create(model=MODEL, input=long)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    failed = capy.events("/v1/responses", input=long)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )

    nearly = [{"role": "user", "content": "7" * 1995}]
    message = capy.post("/v1/messages", messages=nearly, max_tokens=32000, ignore_eos=True).json()
    assert message["stop_reason"] == "model_context_window_exceeded"


def test_timings_progress_metrics_and_logs_agree_and_hold_no_text(capy):
    def logged():
        return [json.loads(line) for line in (capy.folder / "log.jsonl").read_text().splitlines()]

    before, messages = capy.metrics(), [{"role": "user", "content": "Repeat: secret otter"}]
    live = {"return_progress": True, "timings_per_token": True}
    *chunks, last = capy.events(
        "/v1/chat/completions",
        messages=messages,
        stream_options={"include_usage": True},
        **live,
        **NO_THINKING,
    )
    usage, timings = last["usage"], last["timings"]
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "secret otter"
    assert last["choices"] == [] and all("timings" in chunk for chunk in chunks)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["processed"] == progress[-1]["total"] == usage["prompt_tokens"]
    assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
    assert timings["predicted_n"] == usage["completion_tokens"]
    assert math.isclose(
        timings["predicted_per_second"] * timings["predicted_ms"],
        1000 * (timings["predicted_n"] - 1),
    )

    after = capy.metrics()
    assert after["requests_total"] - before["requests_total"] == 1
    for metric, timing in [("tokens_predicted", "predicted_n"), ("draft_tokens", "draft_n")]:
        assert after[f"{metric}_total"] - before[f"{metric}_total"] == timings[timing]
    assert logged()[-1]["output_tokens"] == usage["completion_tokens"]

    wrong = {"x-api-key": "sk-wrong-otter"}
    refused = httpx.post(f"{capy.url}/otter?otter", headers=wrong, trust_env=False)
    wait_for(lambda: refused.headers["x-request-id"] in capy.log.read_text())
    for text in (capy.log.read_text(), json.dumps(logged())):
        assert "otter" not in text and KEY not in text


def test_the_key_is_demanded_in_either_header(capy):
    def status(path, **headers):
        return httpx.get(capy.url + path, headers=headers, trust_env=False).status_code

    assert status("/health") == status("/") == 200
    assert (
        status("/v1/models") == status("/metrics") == status("/v1/models", authorization=KEY) == 401
    )
    assert status("/v1/models", authorization=f"Bearer {KEY}x") == 401
    assert status("/v1/models", authorization="Bearer other", **{"x-api-key": KEY}) == 200
    with pytest.raises(anthropic.AuthenticationError):
        capy.anthropic.with_options(api_key="other").messages.count_tokens(
            model="any", messages=HELLO
        )
