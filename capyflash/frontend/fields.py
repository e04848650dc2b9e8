"""JSON from clients and files, validated by msgspec, with errors that name the field."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from capyflash.errors import RequestError

T = TypeVar("T")

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ERROR_PATH = re.compile(r" - at (?:`key` in )?`\$([\w.\[\]]*)`\Z")
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")

_type_info: Callable[[Any], types.Type] = cache(types.type_info)


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JavaScript clients make by cutting an emoji in half."""
    try:
        if not text.isascii():
            text.encode()  # This finds out far sooner than the pattern does.
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def parse_json(text: str) -> Any:
    """Raises `ValueError`. Every string in the result can be encoded as UTF-8."""
    value = json.loads(well_formed(text), strict=False)
    if _ESCAPED_SURROGATE.search(text):
        return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    return value


def invalid(param: str, problem: str, code: str = "invalid_request") -> RequestError:
    return RequestError(f"{param} {problem}", code, param)


def quoted(text: str) -> str:
    """A caller's text, fit for a one-line message."""
    return repr(text if len(text) <= 80 else text[:80] + "…")


class JsonObject(msgspec.Struct, kw_only=True):
    """The base of every object in a request. `validate` fills in these two fields."""

    path: str = ""
    """Where the request holds this object, such as `messages[2]`."""
    raw: Any = {}
    """The object as the client sent it, unknown keys included."""

    def param(self, key: str) -> str:
        return _member(self.path, key)

    def invalid(self, key: str, problem: str, code: str = "invalid_request") -> RequestError:
        return invalid(self.param(key), problem, code)

    def read_as(self, kind: type[T]) -> T:
        """For an object whose `type` decides which other fields it has."""
        return validate(self.raw, kind, self.path)


def validate(value: Any, kind: type[T], path: str = "", hint: str = "") -> T:
    """Null counts as absent, 5.0 is an integer, and unknown keys are ignored.

    An error names the field and says what belongs there, followed by `hint`.
    """
    info = _type_info(kind)
    try:
        return msgspec.convert(_tidied(value, info, path), kind)
    except msgspec.ValidationError as error:
        raise _explained(str(error), info, path, hint) from None


def _tidied(value: Any, info: types.Type, path: str) -> Any:
    if isinstance(value, str):  # A long chat holds thousands, and none needs tidying.
        return value
    for option in _options(info):
        match option, value:
            case types.StructType(), dict():
                fields = (f for f in option.fields if f.name in value and _is_set(f, value[f.name]))
                members = {
                    f.name: _tidied(value[f.name], f.type, _member(path, f.name)) for f in fields
                }
                return members | {"path": path, "raw": value}
            case types.ListType(), list() if _holds_objects(option):
                return [_tidied(v, option.item_type, f"{path}[{i}]") for i, v in enumerate(value)]
            case types.IntType(), float() if value.is_integer():
                return int(value)
    return value


def _is_set(field: types.Field, value: Any) -> bool:
    """Clients in languages without null send an empty string for a choice that they leave open."""
    if isinstance(value, str) and not value:
        is_choice = any(isinstance(option, types.LiteralType) for option in _options(field.type))
        return not (is_choice or field.name == "type")
    return value is not None


def _explained(message: str, info: types.Type, path: str, hint: str) -> RequestError:
    """Follows msgspec's path through the declared type, and says what belongs there."""
    location = _ERROR_PATH.search(message)
    for name, index in re.findall(r"\.(\w+)|(\[[\d.]+\])", location[1] if location else ""):
        for option in _options(info):
            if name and isinstance(option, types.StructType):
                info = next(field.type for field in option.fields if field.name == name)
                path = _member(path, name)
            elif index and isinstance(option, types.ListType) and _holds_objects(option):
                info, path = option.item_type, path + index
    if missing := _MISSING_FIELD.match(message):
        return invalid(_member(path, missing[1]), "is required")
    return invalid(path or "body", f"must be {_described(info)}{hint}")


def _described(info: types.Type) -> str:
    match info:
        case types.UnionType():
            options = (option for option in info.types if not isinstance(option, types.NoneType))
            return ", or ".join(map(_described, options))
        case types.LiteralType():
            return f"one of {', '.join(map(str, info.values))}"
        case types.BoolType():
            return "true or false"
        case types.IntType() | types.FloatType():
            noun = "an integer" if isinstance(info, types.IntType) else "a number"
            if info.le is not None:
                return f"{noun} from {info.ge} to {info.le}"
            return noun if info.ge is None else f"{noun} of at least {info.ge}"
        case types.StrType() if info.max_length:
            return f"a string of {info.min_length or 0} to {info.max_length} characters"
        case types.StrType():
            return "a string"
        case types.CollectionType():
            noun = "a non-empty array" if info.min_length else "an array"
            return _container(noun, info.max_length, info.item_type)
        case types.TupleType():
            return f"[{'; '.join(map(_described, info.item_types))}]"
        case types.DictType():
            return _container("a JSON object", info.max_length, info.value_type)
    return "a JSON object"


def _container(noun: str, most: int | None, items: types.Type) -> str:
    noun += f" of up to {most} values" if most else ""
    return noun if isinstance(items, types.AnyType) else f"{noun}, each value {_described(items)}"


def _options(info: types.Type) -> tuple[types.Type, ...]:
    return info.types if isinstance(info, types.UnionType) else (info,)


def _holds_objects(array: types.ListType) -> bool:
    return any(isinstance(option, types.StructType) for option in _options(array.item_type))


def _member(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
