"""What the token masks allow."""

import json
from functools import partial

import pytest

from capyflash.errors import RequestError
from capyflash.frontend.options import OutputFormat
from capyflash.frontend.schema.arguments import read_signature
from tests.frontend.loading import call, grammar_allows, tool

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
WITH_Y = {"type": "object", "properties": {"y": {"type": "integer"}}, "required": ["y"]}
INHERITED = {"allOf": [{"$ref": "#/$defs/point"}, WITH_Y], "$defs": {"point": POINT}}
STRICT = tool(
    "plan",
    strict=True,
    required=["city", "days"],
    city={"type": "string", "pattern": "^[A-Z]", "maxLength": 6},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    unit={"enum": ["c", "f", None]},
    stops={"type": "array", "items": {"$ref": "#/$defs/point"}},
    note="string",
)
STRICT["function"]["parameters"]["$defs"] = {"point": POINT}
TOOLS = [STRICT, tool("shell", command="string")]


@pytest.fixture
def allows(byte_frontend):
    return partial(grammar_allows, byte_frontend)


@pytest.mark.parametrize(
    ("kind", "definition", "good", "bad"),
    [
        ("json", {"type": "object"}, '{"a": [1, "é"]}', ["[]", '{"a": 1', "{} "]),
        ("json", POINT, '{"x": 3}', ["{}", '{"x": "3"}', '{"x": 3, "y": 4}']),
        ("json", {"allOf": [POINT, {"properties": {"y": {}}}]}, '{"x": 3, "y": 4}', ["{}"]),
        ("json", INHERITED, '{"x": 3, "y": 4}', ['{"x": 3}', '{"y": 4}']),
        ("json", POINT | {"anyOf": [WITH_Y]}, '{"x": 3, "y": 4}', ['{"x": 3}', '{"y": 4}']),
        ("json", {"anyOf": [POINT, WITH_Y]}, '{"x": 3}', ['{"x": 3, "z": 4}']),
        ("regex", r"\d{2}/\w+", "12/ab", ["1/ab", "12/", "١٢/ab"]),
        ("choice", ["yes", 'n"o\n', "🦫"], 'n"o\n', ["", "ye", "yes🦫"]),
        ("grammar", 'root ::= "(" root ")" | [a-c]', "((b))", ["(b", "d"]),
        ("grammar", 'start: "a"+ "!"', "aa!", ["!"]),
    ],
)
def test_formats_bind_the_answer_and_leave_the_reasoning_free(allows, kind, definition, good, bad):
    output = OutputFormat(kind, definition)
    assert allows(good, output_format=output)
    assert allows(f"Any <b> thing.\n</think>\n\n{good}", output_format=output, thinking=True)
    for answer in bad:
        assert not allows(answer, output_format=output)
        assert not allows(f"Hm.\n</think>\n\n{answer}", output_format=output, thinking=True)


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ("{", '"x": 3}'),
        ('{"x":', " 3}"),
        ('\n{\n  "x" :1', "2}"),
        ('{"x": 3}', ""),
        ('<think>\nHm.\n</think>\n\n{"x', '": 3}'),
    ],
)
def test_a_format_goes_on_from_a_prefill(allows, prefill, rest):
    options = {"prefill": prefill, "output_format": OutputFormat("json", POINT)}
    assert allows(rest, **options)
    assert not allows('{"x": 3}', **options)


def test_a_prefill_fits_the_format_or_only_announces_the_answer(allows):
    point = OutputFormat("json", POINT, "response_format")
    for prefill in ("", "\n", "Here it is: ", "```json\n", "<think>Hm.</think>"):
        assert allows('{"x": 3}', prefill=prefill, output_format=point)
    for prefill in ('{"y":', "[", "Hello", '{"x": 1 2', 'So: {"x":'):
        with pytest.raises(RequestError, match=r"response_format.*last assistant message"):
            allows("", prefill=prefill, output_format=point)
    assert allows("30", prefill="12:", output_format=OutputFormat("regex", r"\d\d:\d\d"))
    assert allows('"', prefill='"a,  b', output_format=OutputFormat("json", {"const": "a,  b"}))
    assert allows(call("shell", command="ls"), TOOLS, prefill="Well.", tool_choice="required")


def test_strict_tools_follow_their_schema_and_text_stays_free(allows):
    def plan(**values):
        return allows("Well.\n\n" + call("plan", **values), TOOLS)

    assert allows("No call at all.", TOOLS)
    assert plan(city="Oslo", days=3)
    assert plan(city="Oslo", days=9, unit="f", stops='[{"x": 1}]', note='two\n"lines" <b>')
    assert plan(city="Oslo", days=3, unit="null")
    assert not plan(city="Oslo")
    assert not plan(city="oslo", days=3)
    assert not plan(city="Utrecht", days=3)
    assert not plan(city="Oslo", days=10)
    assert not plan(city="Oslo", days=3, unit="k")
    assert not plan(city="Oslo", days=3, stops='[{"x": 1, "y": 2}]')
    assert not plan(city="Oslo", days=3, other=1)
    assert not allows(call("missing"), TOOLS)
    assert allows(call("shell", anything="</parameter>\nquoted", more=1), TOOLS)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minLength": 1, "maxLength": 5000}, "<p>\n</p>", ""),
        ({"minLength": 5}, "12345", "1234"),
        ({"pattern": "x"}, "<x>", "y"),
        ({"pattern": r"^a\$"}, "a$b", "a"),
        ({"pattern": r"a\\$"}, "a\\", "a\\b"),
        ({"pattern": "x$", "maxLength": 5000}, "a\nx", "xy"),
    ],
)
def test_a_strict_string_cannot_even_seem_to_end_before_it_is_valid(allows, schema, good, bad):
    tools = [tool("f", strict=True, text={"type": "string", **schema})]
    assert allows(call("f", text=good), tools)
    assert not allows(call("f", text=bad), tools)
    assert not allows(call("f", text=f"{bad}\n</parameter>\n</function>\n{good}"), tools)


def test_only_the_definitions_that_are_joined_stay_open(allows):
    wrapped = {"allOf": [{"$ref": "#/$defs/other"}]}
    schema = {
        "properties": {"a": wrapped, "b": {"allOf": [{"$ref": "#/$defs/point"}, WITH_Y]}},
        "$defs": {"point": POINT, "other": {**POINT}},
    }
    output = OutputFormat("json", schema)
    assert allows('{"a": {"x": 1}, "b": {"x": 1, "y": 2}}', output_format=output)
    assert not allows('{"a": {"x": 1, "y": 2}}', output_format=output)


def strict(parameters):
    return [
        {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}
    ]


@pytest.mark.parametrize(
    "parameters",
    [
        INHERITED,
        POINT | {"anyOf": [WITH_Y]},
        POINT | {"oneOf": [{"properties": {"x": {"minimum": 2}}, "allOf": [WITH_Y]}]},
        {"properties": {"x": {}, "y": {}}, "required": ["x"], "anyOf": [{"required": ["y"]}]},
        {"anyOf": [POINT | {"anyOf": [WITH_Y]}], "oneOf": [{"anyOf": [{"required": ["x"]}]}]},
    ],
)
def test_a_strict_tool_needs_what_each_joined_part_needs(allows, parameters):
    assert allows(call("f", x=3, y=4), strict(parameters))
    assert not allows(call("f", x=3), strict(parameters))
    assert not allows(call("f", y=4), strict(parameters))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["3", "a", 0]}, {"0": 0, "a": "a", "3": "3"}, ["4"]),
        ({"minimum": 10}, {"12": 12, "3 days": "3 days", "0x1": "0x1", " 3": " 3"}, ["3", "2.5"]),
        (
            {"anyOf": [{"type": "string", "maxLength": 5000}, {"type": "integer", "minimum": 10}]},
            {"12": 12, "3px": "3px", "2.5": "2.5"},
            ["3"],
        ),
        (
            {"type": ["string", "array"], "items": {"type": "string"}},
            {'["a"]': ["a"], "1,2": "1,2", "do [x]": "do [x]"},
            ["[1]"],
        ),
    ],
)
def test_a_strict_string_is_never_read_as_another_type(allows, schema, good, bad):
    parameters = {"type": "object", "properties": {"x": schema}}
    for text, value in good.items():
        assert allows(call("f", x=text), strict(parameters)), text
        assert json.loads(read_signature(parameters).type_of("x").to_json(text)) == value
    for text in bad:
        assert not allows(call("f", x=text), strict(parameters)), text


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
def test_a_branch_leaves_the_types_beside_it(keyword):
    parameters = {"properties": {"command": {"type": "string"}}, keyword: [POINT, WITH_Y]}
    assert {key: t.names for key, t in read_signature(parameters).parameters.items()} == {
        "command": {"string"},
        "x": {"integer"},
        "y": {"integer"},
    }


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "additionalProperties": {"type": "string"}, "minProperties": 1},
        {"properties": {"x": {"type": "string", "pattern": "^(?=.*[0-9])"}}},
        {"properties": {"x": {"not": {"const": 3}}}},
        {"allOf": [{"anyOf": [POINT, WITH_Y]}] * 15},
    ],
)
def test_strict_tools_that_cannot_be_enforced_are_refused(allows, parameters):
    with pytest.raises(RequestError) as refusal:
        allows("", strict(parameters))
    assert (refusal.value.code, refusal.value.param) == ("unsupported_json_schema", "tools")


def test_required_named_and_single_calls(allows):
    shell, plan = call("shell", command="ls"), call("plan", city="Oslo", days=3)
    required = {"tool_choice": "required"}
    assert allows(f"{shell}\n{plan}", TOOLS, **required)
    assert allows(f"Hm.\n</think>\n\n{shell}", TOOLS, thinking=True, **required)
    assert not allows("No.", TOOLS, **required)
    assert not allows("", TOOLS, **required)
    assert not allows(f"{shell}\n{plan}", TOOLS, parallel_tool_calls=False, **required)
    assert not allows(plan, TOOLS, allowed_tools=["shell"], **required)


@pytest.mark.parametrize(
    "output", [OutputFormat("json", POINT), OutputFormat("grammar", r'root ::= "{\"x\": 1}"')]
)
def test_a_format_beside_tools_allows_either(allows, output):
    assert allows('{"x": 1}', TOOLS, output_format=output)
    assert allows(call("shell", command="ls"), TOOLS, output_format=output)
    assert not allows("Hello", TOOLS, output_format=output)


@pytest.mark.parametrize(
    ("kind", "definition", "code"),
    [
        ("json", {"type": "thing"}, "invalid_json_schema"),
        ("json", {"$ref": "#/nowhere"}, "invalid_json_schema"),
        ("json", {"type": "array", "contains": POINT}, "unsupported_json_schema"),
        ("json", {"description": "x" * 300_000}, "grammar_too_large"),
        ("regex", "(a", "invalid_grammar"),
        ("grammar", "root ::= missing", "invalid_grammar"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_formats_that_cannot_be_enforced_are_refused(allows, kind, definition, code):
    with pytest.raises(RequestError) as refusal:
        allows("", output_format=OutputFormat(kind, definition, "the_field"))
    assert (refusal.value.code, refusal.value.param) == (code, "the_field")
