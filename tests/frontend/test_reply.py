"""Output tokens into reasoning, text and calls."""

import json
import random

import pytest

from capyflash.frontend.events import CallArguments, Transcript
from capyflash.frontend.options import Options
from capyflash.frontend.reply import ReplyParser
from capyflash.frontend.tokenizer import Tokenizer
from tests.frontend.loading import call, calls_in, chat, tool

END = "<|im_end|>"
TOOLS = [
    tool("write", path="string", text="string"),
    tool(
        "set",
        count="integer",
        ratio="number",
        on="boolean",
        items="array",
        note={"type": ["string", "null"]},
        either={"anyOf": [{"type": "integer"}, {"type": "string"}]},
        mode={"enum": ["1", "2"]},
        linked={"$ref": "#/properties/mode"},
        loop={"anyOf": [{"$ref": "#/properties/loop"}] * 8},
    ),
]


class Pieces(Tokenizer):
    """A tokenizer that makes a token of any run of bytes, to divide a reply in every way."""

    def __init__(self, real):
        self.controls, self.special, self._real = real.controls, real.special, real
        self._runs = {}

    def token_bytes(self, token):
        return self._runs.get(token) or self._real.token_bytes(token)

    def merge(self, ids, rng):
        merged, odds = [], rng.random()
        for token in ids:
            if token < 256 and merged and merged[-1] in self._runs and rng.random() < odds:
                self._runs[merged[-1]] += self._real.token_bytes(token)
            elif token < 256:
                merged.append(1000 + len(self._runs))
                self._runs[merged[-1]] = self._real.token_bytes(token)
            else:
                merged.append(token)
        return merged


def parse(tokenizer, rules, ids):
    parser, reply = ReplyParser(tokenizer, rules), Transcript()
    events = [event for token in ids for event in parser.feed(token)]
    for event in events + parser.finish(turn_ended=bool(ids) and ids[-1] in rules.stop_tokens):
        reply.add(event)
    calls = [(c.name, json.loads(c.arguments) if c.whole else c.arguments) for c in reply.calls]
    return reply.reasoning, reply.text, calls


@pytest.fixture
def read(byte_frontend):
    """Parses markup, and checks that other divisions into tokens give the same."""

    def read(output, splits=20, **options):
        options = Options(**{"thinking": False} | options)
        rules = byte_frontend.prepare(chat("Hi", tools=TOOLS), options).rules
        tokenizer, rng = Pieces(byte_frontend.tokenizer), random.Random(0)
        ids = output if isinstance(output, list) else byte_frontend.encode(output)
        result = parse(tokenizer, rules, ids)
        for _ in range(splits):
            assert parse(tokenizer, rules, tokenizer.merge(ids, rng)) == result, output
        return result

    return read


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("mode", "1", "1"),
        ("linked", "2", "2"),
        ("on", "True", True),
        ("on", "false", False),
        ("on", "maybe", "maybe"),
        ("count", " 7 ", 7),
        ("count", "3.0", 3),
        ("count", "many", "many"),
        ("ratio", "2", 2),
        ("ratio", "NaN", "NaN"),
        ("ratio", "1e999", "1e999"),
        ("items", '["é", {"a": null}]', ["é", {"a": None}]),
        ("items", "['a', True, None]", ["a", True, None]),
        ("items", '[{"a": true, "b": None}, "null"]', [{"a": True, "b": None}, "null"]),
        ("items", '["\\ud800"]', '["\\ud800"]'),
        ("items", "[" * 5000, "[" * 5000),
        ("note", "None", None),
        ("note", "null", None),
        ("note", "nullable", "nullable"),
        ("note", "12", "12"),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("loop", "12", 12),
        ("undeclared", '{"a": 1}', {"a": 1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_schema_decides_the_type(read, key, text, value):
    [(_, arguments)] = read(call("set", **{key: text}) + END, splits=3)[2]
    assert (arguments, type(arguments[key])) == ({key: value}, type(value))


@pytest.mark.parametrize(
    "text",
    [
        "7",
        '{"a":1}',
        "",
        "    indented\n\n",
        "\nblank first",
        'a "quoted" \\ \t 🦫',
        "use </parameter> to close\n</parameter>\nlike so",
        "</function> and <parameter=x> and </think>",
        "<tool_call> alone",
    ],
)
def test_strings_lose_one_newline_at_each_end_and_nothing_more(read, text):
    assert read(call("write", text=text, path="a") + END)[2] == [
        ("write", {"text": text, "path": "a"})
    ]


WRITE, WRITTEN = call("write", path="a"), ("write", {"path": "a"})


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (f"Sure.\n\n{WRITE}\n{WRITE}\n", "Sure.", [WRITTEN, WRITTEN]),
        (WRITE.removesuffix("</tool_call>"), "", [WRITTEN]),
        (WRITE.removesuffix("</function>\n</tool_call>"), "", [WRITTEN]),
        (WRITE.replace("</function>\n", ""), "", [WRITTEN]),
        (WRITE.replace("</parameter>\n", ""), "", [WRITTEN]),
        (WRITE.replace("\n", ""), "", [WRITTEN]),
        ("Sure.\n" + WRITE.removeprefix("<tool_call>\n"), "Sure.", [WRITTEN]),
        (WRITE.removesuffix("</tool_call>") + WRITE, "", [WRITTEN, WRITTEN]),
        (f"{WRITE}\nThat is all.", "That is all.", [WRITTEN]),
        (f"First.\n\n{WRITE}\nThen.", "First.\n\nThen.", [WRITTEN]),
        (call("unknown"), "", [("unknown", {})]),
        ('<tool_call>\n{"name": "set"}\n</tool_call>', "", [("set", {})]),
        ("<tool_call>\n{}\n</tool_call> ", "<tool_call>\n{}\n</tool_call> ", []),
        ("Write <tool_call>", "Write <tool_call>", []),
        ("<function=other>\n</function>\n<fun", "<function=other>\n</function>\n<fun", []),
    ],
)
def test_calls_are_found_in_imperfect_markup(read, output, text, calls):
    assert read(output + END) == ("", text, calls)


BOTH = ("write", {"path": "notes.txt", "text": "hello"})
WHOLE = call("write", path="notes.txt", text="hello")


@pytest.mark.parametrize(
    ("output", "calls"),
    [
        (WHOLE.replace("</parameter>\n", "", 1), [BOTH]),
        (WHOLE.replace("</parameter>\n", ""), [BOTH]),
        (WHOLE.replace("</parameter>\n", "", 1).replace("\n", ""), [BOTH]),
        (WHOLE.replace("</parameter>\n", "").removesuffix("\n</tool_call>"), [BOTH]),
        (WHOLE.replace("</parameter>\n</function>\n", ""), [BOTH]),
        (WHOLE.replace("</parameter>\n</function>\n", "") + "\n" + WHOLE, [BOTH, BOTH]),
        (WHOLE.replace("</function>\n</tool_call>", "") + WHOLE, [BOTH, BOTH]),
        (WHOLE.replace("</parameter>", "</path>", 1).replace("</parameter>", "</text>"), [BOTH]),
        (WHOLE.replace("</parameter>", "</parameter", 1), [BOTH]),
        (WHOLE.replace("</parameter>\n", "</parameter>\n" * 2), [BOTH]),
        (WHOLE.replace("</parameter>", "</parameter>" * 2).replace("\n", ""), [BOTH]),
        *(
            (WHOLE.partition("hello")[0] + f"hello\n{closer}{second[12:]}", [BOTH, expected])
            for closer in ("</parameter>\n", "</function>\n", "")
            for second, expected in [(WHOLE, BOTH), (call("set"), ("set", {}))]
        ),
        (WHOLE.replace("</parameter>", "</param>").removesuffix("\n</tool_call>"), [BOTH]),
        (WHOLE.replace("=", " name=").replace("=path", '="path"'), [BOTH]),
        (
            WHOLE.replace("notes.txt\n</parameter>\n", ""),
            [("write", {"path": "", "text": "hello"})],
        ),
        (
            call("set", count=1, new=2).replace("</parameter>\n", "", 1),
            [("set", {"count": 1, "new": 2})],
        ),
        (
            call("set", count=1, on="True", note=2).replace("</parameter>\n", "", 2),
            [("set", {"count": 1, "on": True, "note": "2"})],
        ),
    ],
)
def test_a_damaged_call_is_repaired(read, output, calls):
    assert read(output + END) == ("", "", calls)


@pytest.mark.parametrize(
    "text",
    [
        "like so:\n<parameter=other>\nvalue",
        "like so:\n<parameter=text>\nvalue",
        "like so: <parameter=path>\nvalue",
        "like so:\n<parameter=path> opens it",
        "like so:\n<parameter=path>\nvalue\n</parameter>\nand so on",
        "like so:\n<parameter=path>\nvalue\n</parameter>",
        "close it with </parameter>",
        "a file's last line:\n</parameter>\n",
        "like so:\n<function=write>\n<parameter=path>\nvalue\n</parameter>\nand so on",
        "like so:\n<function=set>\n</function>",
    ],
)
def test_a_quoted_opening_tag_is_not_taken_for_damage(read, text):
    assert read(call("write", text=text) + END)[2] == [("write", {"text": text})]


def test_a_value_keeps_a_last_line_that_only_looks_like_its_closer(read):
    closed, element = "a\n</text>", "<text x='1'>\na\n</text>"
    assert read(call("write", text=closed) + END)[2] == [("write", {"text": closed})]
    unclosed = call("write", text=element).replace("</parameter>\n", "")
    assert read(unclosed + END)[2] == [("write", {"text": element})]


def test_a_parameter_that_comes_later_was_only_quoted_before(read):
    values = {"text": "like so:\n<parameter=path>\nvalue", "path": "a"}
    assert read(call("write", **values) + END)[2] == [("write", values)]


def json_call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "write", "arguments": {"path": "notes.txt", "text": "hello"}}',
        '{\n "name":"write",\n "parameters":{"path":"notes\\u002etxt","text":"hello",}\n}',
        '{"name": "write", "arguments": {"path": "notes.txt", "text": "hello"}, "id": "1"}',
        '{"name": "write", "arguments": {"path": "notes.txt", "text": "hello"}',
        '{"name": "write", "arguments": {"path": "notes.txt", "text": "hello"}}}',
        '{"name": "write", "arguments": {"path": "notes.txt", "text": "hello"',
        '{"arguments": {"path": "notes.txt", "text": "hello"}, "name": "write"}',
        '{"name": "write", "arguments": "{\\"path\\": \\"notes.txt\\", \\"text\\": \\"hello\\"}"}',
        "{'name': 'write', 'arguments': {'path': 'notes.txt', 'text': 'hello'}}",
        '{"function": {"name": "write", "arguments": {"path": "notes.txt", "text": "hello"}}}',
        '{"name": "write", "path": "notes.txt", "text": "hello"}',
        '{"name": "write", "args": {"path": "notes.txt", "text": "hello"}}',
        '{"id": "1", "name": "write", "input": {"path": "notes.txt", "text": "hello"}}',
        """{"name": "write", "arguments": {'path': 'notes.txt', "text": 'hello'}}""",
        '<function=write>\n{"path": "notes.txt", "text": "hello"}\n</function>',
    ],
)
def test_a_call_in_json_is_a_call(read, body):
    output = json_call(body)
    assert read(f"So.\n{output}\n{output}\nDone.{END}") == ("", "So.\nDone.", [BOTH, BOTH])
    assert read(f"Hm.\n{output}{END}", thinking=True, splits=3) == ("Hm.", "", [BOTH])
    if body.count("{") == body.count("}") and body.startswith("{"):
        assert read(json_call(f"{body},\n{body}{body}") + END, splits=3) == ("", "", [BOTH] * 3)


def test_a_json_call_that_can_be_read_in_two_ways_is_not_run(byte_frontend):
    def calls(body):
        tools = [tool("run", input="object", path="string")]
        return calls_in(byte_frontend, json_call(body), tools)

    assert calls('{"name": "run", "input": {"a": 1}}') == [("run", {"input": {"a": 1}})]
    assert calls('{"name": "run", "input": {"path": "a"}}') == []
    assert calls('{"name": "run", "args": {"path": "a"}, "path": "b"}') == []
    assert calls('{"name": "run"}\n{"path": "a"}') == []
    assert calls('{"name": "run"}') == [("run", {})]


def test_json_calls_keep_any_value_and_the_schema_settles_doubt(read):
    rng, atoms = (
        random.Random(3),
        ['"', "\\", "\\u", "\n", "🦫", "é", "}", ",", "</tool_call>", "7"],
    )
    for _ in range(40):
        first, second = ("".join(rng.choices(atoms, k=5)) for _ in range(2))
        values = {"note": first, "items": [{second: None}, 1.5], "either": "12", "on": False}
        body = json.dumps({"name": "set", "arguments": values}, ensure_ascii=rng.random() < 0.5)
        assert read(json_call(body).removesuffix("</tool_call>") + END, 3)[2] == [("set", values)]
    body = '{"name": "set", "arguments": {"count": "3", "note": 1.10, "mode": 1, "on": True}}'
    assert read(json_call(body) + END)[2] == [
        ("set", {"count": 3, "note": "1.10", "mode": "1", "on": True})
    ]


@pytest.mark.parametrize(
    ("whole", "ending"),
    [
        (call("write", path="a", text='{"x": "y"}'), "</function>"),
        (json_call('{"name": "write", "arguments": {"path": "a", "text": [{"x": 1}, 2]}}'), "]}"),
    ],
)
def test_a_call_that_is_cut_anywhere_is_never_runnable(read, whole, ending):
    for length in range(len("<tool_call>"), whole.index(ending) + len(ending)):
        _, text, calls = read(whole[:length], splits=2)
        assert text == ""
        for _, arguments in calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize(
    "head", ["<function=write>\n<parameter=text>\n", '{"name": "write", "arguments": {"text": "']
)
def test_a_string_streams_as_it_is_written(byte_frontend, head):
    rules = byte_frontend.prepare(chat("Hi", tools=TOOLS), Options(thinking=False)).rules
    parser = ReplyParser(byte_frontend.tokenizer, rules)
    ids = byte_frontend.encode(f"<tool_call>\n{head}so far")
    sent = [e.text for token in ids for e in parser.feed(token) if isinstance(e, CallArguments)]
    assert "".join(sent) == '{"text":"so far'


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"Hm.\n\nYes.\n</think>\n\n  Four.\n{END}", ("Hm.\n\nYes.", "  Four.\n", [])),
        (f"Hm.</think></think>\n\nUse </think>.{END}", ("Hm.", "Use </think>.", [])),
        (f"Hm.\n<tool_call>\n{WRITE}{END}", ("Hm.\n<tool_call>", "", [WRITTEN])),
        (f"Hm.\n{WRITE}{END}", ("Hm.", "", [WRITTEN])),
        (f"Hm.\n{WRITE}\n</think>\n\n{END}", ("Hm.", "", [WRITTEN])),
        (f"Hm.\n{WRITE}\n</think>\n\nNo need.{END}", (f"Hm.\n{WRITE}", "No need.", [])),
        (f"Hm.\n{WRITE} is wrong.{END}", (f"Hm.\n{WRITE} is wrong.", "", [])),
        (f"Hm.\n{WRITE}\n</think>\n\n{WRITE}{END}", (f"Hm.\n{WRITE}", "", [WRITTEN])),
        (f"Hm.\n{WRITE}", (f"Hm.\n{WRITE}", "", [])),
    ],
)
def test_reasoning_is_kept_apart_and_only_a_final_call_in_it_is_run(read, output, expected):
    assert read(output, thinking=True) == expected


def test_stop_strings_match_only_where_they_are_meant_to(read):
    output = f"a STOP b\n</think>\n\nc STO {call('write', path='STOP')} d STOP e{END}"
    stopped = ("a STOP b", "c STO d ", [("write", {"path": "STOP"})])
    assert read(output, thinking=True, stop=["STOP", "d STOP e"]) == stopped
    assert read(output, thinking=True, reasoning_stop=["OP b"]) == ("a ST", "", [])
    assert read("ends in STO", stop=["STOP"]) == ("", "ends in STO", [])


def test_stop_strings_may_be_kept_and_may_wait_for_a_least_length(read):
    assert read("a STOP b", stop=["STOP"], include_stop_str_in_output=True)[1] == "a STOP"
    assert read("a STOP b STOP c", splits=0, stop=["STOP"], min_tokens=4)[1] == "a STOP b "
    assert read(f"a<|image_pad|>{END}", skip_special_tokens=False)[1] == "a<|image_pad|>"


def test_single_call_mode_drops_what_follows_the_first(read):
    assert read(f"{WRITE}\n{WRITE} and{END}", parallel_tool_calls=False) == ("", "", [WRITTEN])


def test_any_bytes_decode_as_python_decodes_them(read, byte_frontend):
    tokenizer, rng = byte_frontend.tokenizer, random.Random(1)
    token_of = {tokenizer.token_bytes(token)[0]: token for token in range(256)}
    atoms = ["🦫".encode(), "é".encode(), b"\xf0\x9f", b"\xff", b"\x80", b"a", b"\xed\xa0\x80"]
    for _ in range(100):
        data = b"".join(rng.choices(atoms, k=8))
        assert read([token_of[byte] for byte in data], splits=3)[1] == data.decode(errors="replace")


def test_any_split_of_any_markup_gives_the_same_result(read):
    atoms = [
        WRITE,
        "<tool_call>",
        "</tool_call>",
        "<function=write>",
        "<function=set>",
        "</function>",
    ]
    atoms += ["<parameter=text>", "<parameter=note>", "<parameter=count>", "</parameter>", "<para"]
    atoms += ["<tool_call>\n<function=set>\n<parameter=note>\n", "</think>", "<think>", " " * 70]
    atoms += ["\n</parameter>", "\n<function=write>\n<parameter=text>\n"]
    atoms += ["\n", "\n", "\n\n", " ", "<", ">", "a", "7", "null", "é🦫", "STOP", "ST"]
    atoms += [
        '<tool_call>{"name": "set", "arguments": {',
        '"note": "',
        '"items": [',
        '"',
        "}",
        "\\",
    ]
    rng = random.Random(2)
    for _ in range(900):
        output = "".join(rng.choices(atoms, k=rng.randint(1, 14))) + rng.choice(["", END])
        options = {"thinking": rng.random() < 0.3, "parallel_tool_calls": rng.random() < 0.8}
        stops = {name: rng.choice([[], ["STOP", "\n\n"]]) for name in ("stop", "reasoning_stop")}
        read(output, splits=3, **options, **stops)
