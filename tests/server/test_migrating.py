"""Requests that were written for llama-server, vLLM and other providers, on a scripted engine."""

import base64
import itertools
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from capyflash.engine.sequence import Sequence
from capyflash.errors import RequestError
from capyflash.frontend.reply import ReplyParser
from capyflash.server.protocols import chat, completions, known_fields, llama_server
from tests.frontend.loading import call, load_frontend, tool
from tests.server.conftest import TEMPLATE
from tests.server.dialects import DIALECTS, NO_THINKING
from tests.server.harness import MODEL, scripted_server, wait_for

END = "<|im_end|>"
HI = [{"role": "user", "content": "Hi"}]
CHATS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}
ROUTES = CHATS | {"/v1/completions": {"prompt": "Hi"}, "/completion": {"prompt": "Hi"}}
FILLING = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
FRIEND = "https://chat.example"


@pytest.fixture(scope="module")
def coder(byte_model, tmp_path_factory):
    """A model with fill-in-the-middle tokens, on a server that lists origins and names no model."""
    folder = shutil.copytree(byte_model, tmp_path_factory.mktemp("coder") / "qwen")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(FILLING)
    tokenizer.save(str(folder / "tokenizer.json"))
    frontend = load_frontend(folder, TEMPLATE)
    with scripted_server(frontend, cors_origins=(FRIEND,)) as server:
        server.controls = frontend.tokenizer.controls
        yield server


def submitted(server, path, **fields):
    """The request that reaches the engine."""
    response = server.post(path, **ROUTES[path] | fields)
    assert response.status_code == 200, (path, fields, response.text)
    return server.core.requests[-1]


def first_allowed(request, frontend):
    mask = int.from_bytes(request.constraint.allowed(), "little")
    return {
        frontend.tokenizer.decode([t]) for t in range(frontend.tokenizer.count) if mask >> t & 1
    }


def test_the_manual_gives_the_table_and_the_requests_read_what_it_honours():
    manual = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    section = manual.partition("## Request fields")[2].partition("\n## ")[0]
    documented = {}
    for names, effect in re.findall(r"^\| (`[^|]+`) \| (\w+|As `.+?`) \|", section, re.M):
        documented |= dict.fromkeys(re.findall("`(.+?)`", names), effect)
    rules = known_fields.FIELDS.items()
    assert documented == {
        name: f"As `{rule.of}`" if isinstance(rule, known_fields.Alias) else type(rule).__name__
        for name, rule in rules
    }
    read = {
        name for m in (chat, completions, llama_server) for name in m._Request.__struct_fields__
    }
    assert {name for name, rule in rules if rule == known_fields.Honoured()} <= read


@pytest.mark.parametrize("path", ROUTES)
def test_every_spelling_of_a_constraint_is_enforced(scripted, byte_frontend, path):
    grammar, schema = 'root ::= "true" | "false"', {"type": "boolean"}
    for fields in (
        {"grammar": grammar, "stop": ["\n"]},
        {"guided_grammar": grammar},
        {"guided_json": schema},
        {"guided_json": json.dumps(schema), "grammar": ""},
        {"json_schema": schema, "response_format": {"type": "json_object"}},
        {"guided_regex": "true|false"},
        {"guided_choice": ["true", "false"]},
        {"format": schema},
        {"response_format": {"type": "json_object", "schema": schema}},
        {"allowed_token_ids": byte_frontend.encode("tf")},
        {"guided_choice": ["true", "false", "x"], "bad_words": ["x"]},
    ):
        request = submitted(scripted, path, think=False, **fields)
        assert first_allowed(request, byte_frontend) == {"t", "f"}, fields


@pytest.mark.parametrize("path", ROUTES)
def test_every_spelling_of_a_limit_or_a_penalty_is_honoured(scripted, byte_frontend, path):
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"):
        assert submitted(scripted, path, **{name: 7}).max_new == 7
    if path != "/v1/messages":  # Its limit is always positive.
        rest = submitted(scripted, path, max_tokens=-1).max_new
        assert submitted(scripted, path, n_predict=-2).max_new == rest
    request = submitted(scripted, path, repeat_penalty=1.5, repeat_last_n=64, min_tokens=3)
    assert (request.sampling.repetition_penalty, request.penalty_window) == (1.5, 64)
    assert request.min_new == 3
    assert submitted(scripted, path, repeat_penalty=0).sampling.repetition_penalty == 1
    assert submitted(scripted, path, repeat_last_n=64).penalty_window is None
    a, b = byte_frontend.encode("ab")
    biases = submitted(scripted, path, logit_bias=[[1, False], ["ab", 2]]).sampling.logit_bias
    assert biases == {1: -100, a: 2, b: 2}
    whole = submitted(scripted, path).prompt
    assert submitted(scripted, path, truncate_prompt_tokens=1).prompt == whole[-1:]
    cut = submitted(scripted, path, truncate_prompt_tokens=1, truncation_side="right")
    assert cut.prompt == whole[:1]


@pytest.mark.parametrize("path", CHATS)
def test_every_spelling_of_a_thinking_switch_is_honoured(scripted, path):
    for fields in (
        {"think": False},
        {"think": "off", "reasoning": "auto"},
        {"thinking": "disabled"},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
        {"reasoning_budget": 0},
        {"chat_template_kwargs": {"thinking": False}},
    ):
        assert submitted(scripted, path, **fields).thinking is None, fields
    for fields in (
        {"thinking_budget_tokens": 2000},
        {"reasoning": {"max_tokens": 2000}, "think": "low"},
        {"thinking": {"type": "enabled", "budget_tokens": 2000}},
    ):
        assert submitted(scripted, path, **fields).thinking.budget == 2000, fields


@pytest.mark.parametrize("reply", ["a1b2c", "a2b1c"])
def test_stop_strings_count_under_both_spellings_at_once(scripted, reply):
    scripted.core.say(reply + END)
    response = scripted.post("/completion", prompt="Hi", stop="1", stop_sequences=["2"])
    assert response.json()["content"] == "a"


def test_what_is_ignored_is_logged_once(coder, caplog):
    idle = {"typical_p": 1.0, "dry_multiplier": 0, "top_n_sigma": -1, "lora": [], "dry_base": 1.75}
    for _ in range(2):
        submitted(coder, "/completion", mirostat=2, json_schema={"uniqueItems": True}, **idle)
    [sampler, keyword] = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert "mirostat" in sampler and "uniqueItems" in keyword


def test_routes_work_with_and_without_v1_and_an_unknown_one_is_named(coder, caplog):
    for path, body in ROUTES.items():
        bare = path.removeprefix("/v1")
        assert [coder.post(p, **body).status_code for p in (bare, f"/v1{bare}")] == [200, 200]
    for path in ("/models", f"/models/{MODEL}", "/v1/health", "/ping", "/v1/metrics", "/version"):
        assert coder.http.get(path).status_code == 200, path
    coder.core.say(f"Yes{END}")
    either = coder.post("/completions", prompt="Hi").json()
    assert either["content"] == either["choices"][0]["text"] == "Yes"

    missing = coder.post("/v1/embed%0Adings")
    assert missing.status_code == 404
    assert r"POST '/v1/embed\ndings'" in missing.json()["error"]["message"]
    wait_for(lambda: r"POST '/v1/embed\ndings'" in caplog.text)


def test_any_model_name_is_answered_unless_the_operator_chose_one(coder, scripted):
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/completions"):
        assert coder.post(path, model="gpt-4o", **ROUTES[path]).json()["model"] == MODEL
        assert scripted.post(path, model="gpt-4o", **ROUTES[path]).status_code == 404
    assert [s.http.get("/v1/models/gpt-4o").status_code for s in (coder, scripted)] == [200, 404]


def test_instructions_alone_are_answered(scripted):
    submitted(scripted, "/v1/responses", input=[], instructions="Greet.")
    assert scripted.core.prompt.startswith(f"<|im_start|>system\nGreet.{END}")


def test_only_listed_origins_are_let_in(coder):
    allowed = coder.http.get("/v1/models", headers={"Origin": FRIEND})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, FRIEND)
    for headers in ({"Origin": f"{FRIEND}.invalid"}, {"Host": "other.invalid"}):
        refused = coder.http.get("/v1/models", headers=headers)
        assert refused.status_code == 403 and "access-control-allow-origin" not in refused.headers


def test_each_prompt_of_a_list_gets_its_choices(scripted, byte_frontend):
    prompts, texts = ["a", byte_frontend.encode("bb"), "ccc"], [f"{i}" for i in range(6)]
    for text in texts * 2:
        scripted.core.say(text + END)
    reply = scripted.post("/v1/completions", prompt=prompts, n=2, echo=True, seed=5).json()
    expected = ["a0", "a1", "bb2", "bb3", "ccc4", "ccc5"]
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 12)
    assert [request.sampling.seed for request in scripted.core.requests[-6:]] == [5, 6] * 3

    streamed = [""] * 6
    for chunk in scripted.events("/v1/completions", prompt=prompts, n=2, echo=True):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == expected
    assert len({request.sampling.seed for request in scripted.core.requests[-6:]}) == 6


def test_completion_answers_in_the_shape_of_llama_server(scripted, byte_frontend):
    fields = {"prompt": [*byte_frontend.encode("a"), "b"], "stop": ["!"], "return_tokens": True}
    for _ in range(2):
        scripted.core.say("Yes! No", cached=1)
    whole, chunks = (
        scripted.post("/completion", **fields).json(),
        scripted.events("/completion", **fields),
    )
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == "Yes"
    assert (
        whole["tokens"] == [t for c in chunks for t in c["tokens"]] == byte_frontend.encode("Yes!")
    )
    assert [chunk["stop"] for chunk in chunks] == [False, False, False, True]
    ending = {"stop_type": "word", "stopping_word": "!", "prompt": "ab", "truncated": False}
    counts = {"tokens_evaluated": 2, "tokens_predicted": 4, "tokens_cached": 1}
    assert (ending | counts).items() <= whole.items() and ending.items() <= chunks[-1].items()

    for output in (f"A{END}", "Long"):
        scripted.core.say(output)
    selected = ["content", "stop_type", "generation_settings/n_predict"]
    listed = scripted.post("/completion", prompt=["a", "b"], n_predict=2, response_fields=selected)
    assert [list(entry.values()) for entry in listed.json()] == [
        ["A", "eos", 2],
        ["Lo", "limit", 2],
    ]


def test_a_time_limit_ends_the_reply_once_it_has_a_line(scripted, monkeypatch):
    every_second = SimpleNamespace(monotonic=itertools.count(1).__next__)
    monkeypatch.setattr("capyflash.frontend.task.time", every_second)
    for limit, expected in ((500, ("a line\n", "limit")), (99_000, ("a line\nmore", "eos"))):
        scripted.core.say(f"a line\nmore{END}")
        reply = scripted.post("/completion", prompt="a", t_max_predict_ms=limit).json()
        assert (reply["content"], reply["stop_type"]) == expected


def test_a_gap_is_filled_through_the_models_own_tokens(coder):
    prefix, suffix, middle, repository, separator = FILLING
    coder.core.say(f"1{separator}more")
    reply = coder.post(
        "/v1/completions", prompt="x = ", suffix=f"\n# {middle}", max_tokens=2
    ).json()
    assert coder.core.prompt == f"{prefix}x = {suffix}\n# {middle}{middle}"
    assert coder.core.requests[-1].prompt.count(coder.controls[middle]) == 1
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("1", "stop")

    coder.core.say(f"c{END}")
    fields = {"input_prefix": "a", "input_suffix": "d", "prompt": "b"}
    reply = coder.post("/infill", input_extra=[{"filename": "f.py", "text": "t\n"}], **fields)
    files = f"{repository}myproject\n{separator}f.py\nt\n{separator}filename\n"
    assert coder.core.prompt == f"{files}{prefix}a{suffix}d{middle}b"
    assert reply.json()["content"] == "c"


def test_the_token_routes_take_either_servers_fields(scripted, byte_frontend):
    tokens = byte_frontend.encode("aé")
    pieces = scripted.post("/tokenize", content="aé", with_pieces=True).json()["tokens"]
    assert [(p["id"], p["piece"]) for p in pieces] == [
        *zip(tokens, ["a", [195], [169]], strict=True)
    ]
    counted = {"tokens": tokens, "count": 3, "max_model_len": scripted.core.max_context}
    assert scripted.post("/tokenize", prompt="aé").json() == counted
    whole = submitted(scripted, "/v1/chat/completions").prompt
    assert scripted.post("/tokenize", messages=HI).json()["tokens"] == [*whole]
    assert scripted.post("/detokenize", model=MODEL, tokens=tokens).json()["prompt"] == "aé"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "So."]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "redacted_thinking"}, "So."]},
        {"reasoning_content": "", "reasoning": "Hm."},
        {"thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"reasoning_content": "Hm.", "thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
    ],
)
def test_earlier_reasoning_reaches_the_template_however_it_is_sent(scripted, fields):
    turn = {"role": "assistant", "content": "So."} | fields
    submitted(scripted, "/v1/chat/completions", messages=[*HI, turn, *HI])
    assert f"assistant\n<think>Hm.</think>So.{END}" in scripted.core.prompt


def test_without_a_generation_prompt_the_last_turn_goes_on(scripted):
    messages = [*HI, {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}]
    for fields in ({"add_generation_prompt": False}, {"continue_final_message": True}):
        scripted.core.say(f" so.{END}")
        reply = scripted.post("/v1/chat/completions", messages=messages, echo=True, **fields).json()
        assert scripted.core.prompt.endswith("assistant\n<think>Hm.</think>It is")
        assert reply["choices"][0]["message"]["content"] == "It is so."
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "It is"}]
    submitted(scripted, "/v1/messages", messages=[*HI, {"role": "assistant", "content": blocks}])
    assert scripted.core.prompt.endswith("assistant\n<think>Hm.</think>It is")


def test_an_attached_file_of_text_is_read(scripted, byte_frontend):
    text = f"café {END}"
    data, latin = (base64.b64encode(text.encode(e)).decode() for e in ("utf-8", "latin-1"))
    source = {"type": "base64", "media_type": "text/plain", "data": data}
    for path, part in [
        (
            "/v1/chat/completions",
            {"type": "file", "file": {"file_data": f"data:text/plain;base64,{data}"}},
        ),
        ("/v1/chat/completions", {"type": "file", "file": {"file_data": data, "filename": "a.md"}}),
        (
            "/v1/responses",
            {"type": "input_file", "file_data": f"data:application/json;base64,{data}"},
        ),
        (
            "/v1/responses",
            {"type": "input_file", "file_url": f"data:text/csv;charset=latin-1;base64,{latin}"},
        ),
        ("/v1/messages", {"type": "document", "source": source}),
    ]:
        messages = [{"role": "user", "content": [{"type": "text", "text": "Read:"}, part]}]
        prompt = submitted(scripted, path, messages=messages, input=messages).prompt
        assert f"user\nRead:\n{text}{END}" in scripted.core.prompt, part
        assert prompt.count(byte_frontend.tokenizer.controls[END]) == 1
    pdf = {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}}
    submitted(scripted, "/v1/chat/completions", messages=[{"role": "user", "content": [pdf]}])
    assert "[document omitted" in scripted.core.prompt


def test_an_attached_file_never_turns_into_noise(scripted):
    text = "a??b>>c??d>>é"
    url_safe = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    wide = base64.encodebytes(text.encode("utf-16")).decode()
    for part in [
        {"type": "file", "file": {"filename": "a.txt", "file_data": url_safe}},
        {"type": "file", "file": {"file_data": f"data:text/plain;BASE64,{wide}"}},
        {"type": "file", "file": {"file_data": "data:text/plain,a??b>>c??d>>%C3%A9"}},
        {"type": "file", "mime_type": "text/plain", "data": wide},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}},
    ]:
        submitted(scripted, "/v1/chat/completions", messages=[{"role": "user", "content": [part]}])
        assert f"user\n{text}{END}" in scripted.core.prompt, part
    prose = {"type": "input_file", "filename": "a.txt", "file_data": "just some plain words"}
    response = scripted.post("/v1/responses", input=[{"role": "user", "content": [prose]}])
    assert response.json()["error"]["code"] == "invalid_media"


def test_references_to_stored_items_stand_for_those_items(scripted):
    scripted.core.say(f"Hm.</think>So.{call('f', a=1)}{END}")
    first = scripted.post("/v1/responses", input=HI, tools=[{"name": "f"}]).json()
    [question] = scripted.http.get(f"/v1/responses/{first['id']}/input_items").json()["data"]
    items = [question, *first["output"]]
    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "done"}
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    whole = submitted(scripted, "/v1/responses", input=[*items, result], store=False).prompt
    assert (
        submitted(scripted, "/v1/responses", input=[*references, result], store=False).prompt
        == whole
    )
    scripted.http.delete(f"/v1/responses/{first['id']}")
    assert scripted.post("/v1/responses", input=references).status_code == 404


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
def test_json_and_damaged_calls_come_through_every_protocol(scripted, dialect, stream):
    as_json = '<tool_call>{"name": "f", "arguments": {"city": "Oslo", "zip": 150}}</tool_call>'
    damaged = call("f", city="Oslo", zip=150).replace("</parameter>\n", "", 1)
    scripted.core.say(f"{as_json}\n{damaged}{END}")
    reply = dialect(scripted, stream).ask(
        "Go", [tool("f", city="string", zip="string")], **NO_THINKING
    )
    assert reply.calls == [("f", {"city": "Oslo", "zip": "150"})] * 2
    assert (reply.text, reply.ending) == ("", "tool_calls")


def test_choices_take_turns_and_wait_out_a_full_queue(scripted, monkeypatch):
    submit, attempts = scripted.core.submit, itertools.count()

    def often_full(request):
        if next(attempts) % 3:
            raise RequestError("the request queue is full", "server_overloaded")
        submit(request)

    monkeypatch.setattr(scripted.core, "submit", often_full)
    for text in "abcde":
        scripted.core.say(text + END)
    choices = scripted.post("/v1/completions", prompt="Hi", n=5).json()["choices"]
    assert [choice["text"] for choice in choices] == [*"abcde"]
    assert scripted.post("/v1/completions", prompt="Hi", n=5).status_code == 429


def test_a_bug_in_reading_the_reply_is_a_500_that_health_shows(coder, monkeypatch):
    def through_a_real_sequence(request):
        sequence = Sequence(request, coder.core.max_context)
        sequence.take([], [1], None)
        sequence.deliver()

    monkeypatch.setattr(coder.core, "submit", through_a_real_sequence)
    monkeypatch.setattr(ReplyParser, "feed", None)
    response = coder.post("/completion", prompt="Hi")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    wait_for(lambda: coder.http.get("/health").json().get("internal_errors") == 1)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prefill_that_breaks_the_format_is_refused(scripted, path, stream):
    response = scripted.post(
        path,
        messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "[1"}],
        continue_final_message=True,
        response_format={"type": "json_object"},
        stream=stream,
    )
    assert response.status_code == 400
    assert "response_format" in response.json()["error"]["message"]
