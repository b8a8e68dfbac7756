"""A response's `tools` and `tool_choice`, as a chat's."""

from collections.abc import Iterator
from typing import Any

from tokenspool.producer.openai.dialect import function_tool, unusable_tool
from tokenspool.schemas.errors import InvalidJob

Tool = dict[str, Any]

_FIELDS = ("name", "description", "parameters", "strict")


def qualified(name: object, namespace: object) -> str:
    """The model knows a namespace's function by this name."""
    return f"{namespace}.{name}" if namespace else str(name)


def usable_tools(tools: list[Tool]) -> list[Tool]:
    """The functions and namespaces, as the response repeats them. A hosted tool has no name."""
    usable = []
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                namespace = {"type": "namespace", "name": name}
                namespace["description"] = str(tool.get("description") or "")
                usable.append(namespace | {"tools": [_function(each, index) for each in members]})
            case {"type": str(type)} if type != "function" and "name" not in tool:
                pass
            case _:
                usable.append(_function(tool, index))
    return usable


def _function(tool: object, index: int) -> Tool:
    match tool:
        case {"type": "function", "name": str()} if isinstance(tool, dict):
            return {"type": "function"} | {key: tool.get(key) for key in _FIELDS}
        case {"type": "custom"}:
            complaint = "is a custom tool; make it a function with one string parameter"
        case _:
            complaint = 'must be {"type": "function", "name": ..., "parameters": ...}'
    raise InvalidJob.about("tools", complaint, index)


def functions_in(usable: list[Tool]) -> Iterator[tuple[Tool, str | None]]:
    """Each with the name of its namespace, if it is in one."""
    for tool in usable:
        if tool["type"] == "namespace":
            yield from ((each, tool["name"]) for each in tool["tools"])
        else:
            yield tool, None


def chat_tools(usable: list[Tool]) -> list[Tool]:
    return [
        function_tool(qualified(each["name"], namespace), *map(each.get, _FIELDS[1:]))
        for each, namespace in functions_in(usable)
    ]


def chat_choice(choice: str | Tool, tools: list[Tool], usable: list[Tool]) -> str | Tool:
    match choice:
        case "required" if tools and not usable:
            raise unusable_tool(tools[0]["type"])
        case str():
            return choice
        case {"type": "function", "name": str(name)}:
            function = {"name": qualified(name, choice.get("namespace"))}
            return {"type": "function", "function": function}
        case {"type": "allowed_tools", "tools": [first, *_] as some} if all(
            isinstance(each, dict) for each in some
        ):
            mode = choice.get("mode", "auto")
            own = [chat_choice(each, [], []) for each in some if each.get("type") == "function"]
            if own:
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": own}}
            if mode != "required":
                return "none"
            raise unusable_tool(first.get("type"))
        case {"type": str(type)} if type not in ("function", "allowed_tools"):
            raise unusable_tool(type)
    forms = 'none, auto, required, allowed_tools or {"type": "function", "name": ...}'
    raise InvalidJob.about("tool_choice", f"must be {forms}")
