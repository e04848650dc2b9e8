"""Lenient about what is harmless, exact about what is not, and never a 500."""

import copy
import gzip
import json
import random

import pytest

from capyflash.errors import RequestError
from capyflash.server import jobs
from capyflash.server.protocols.base import Context
from capyflash.server.protocols.chat import CHAT
from capyflash.server.protocols.completions import COMPLETIONS
from capyflash.server.protocols.llama_server import COMPLETION
from capyflash.server.protocols.messages import MESSAGES
from capyflash.server.protocols.responses import RESPONSES
from tests.frontend.loading import tool
from tests.server.harness import MODEL

CHAT_PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
MINIMAL = {"messages": HI, "input": "Hi"}
REFUSALS = {
    CHAT_PATH: [
        ({"model": "other"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            400,
            "messages[0].content[0].text",
        ),
        ({"temperature": 3}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"max_tokens": 1.5}, 400, "max_tokens"),
        ({"n": 17}, 400, "n"),
        ({"messages": ["Hi"]}, 400, "messages[0]"),
        ({"stop": ["a", 1]}, 400, "stop"),
        ({"repeat_penalty": -1}, 400, "repeat_penalty"),
        ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
        ({"logit_bias": [[1]]}, 400, "logit_bias"),
        ({"allowed_token_ids": [99999]}, 400, "allowed_token_ids"),
        ({"grammar": "root ::= missing"}, 400, "grammar"),
        ({"guided_json": "{"}, 400, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, 400, "guided_regex"),
        ({"think": True, "reasoning": False}, 400, "chat_template_kwargs.enable_thinking"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"stream": "yes"}, 400, "stream"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        (
            {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
            400,
            "chat_template_kwargs.enable_thinking",
        ),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [tool("a")], "tool_choice": {"function": {"name": "b"}}}, 400, "tool_choice"),
        ({"tools": [tool("a>")]}, 400, "tools[0].function.name"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, 400, "stop"),
        ({"structured_outputs": {"regex": "("}}, 400, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "[^\\s\\S]"}}, 400, "structured_outputs.regex"),
    ],
    "/v1/completions": [
        ({}, 400, "prompt"),
        ({"prompt": ["a", ""]}, 400, "prompt"),
        ({"prompt": [1, -1]}, 400, "prompt"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "logprobs": 99}, 400, "logprobs"),
        ({"prompt": ["a"] * 200, "n": 16}, 400, "prompt"),
        ({"prompt": "a" * 99_000, "echo": True, "logprobs": 20}, 400, "prompt"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of"),
    ],
    "/completion": [
        ({"prompt": [["a", 1.5]]}, 400, "prompt"),
        ({"prompt": "a", "n_predict": "many"}, 400, "n_predict"),
        ({"prompt": "a", "json_schema": {"type": "thing"}}, 400, "json_schema"),
        ({"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, 400, "lora"),
    ],
    "/infill": [
        ({"input_prefix": "a"}, 400, "input_suffix"),
        ({"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, 400, "input_extra[0].text"),
    ],
    "/v1/responses": [
        ({"input": []}, 400, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_0"}]}, 404, "input[0].id"),
        ({"background": True}, 400, "background"),
        ({"previous_response_id": "resp_0"}, 404, "previous_response_id"),
        ({"tools": [{"type": "file_search"}]}, 400, "tools[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "c"}]}, 400, "input[0].call_id"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            400,
            "text.format.schema",
        ),
    ],
    "/v1/messages": [
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, 400, "thinking.budget_tokens"),
        ({"stop_sequences": ["x" * 999]}, 400, "stop_sequences"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "tools[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]},
            400,
            "messages[0].content[0].type",
        ),
    ],
    "/tokenize": [({"messages": None}, 400, "content")],
    "/detokenize": [({"tokens": [10**30]}, 400, "tokens")],
}


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("path", REFUSALS)
def test_refusals_name_the_field_in_the_protocols_shape(scripted, path):
    for fields, status, param in REFUSALS[path]:
        response = scripted.post(path, **MINIMAL | fields)
        assert response.status_code == status, fields
        body = response.json()
        assert body["error"]["message"].startswith(f"{param} ")
        assert body["error"]["type"] == "invalid_request_error"
        if path == "/v1/messages":
            assert (body["type"], body["request_id"]) == ("error", response.headers["request-id"])
        else:
            assert body["error"]["param"] == param


def test_harmless_oddities_give_the_same_prompt(scripted):
    messages = [{"role": "user", "content": "é\ufffd", "name": None, "tool_calls": None, "new": 1}]
    nulls = dict.fromkeys(["tools", "stop", "seed", "n", "model", "response_format", "stream"])
    text = json.dumps(
        {"messages": messages, "max_tokens": 5.0, "later": [{}], **nulls}, ensure_ascii=False
    )
    for path, content, headers in [
        (CHAT_PATH, text.encode("utf-8-sig"), {"Content-Type": "text/plain"}),
        (CHAT_PATH, text.encode("utf-16"), {}),
        (CHAT_PATH, text.replace("\ufffd", "\\ud83e").encode(), {}),
        (CHAT_PATH, text.encode().replace("\ufffd".encode(), b"\xff"), {}),
        (CHAT_PATH, gzip.compress(text.encode()), {"Content-Encoding": "gzip"}),
        (CHAT_PATH, iter([text[:9].encode(), text[9:].encode()]), {}),
        (f"/v1{CHAT_PATH}/", text.encode(), {}),
    ]:
        assert scripted.http.post(path, content=content, headers=headers).status_code == 200
        assert scripted.core.prompt.startswith("<|im_start|>user\né\ufffd<|im_end|>")


def test_bodies_past_a_limit_are_refused(scripted):
    def send(content, **headers):
        return scripted.http.post(CHAT_PATH, content=content, headers=headers)

    def nested(depth):
        deep = '{"items":' * depth + "{}" + "}" * depth
        return json.dumps({"messages": HI, "tools": [{"name": '[[[\\"', "parameters": 0}]}).replace(
            "0", deep
        )

    spaces = b" " * 2**20
    assert code_of(send(b"")) == code_of(send(b'{"a": ')) == (400, "invalid_json")
    assert code_of(send(b'{"a": 1' + b"0" * 9999 + b"}")) == (400, "invalid_json")
    assert code_of(send(b"[]")) == (400, "invalid_request")
    assert code_of(send(b"[" * 1000 + b"]" * 1000)) == (400, "invalid_request")
    assert code_of(send(b"[" * 1001 + b"]" * 1001)) == (400, "request_json_too_deep")
    assert code_of(send(b"[" + b"0," * 2 * 10**6 + b"0]")) == (413, "request_too_large")
    assert send(nested(996)).status_code == 200
    assert (
        code_of(send(nested(997))) == code_of(send(b"[" * 10**6)) == (400, "request_json_too_deep")
    )
    assert code_of(send(b"[" + b"[]," * 10**6 + b"[]]")) == (413, "request_too_large")
    assert (
        code_of(send(spaces * 17))
        == code_of(send(iter([spaces] * 17)))
        == (413, "request_too_large")
    )
    bomb = gzip.compress(spaces * 17)
    assert code_of(send(bomb, **{"Content-Encoding": "gzip"})) == (413, "request_too_large")
    assert send(b"{}", **{"Content-Encoding": "br"}).status_code == 415
    assert code_of(scripted.http.get(CHAT_PATH)) == (405, "method_not_allowed")
    assert code_of(scripted.http.get("/v2")) == (404, "not_found")


def test_web_pages_are_kept_out_of_loopback(scripted):
    def status(**headers):
        return scripted.http.get("/v1/models", headers=headers).status_code

    assert status(Host="localhost:1", Origin="http://[::1]:3000") == 200
    for host in ("example.invalid", "localhost.example.invalid", "127.0.0.1.example.invalid", "["):
        assert status(Host=host) == status(Origin=f"http://{host}") == 403
    assert status(Origin="null") == 403


STRICT = tool(
    "f",
    True,
    a={"type": "string", "pattern": "a", "minLength": 1},
    b={"anyOf": [{"$ref": "#/properties/a"}, {"enum": [1, "x"]}]},
)["function"]
POINTERS = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": [{"const": 1}], "nullable": True},
        "b": {"propertyNames": {"enum": ["k"]}, "additionalProperties": {"$ref": "#/properties/a"}},
        "c": {"oneOf": [{"format": "uuid4"}, {"type": "integer", "minimum": 1}]},
    },
    "required": ["a"],
}
TEXT = [{"type": "text", "text": "t"}]
COMMON = {
    "model": MODEL,
    "temperature": 1,
    "top_k": 5,
    "seed": 1,
    "logit_bias": {"1": 1},
    "stream": True,
    "repeat_penalty": 1.1,
    "repeat_last_n": 64,
    "bad_words": ["a"],
    "typical_p": 0.5,
    "truncate_prompt_tokens": 99,
}
VALID = {
    "chat": (
        CHAT,
        {
            "messages": [
                *HI,
                {
                    "role": "assistant",
                    "content": TEXT,
                    "reasoning": "r",
                    "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
                },
                {"role": "tool", "tool_call_id": "c", "content": "r"},
            ],
            "tools": [{"type": "function", "function": STRICT}],
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]},
            },
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": STRICT["parameters"]},
            },
            "chat_template_kwargs": {"enable_thinking": True, "other": 1},
            "stream_options": {"include_usage": True},
            "reasoning_effort": "high",
            "n": 2,
            "logprobs": True,
            "top_logprobs": 2,
            "max_tokens": 9,
        },
    ),
    "completions": (
        COMPLETIONS,
        {"prompt": [[1, 2]], "echo": True, "structured_outputs": {"choice": ["a"]}},
    ),
    "completion": (
        COMPLETION,
        {
            "prompt": [[1, "a"], "b"],
            "n_probs": 2,
            "json_schema": POINTERS,
            "logit_bias": [["a", 1]],
        },
    ),
    "responses": (
        RESPONSES,
        {
            "instructions": "i",
            "input": [
                *HI,
                {
                    "type": "reasoning",
                    "summary": TEXT,
                    "encrypted_content": "ninfer-reasoning.v1:AA==",
                },
                {
                    "type": "function_call",
                    "call_id": "c",
                    "namespace": "n",
                    "name": "f",
                    "arguments": "{}",
                },
                {"type": "function_call_output", "call_id": "c", "output": TEXT},
            ],
            "tools": [
                {"type": "namespace", "name": "n", "tools": [STRICT]},
                {"type": "custom", "name": "g", "format": {"definition": "d"}},
            ],
            "tool_choice": {"type": "function", "namespace": "n", "name": "f"},
            "reasoning": {"effort": "low"},
            "include": ["reasoning.encrypted_content"],
            "metadata": {"k": "v"},
        },
    ),
    "messages": (
        MESSAGES,
        {
            "system": TEXT,
            "messages": [
                *HI,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "", "signature": "s"},
                        {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {
                            "type": "tool_result",
                            "tool_use_id": "c",
                            "content": TEXT,
                            "is_error": True,
                        },
                        {"type": "document", "source": {"type": "text", "data": "d"}},
                    ],
                },
            ],
            "tools": [{"name": "f", "input_schema": POINTERS}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "max_tokens": 2000,
            "stop_sequences": ["s"],
        },
    ),
}
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    0.5,
    float("inf"),
    "",
    "x",
    "<|im_end|>\x00",
    "٣",
    "assistant",
]
ODD_VALUES += [[], [None], [[]], [{}], ["x"], {}, {"type": {}}, {"$ref": "#"}, {"a": None}]


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@pytest.mark.parametrize("name", VALID)
def test_any_damaged_request_is_taken_or_refused(byte_frontend, name):
    protocol, valid = VALID[name]
    rng, taken, refused = random.Random(name), 0, 0
    for attempt in range(900):
        body = json.loads(json.dumps(COMMON | valid))
        for _ in range(rng.randint(1, 2) if attempt else 0):
            owner, key = rng.choice(list(_places(body)))
            if rng.random() < 0.15:
                del owner[key]
            else:
                owner[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        try:
            writer = jobs.prepare(byte_frontend, body, protocol, Context(MODEL, 999)).writer
            writer.encode(writer.begin())
            taken += 1
        except RequestError as error:
            assert attempt and error.param, (error, body)
            refused += 1
    assert min(taken, refused) > 75
