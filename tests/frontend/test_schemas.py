"""Schemas as generators and MCP servers write them: typed arguments, and grammars that hold."""

import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from capyflash.frontend.options import Options, OutputFormat
from tests.frontend.loading import call, calls_in, chat, grammar_allows, load_frontend

STRING = {"type": "string"}
FORCED = {"tool_choice": "required"}


def tools(parameters, strict=False):
    return [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema, **more}, "required": ["x"]}


def as_written(arguments):
    """A call as Qwen's templates print it."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in arguments.items()
    }
    return call("f", **texts)


def check_survives(frontend, parameters, arguments):
    """The grammars allow the arguments, and they reach the client with their types."""
    output, context = as_written(arguments), (parameters, arguments)
    [(_, received)] = calls_in(frontend, output, tools(parameters))
    assert json.dumps(received) == json.dumps(arguments), context
    assert grammar_allows(frontend, output, tools(parameters, strict=True)), context
    answer = json.dumps(arguments, ensure_ascii=False)
    assert grammar_allows(frontend, answer, output_format=OutputFormat("json", parameters)), context


@pytest.mark.parametrize(
    ("parameters", "value", "bad"),
    [
        (holding({"$ref": "#/properties/p/anyOf/0"}, p={"anyOf": [STRING, {}]}), "1.10", None),
        (holding({"$ref": "#/properties/p/items/1"}, p={"items": [{}, STRING]}), "true", None),
        (holding({"$ref": "#/a~1b/c%20d"}) | {"a/b": {"c d": STRING}}, "7", None),
        (holding({"$ref": "#zip"}) | {"$defs": {"a": {"$anchor": "zip"} | STRING}}, "7", None),
        (holding({"$ref": "urn:zip"}) | {"$defs": {"a": {"$id": "urn:zip"} | STRING}}, "7", None),
        (holding({"$ref": "#/$defs/a", "$defs": {"a": STRING}}), "7", None),
        ({"$ref": "#/definitions/a", "definitions": {"a": holding(STRING)}}, "7", None),
        (holding({"anyOf": [{"not": {}}, STRING]}), "90210", None),
        (holding({"anyOf": [{"anyOf": [False, STRING]}, {"type": "null"}]}), "90210", None),
        (holding({"anyOf": [{}, {"type": "null"}]}), 12, None),
        (holding({"type": "STRING", "description": None}), "[1]", None),
        (holding({"type": "str", "required": True}), "1e5", None),
        (holding("string"), "1", None),
        (holding({"type": "number", "enum": [0.5, 1.0]}), 1, 2),
        (holding({"type": "Optional[str]"}), "123", None),
        (holding({"type": "Union[List[int], None]"}), [1], "a"),
        *((holding({}), text, None) for text in ("1,000", "0x1F", "2024_01", "12 # apples")),
        (holding({"type": "int64", "format": "int64"}), 1, "a"),
        (holding({"type": "List[str]"}), ["1"], "a"),
        (holding({"type": "string", "nullable": True}), None, None),
        (holding({"pattern": "^[0-9]+$"}), "007", "a"),
        (holding({"maxLength": 5}), "90210", "902100"),
        (holding({"type": "number", "minimum": 0, "exclusiveMinimum": True}), 1, 0),
        (holding({"anyOf": [{"enum": ["None", "1"]}, {"type": "null"}]}), "None", "2"),
        (holding({"enum": ["1", 2]}), "1", 3),
        (holding({"type": "string", "allOf": [{"minLength": 2}, {"minLength": 1}]}), "12", "1"),
        ({"type": "object", "additionalProperties": STRING}, "12", None),
        (holding({"type": "object", "properties": []}), {}, []),
        # What zod writes.
        (holding({"propertyNames": STRING, "additionalProperties": STRING}), {"k": "v"}, {"k": 1}),
        (holding({"type": "object", "propertyNames": {"enum": ["a"]}}), {"a": 1}, {"b": 1}),
        (holding({"type": "object", "propertyNames": {"pattern": "^a"}}), {"ab": 1}, {"b": 1}),
        (holding({"type": "array", "items": [STRING], "additionalItems": False}), ["a"], ["a", 1]),
        (holding(STRING | {"format": "base64", "pattern": "^$|^(?:[a-z]{4})+$"}), "abcd", "abc"),
        (holding(STRING | {"format": "email", "pattern": r"^(?!\.)[a-z.]+@a\.no$"}), "a@a.no", "a"),
        (holding(STRING | {"allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}), "a z", "a y"),
        (holding({"type": "integer", "maximum": 2**53 - 1}, never={"not": {}}), 3, 2**53),
        # What pydantic writes.
        (holding(STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}), "1.10", "-"),
        (holding(STRING | {"format": "uuid4"}), str(uuid.UUID(int=5, version=4)), "5"),
        (holding(STRING | {"format": "date"}), "2024-02-29", "today"),
    ],
    ids=lambda value: json.dumps(value)[:60],
)
def test_schemas_from_the_wild_type_and_bind_their_values(byte_frontend, parameters, value, bad):
    check_survives(byte_frontend, parameters, {"x": value})
    if bad is not None:
        assert not grammar_allows(byte_frontend, as_written({"x": bad}), tools(parameters, True))
        assert not grammar_allows(
            byte_frontend, as_written({"x": bad}), tools(parameters), **FORCED
        )


@pytest.mark.parametrize("declared", ["Optional[Address]", ["Address", "null"]])
def test_an_unknown_type_beside_null_allows_any_value(byte_frontend, declared):
    received = calls_in(byte_frontend, call("f", x='{"a": 1}'), tools(holding({"type": declared})))
    assert received == [("f", {"x": {"a": 1}})]


def test_no_option_of_a_long_list_is_dropped(byte_frontend):
    cities = [{"const": f"City {i}", "title": "A city"} for i in range(2999)] + [{"const": "Paris"}]
    parameters = holding({"oneOf": cities})
    check_survives(byte_frontend, parameters, {"x": "Paris"})
    assert not grammar_allows(byte_frontend, call("f", x="Rome"), tools(parameters, strict=True))

    numbers = [{"type": "integer", "minimum": i, "maximum": i} for i in range(1100)]
    assert calls_in(
        byte_frontend, call("f", x=1.5), tools(holding({"anyOf": [*numbers, STRING]}))
    ) == [("f", {"x": "1.5"})]
    chain = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 3} for i in range(60)}
    deep = holding({"$ref": "#/$defs/d0"}) | {"$defs": chain | {"d60": STRING}}
    assert calls_in(byte_frontend, call("f", x=1), tools(deep)) == [("f", {"x": "1"})]


def test_a_forced_call_follows_as_much_of_its_schema_as_can_be_enforced(byte_frontend):
    def allows(parameters, **values):
        return grammar_allows(byte_frontend, call("f", **values), tools(parameters), **FORCED)

    answer = holding({"type": "integer"})
    assert allows(answer, x=3) and not allows(answer) and not allows(answer, x="three")
    for odd in ({"not": {"const": 1}}, {"pattern": "("}, {"type": "thing"}):
        assert allows(holding({"type": "integer"}, y=odd), x=3, y=2)
        assert not allows(holding({"type": "integer"}, y=odd), y=2)
    for unknown in ({}, {"type": "object"}, {"$ref": "#/nowhere"}, {"required": 1}):
        assert allows(unknown, any=1, other="a") and allows(unknown)
    assert allows(answer | {"additionalProperties": True}, x=3, more=1)
    task = byte_frontend.prepare(
        chat("Hi", tools=tools(holding({"not": {"const": 1}, "uniqueItems": True}))),
        Options(**FORCED),
    )
    assert task.grammar.unenforced == {"not", "uniqueItems"}


def test_a_model_that_writes_calls_in_json_is_held_to_that_form(byte_model):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"
    )
    frontend, declared = load_frontend(byte_model, template), tools(holding(STRING))
    good = '<tool_call>\n{"name": "f", "arguments": {"x": "1"}}\n</tool_call>'
    assert grammar_allows(frontend, good, declared, **FORCED)
    assert calls_in(frontend, good, declared, **FORCED) == [("f", {"x": "1"})]
    for bad in (good.replace('"1"', "1"), good.replace('"f"', '"g"'), call("f", x=1)):
        assert not grammar_allows(frontend, bad, declared, **FORCED)


class Colour(enum.Enum):
    RED, ONE = "red", "1"


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    age: int


TEXTS = ["", "1.10", "90210", "true", "[1]", '{"a": 1}', "  é🦫\n", 'a\n</parameter>\n"b"']
NOON = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.UTC)
EVERYDAY = [
    (str, TEXTS),
    (int, [0, -7, 2**40]),
    (float, [0.5, -2.0]),
    (bool, [True, False]),
    (bytes, [b"123"]),
    (Any, [1, [None], "word"]),
    (Path, [Path("/tmp/1")]),
    (Decimal, [Decimal("7")]),
    (uuid.UUID, [uuid.UUID(int=1)]),
    (pydantic.UUID4, [uuid.UUID(int=1, version=4)]),
    (pydantic.HttpUrl, ["https://example.org/a"]),
    (pydantic.SecretStr, ["a"]),
    (ipaddress.IPv4Address, ["10.0.0.1"]),
    (datetime.datetime, [NOON]),
    (datetime.date, [NOON.date()]),
    (datetime.timedelta, [datetime.timedelta(hours=2)]),
    (Colour, list(Colour)),
    (Literal["None", "2", 3], ["None", "2", 3]),
    (Annotated[int, Field(gt=0, le=9)], [1, 9]),
    (Annotated[str, Field(min_length=1, max_length=9)], ["7"]),
    (Annotated[str, Field(pattern=r"^\d{3}$")], ["007"]),
    (Annotated[Cat | Dog, Field(discriminator="kind")], [{"kind": "dog", "age": 1}]),
    (int | str, [1, "one"]),
    (set[int], [{1, 2}]),
    (dict[Colour, int], [{"1": 1}]),
    (dict[uuid.UUID, bool], [{uuid.UUID(int=1): True}]),
    (Tree, [{"label": "1", "children": [{"label": "2"}]}]),
]


def random_type(rng, depth):
    """An annotation, and a value of that type."""
    if not depth or rng.random() < 0.4:
        kind, values = rng.choice(EVERYDAY)
        return kind, rng.choice(values)
    (kind, value), (other, second) = random_type(rng, depth - 1), random_type(rng, depth - 1)
    model = pydantic.create_model(f"M{rng.getrandbits(32)}", a=(kind, ...), b=(other | None, None))
    return rng.choice(
        [
            (list[kind], [value] * rng.randrange(3)),
            (dict[str, kind], {"key": value}),
            (tuple[kind, other], (value, second)),
            (kind | None, rng.choice([value, None])),
            (model, {"a": value, "b": second}),
        ]
    )


def check_pydantic(frontend, fields):
    model = pydantic.create_model(
        "Arguments", **{k: (kind, ...) for k, (kind, _) in fields.items()}
    )
    arguments = model(**{key: value for key, (_, value) in fields.items()}).model_dump(mode="json")
    for key, (kind, _) in fields.items():
        # A decimal's schema allows a number too, and bare text cannot tell the two apart.
        if kind in (Decimal, Decimal | None) and arguments[key] is not None:
            arguments[key] = int(arguments[key])
    check_survives(frontend, model.model_json_schema(), arguments)


def test_each_everyday_type_of_pydantic_survives(byte_frontend):
    for kind, values in EVERYDAY:
        check_pydantic(byte_frontend, {f"p{i}": (kind, value) for i, value in enumerate(values)})


def test_any_nesting_of_everyday_types_survives(byte_frontend):
    for seed in range(40):
        rng = random.Random(seed)
        check_pydantic(byte_frontend, {f"p{i}": random_type(rng, depth=3) for i in range(3)})
