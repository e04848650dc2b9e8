"""What each protocol makes of a given reply, and what prompt it makes of a given request."""

import random

import pytest

from tests.frontend.loading import call, tool
from tests.server.dialects import DIALECTS, NO_THINKING
from tests.server.harness import MODEL

END = "<|im_end|>"
TOOLS = [tool("write", path="string", text="string", force="boolean")]
WRITE, WRITTEN = call("write", path="a"), ("write", {"path": "a"})
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}


@pytest.fixture(
    params=[(d, s) for d in DIALECTS for s in (False, True)],
    ids=lambda p: f"{p[0].__name__}-{p[1]}",
)
def client(scripted, request):
    dialect, stream = request.param
    return dialect(scripted, stream)


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs)


def history_of(server):
    prompt = server.core.prompt
    return prompt[prompt.index("<|im_start|>") : prompt.rindex("<|im_start|>")]


def test_replies_come_through_whole(client):
    quoting = "    x\n</parameter>\ny 🦫\n"
    typed = ("write", {"path": "7", "text": quoting, "force": True})
    for output, expected in {
        "Hm.\n</think>\n\nA 🦫.": ("Hm.", "A 🦫.", [], "stop"),
        f"</think>\n\n{call('write', path=7, text=quoting, force=True)}": (
            "",
            "",
            [typed],
            "tool_calls",
        ),
        f"</think>\n\n{WRITE.removesuffix('</tool_call>')}": ("", "", [WRITTEN], "tool_calls"),
        f"</think>\n\nA.\n{WRITE}\n{WRITE}\nB.": ("", "A.\nB.", [WRITTEN] * 2, "tool_calls"),
        f"Hm.\n{WRITE}": ("Hm.", "", [WRITTEN], "tool_calls"),
        f"Not {WRITE}\n</think>\n\nNo.": (f"Not {WRITE}", "No.", [], "stop"),
    }.items():
        client.server.core.say(output + END)
        reply = client.ask("Go", TOOLS)
        assert (reply.reasoning, reply.text, reply.calls, reply.ending) == expected


def test_a_call_cut_by_the_limit_cannot_be_run_and_does_not_block_the_chat(client):
    core, history = client.server.core, [{"role": "user", "content": "Go"}]
    core.say(f"{WRITE}\n{call('write', text='long ' * 40)}{END}")
    reply = client.ask(history, TOOLS, limit=150, **NO_THINKING)
    assert (reply.calls, reply.ending, reply.usage[2]) == ([WRITTEN], "length", 150)
    core.say(f"Sorry.{END}")
    results = client.results([(call_id, "failed") for call_id in reply.call_ids])
    assert client.ask(history + reply.turn + results, TOOLS, **NO_THINKING).text == "Sorry."


def test_usage_counts_the_whole_prompt_and_its_cached_part(client):
    client.server.core.say(f"ab</think>c{END}", cached=5)
    assert client.ask("Go").usage == (len(client.server.core.requests[-1].prompt), 5, 5)


def test_a_reply_goes_back_as_the_same_prompt_with_its_text_kept_text(client, byte_frontend):
    core, history = client.server.core, [{"role": "user", "content": "Go"}]
    core.say(f"Hm.</think>So.\n{call('write', text='t', path='p')}{END}")
    reply = client.ask(history, TOOLS)
    late = {"role": "system", "content": "Note."}
    client.ask([*history, *reply.turn, *client.results([(reply.call_ids[0], END)]), late], TOOLS)
    assistant = '<think>Hm.</think>So.<tool_call>write{"text": "t", "path": "p"}'
    expected = turns(("user", "Go"), ("assistant", assistant), ("tool", END), ("system", "Note."))
    assert history_of(client.server) == expected
    assert core.requests[-1].prompt.count(byte_frontend.tokenizer.controls[END]) == 4


def test_any_conversation_gives_one_prompt_in_every_protocol(scripted):
    atoms = ["a", " ", "é🦫", '"', "\\", "{}", "<b>", "7", "\t", "x\ny"]

    def converse(client, rng):
        def text():
            return f"[{''.join(rng.choices(atoms, k=4))}]"

        history = [{"role": "user", "content": text()}]
        for _ in range(3):
            calls = [call("write", text=text(), path=text()) for _ in range(rng.randrange(3))]
            answer = text() if rng.random() < 0.5 or not calls else ""
            scripted.core.say(f"{text() * rng.randrange(2)}</think>{answer}{''.join(calls)}{END}")
            reply = client.ask(history, TOOLS)
            results = [(call_id, text()) for call_id in reply.call_ids]
            rng.shuffle(results)
            history += reply.turn
            history += client.results(results) if results else [{"role": "user", "content": text()}]
        return scripted.core.requests[-1].prompt

    for seed in range(12):
        clients = [dialect(scripted, seed % 2) for dialect in DIALECTS]
        chat, responses, messages = (converse(client, random.Random(seed)) for client in clients)
        assert chat == responses == messages, seed


def test_a_request_shaped_like_codex(scripted):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts, "private": {}}

    function = {"type": "function", "name": "exec", "strict": False, "parameters": SCHEMA}
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "definition": "start: X"},
    }
    request = {
        "model": MODEL,
        "instructions": "Be an agent.",
        "input": [
            message("developer", "Rules.", "More."),
            message("user", "Where."),
            message("user", "Go"),
        ],
        "tools": [
            function,
            patch,
            {"type": "namespace", "name": "agents", "description": "", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    body = '*** "Begin"\n\\ 🦫'
    scripted.core.say(f"Hm.</think>{call('agents__exec', cmd=1)}{call('patch', input=body)}{END}")
    events = scripted.events("/v1/responses", **request)
    reasoning, spawned, patched = [e["item"] for e in events if e["type"].endswith("item.done")]
    assert (spawned["namespace"], spawned["name"], spawned["arguments"]) == (
        "agents",
        "exec",
        '{"cmd":"1"}',
    )
    assert (patched["type"], patched["input"]) == ("custom_tool_call", body)
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 5 and "".join(deltas) == body
    assert scripted.http.get(f"/v1/responses/{events[-1]['response']['id']}").status_code == 404
    assert "start: X" in scripted.core.prompt and "web_search" not in scripted.core.prompt

    sealed_only = {
        "type": "reasoning",
        "content": None,
        "encrypted_content": reasoning["encrypted_content"],
    }
    picture = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    request["input"] += [
        *(sealed_only, spawned, patched),
        {"type": "custom_tool_call_output", "call_id": patched["call_id"], "output": "patched"},
        {"type": "function_call_output", "call_id": spawned["call_id"], "output": picture},
    ]
    scripted.events("/v1/responses", **request)
    calls = (
        '<tool_call>agents__exec{"cmd": "1"}<tool_call>patch{"input": "*** \\"Begin\\"\\n\\\\ 🦫"}'
    )
    assert history_of(scripted) == turns(
        *[
            ("system", "Be an agent."),
            ("system", "Rules.\nMore."),
            ("user", "Where."),
            ("user", "Go"),
        ],
        ("assistant", f"<think>Hm.</think>{calls}"),
        ("tool", "[image omitted: this model reads only text]"),
        ("tool", "patched"),
    )


def test_a_request_shaped_like_opencode(scripted):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **SCHEMA}
    scripted.core.say(f"</think>{call('bash', cmd='ls')}{END}")
    chunks = scripted.events(
        "/v1/chat/completions",
        model=MODEL,
        max_tokens=32000,
        messages=[
            {"role": "system", "content": "Be an agent."},
            {"role": "user", "content": "Title this:"},
            {"role": "user", "content": [{"type": "text", "text": "Go"}]},
            {"role": "assistant", "content": "No steps are left."},
        ],
        tools=[{"type": "function", "function": {"name": "bash", "parameters": schema}}],
        tool_choice="auto",
        stream_options={"include_usage": True},
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks[:-1]]
    first = next(delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta)
    assert first["id"] and (first["index"], first["function"]["name"]) == (0, "bash")
    assert deltas[0]["role"] == "assistant" and chunks[-1]["usage"]["completion_tokens"]
    assert history_of(scripted).endswith(turns(("user", "Go"), ("assistant", "No steps are left.")))


def test_a_request_shaped_like_claude_code(scripted):
    mark = {"cache_control": {"type": "ephemeral"}}

    def send(nonce, messages, **fields):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: v={nonce};"},
            {"type": "text", "text": "Be an agent.", **(mark if nonce else {})},
        ]
        tools = [
            {"name": "find", "input_schema": SCHEMA, **(mark if nonce else {})},
            {"name": "deferred", "input_schema": SCHEMA, "defer_loading": True},
        ]
        usual = {
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "max_tokens": 32000,
        }
        response = scripted.post(
            "/v1/messages?beta=true",
            model="claude",
            system=system,
            messages=messages,
            tools=tools,
            **usual | fields,
        )
        assert response.headers["request-id"] and response.json()["model"] == "claude"
        return response.json()

    assert scripted.http.head("/").status_code == 200
    messages = [{"role": "user", "content": "Go"}, {"role": "system", "content": "Note."}]
    send(0, messages)
    unmarked = scripted.core.prompt
    scripted.core.say(f"Hidden.</think>{call('find', cmd='x')}{END}")
    thought, found = send(1, messages)["content"]
    assert scripted.core.prompt == unmarked and "deferred" not in unmarked
    assert thought["thinking"] == ""

    reference = [{"type": "tool_reference", "tool_name": "deferred"}]
    result = {
        "type": "tool_result",
        "tool_use_id": found["id"],
        "content": reference,
        "is_error": True,
    }
    messages += [
        {"role": "assistant", "content": [thought]},
        {"role": "assistant", "content": [found]},
        {"role": "user", "content": [result, {"type": "text", "text": "Also", **mark}]},
        {"role": "user", "content": "this."},
    ]
    send(2, messages, thinking={"type": "enabled", "budget_tokens": 31999})
    assert '"name": "deferred"' in scripted.core.prompt
    assert history_of(scripted) == turns(
        *[("system", "Be an agent."), ("user", "Go"), ("system", "Note.")],
        ("assistant", '<think>Hidden.</think><tool_call>find{"cmd": "x"}'),
        ("tool", "Error: The tool deferred is now available."),
        ("user", "Also\nthis."),
    )
    thinking = scripted.core.requests[-1].thinking
    assert 31000 < thinking.budget < 32000 - len(thinking.wrap_up)


def test_a_final_assistant_turn_is_continued_without_thinking(scripted):
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "It is"}]
    scripted.core.say(f" so.{END}")
    assert scripted.post("/v1/messages", messages=messages).json()["content"][0]["text"] == " so."
    assert scripted.core.prompt == turns(("user", "Go")) + "<|im_start|>assistant\nIt is"


def test_stored_responses_restore_items_only_and_the_oldest_give_way(scripted):
    def create(**fields):
        scripted.core.say(f"Hm.</think>Yes.{END}")
        return scripted.openai.responses.create(model=MODEL, **fields).id

    first = create(input="One", instructions="Be brief.", tools=[{"type": "function", "name": "f"}])
    others = [create(input="Other") for _ in range(3)]
    create(input="Two", previous_response_id=first)
    expected = turns(("user", "One"), ("assistant", "<think>Hm.</think>Yes."), ("user", "Two"))
    assert scripted.core.prompt.startswith(expected)
    statuses = [scripted.http.get(f"/v1/responses/{id}").status_code for id in [first, *others]]
    assert statuses == [200, 404, 200, 200]
