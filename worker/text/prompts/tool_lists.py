"""A job's tools, in a form that its chat template can print."""

import json
from typing import Any

from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.json_schemas import definition
from tokenspool.worker.text.replies.syntaxes import built_in_syntax

Tool = dict[str, Any]

MAX_INLINED = 256  # References in one function. A short schema can unfold without end.


def tool_lists(tools: list[Tool], template: str, format: int) -> list[list[Tool]]:
    """To try in turn: as they were sent, and with all that is optional to OpenAI's API."""
    complete = [*map(_completed, tools)]
    if built_in_syntax(template).family != "harmony":
        return [tools] if complete == tools else [tools, complete]
    return [complete if format == FIRST_FORMAT else [*map(_for_harmony, complete)]]


def _completed(tool: Tool) -> Tool:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return tool | {"function": function | filled}


def _for_harmony(tool: Tool) -> Tool:
    root = tool["function"]["parameters"]
    return tool | {"function": tool["function"] | {"parameters": _Harmony(root).plain(root, ())}}


class _Harmony:
    """Harmony's template prints a schema as a TypeScript type. It prints `any` for a reference or
    an `anyOf`, shows only an enum of strings, and fails on an enum's default of any other type."""

    def __init__(self, root: Schema) -> None:
        self._root, self._inlined = root, 0

    def plain(self, schema: Any, inside: tuple[object, ...]) -> Any:
        """`inside` are the references that have led here."""
        if not isinstance(schema, dict):
            return schema
        match schema:
            case {"$ref": reference, **own}:
                self._inlined += 1
                if reference in inside or self._inlined > MAX_INLINED:
                    return {"type": "object", **own}
                return self.plain(definition(self._root, reference) | own, (*inside, reference))
            case {"allOf": [dict(only)], **own}:
                return self.plain(only | own, inside)
            case {"anyOf": [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)], **own}:
                return self.plain(one | own | {"nullable": True}, inside)
            case {"anyOf": list(choices), **own}:
                return self.plain(own | {"oneOf": choices}, inside)
        plain = dict(schema)
        if isinstance(members := plain.get("properties"), dict):
            plain["properties"] = {key: self.plain(each, inside) for key, each in members.items()}
        if isinstance(plain.get("oneOf"), list):
            plain["oneOf"] = [self.plain(each, inside) for each in plain["oneOf"]]
        if "items" in plain:
            plain["items"] = self.plain(plain["items"], inside)
        return _with_values_shown(plain)


def _with_values_shown(schema: Schema) -> Schema:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        if all(isinstance(each, str) for each in values) and schema.get("type") != "array":
            schema |= {"type": "string", "enum": values}
        else:
            listed = ", ".join(json.dumps(each, ensure_ascii=False) for each in values)
            schema["description"] = f"{schema.get('description') or ''} One of: {listed}".lstrip()
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(
        schema.get("default", ""), str
    ):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return schema
