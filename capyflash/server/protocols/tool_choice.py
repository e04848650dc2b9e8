"""OpenAI's `tool_choice`, which Chat Completions nests one level deeper than Responses."""
# ruff: noqa: RUF012 (msgspec copies a mutable default for each instance)

from typing import Any, Literal

from capyflash.frontend.fields import JsonObject


class _ToolReference(JsonObject):
    function: JsonObject | None = None
    namespace: str = ""


class _Named(JsonObject):
    name: str


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_ToolReference] = []


class _Choice(_ToolReference):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    allowed_tools: JsonObject | None = None


ToolChoice = Literal["auto", "none", "required", "any"] | _Choice


def qualified_name(namespace: str, name: str) -> str:
    """The name under which the model sees a tool."""
    return f"{namespace}__{name}" if namespace else name


def tool_options(choice: ToolChoice, parallel: bool) -> dict[str, Any]:
    """Keyword arguments for `Options`."""
    mode, names = "required", None
    if isinstance(choice, str):
        mode = "required" if choice == "any" else choice
    elif choice.type == "allowed_tools":
        allowed = (choice.allowed_tools or choice).read_as(_AllowedTools)
        mode, names = allowed.mode, [_name(tool) for tool in allowed.tools]
    else:
        names, parallel = [_name(choice)], False
    return {"tool_choice": mode, "allowed_tools": names, "parallel_tool_calls": parallel}


def _name(tool: _ToolReference) -> str:
    return qualified_name(tool.namespace, (tool.function or tool).read_as(_Named).name)
