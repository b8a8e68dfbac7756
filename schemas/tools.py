"""A job's `tools` and `tool_choice`, which have the shapes of OpenAI's chat API.

They stay the maps that were sent, since a chat template prints them as they are.
"""

import re
from functools import partial
from typing import Any, Literal, NamedTuple

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.json_schema import Schema

MAX_TOOLS = 1024
# OpenAI's rule, widened for the names that MCP servers use. No call syntax has to escape these.
FUNCTION_NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_TOOL = '{"type": "function", "function": {"name": ...}}'


class Function(NamedTuple):
    name: str
    parameters: Schema
    strict: bool


class Offer(NamedTuple):
    """What a job lets the model call."""

    functions: dict[str, Function]  # By name.
    mode: Literal["none", "auto", "required"]
    parallel: bool  # Whether one turn may have several calls.

    @property
    def enforced_by(self) -> str | None:
        """The field that promises valid calls, which takes a grammar."""
        if self.mode == "required":
            return "tool_choice"
        return "strict" if any(each.strict for each in self.functions.values()) else None


def read_offer(tools: list[dict[str, Any]], choice: object, parallel: bool) -> Offer:
    """Raises `InvalidJob` for the first fault."""
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, index)
        if function.name in functions:
            raise InvalidJob.about("tools", f"has two functions named {function.name}")
        functions[function.name] = function

    match choice:
        case "none":
            return Offer({}, "none", parallel)
        case "auto":
            return Offer(functions, "auto", parallel)
        case "required" if not functions:
            raise InvalidJob.about("tool_choice", 'asks for a call, but there are no "tools"')
        case "required":
            return Offer(functions, "required", parallel)
        case {"type": "function"}:
            return Offer(_chosen([choice], functions), "required", parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [_, *_] as some}}:
            if mode in ("auto", "required"):
                return Offer(_chosen(some, functions), mode, parallel)
    raise InvalidJob.about("tool_choice", f"must be none, auto, required, allowed_tools or {_TOOL}")


def _function(tool: dict[str, Any], index: int) -> Function:
    fault = partial(InvalidJob.about, "tools", index=index)
    if tool.get("type") != "function" or not isinstance(fields := tool.get("function"), dict):
        raise fault(f"must be {_TOOL}; no other kind of tool is supported")
    name, parameters, strict = map(fields.get, ("name", "parameters", "strict"))
    if not (isinstance(name, str) and re.fullmatch(FUNCTION_NAME, name)):
        rule = "1 to 128 letters, digits or any of _ . : / -"
        raise fault(f"needs a name of {rule}, got {name!r:.60}")
    parameters = {} if parameters is None else parameters
    if not (isinstance(parameters, dict) and parameters.get("type", "object") == "object"):
        raise fault("needs the JSON Schema of an object as its parameters")
    if not isinstance(strict, bool | None):
        raise fault(f"needs true or false as strict, got {strict!r:.60}")
    return Function(name, parameters or {"properties": {}}, bool(strict))


def _chosen(tools: list[Any], functions: dict[str, Function]) -> dict[str, Function]:
    chosen = {}
    for tool in tools:
        match tool:
            case {"function": {"name": str(name)}} if name in functions:
                chosen[name] = functions[name]
            case {"function": {"name": name}}:
                complaint = f'names {name!r:.60}, which is not among "tools"'
                raise InvalidJob.about("tool_choice", complaint)
            case _:
                raise InvalidJob.about("tool_choice", f"must name a function as {_TOOL}")
    return chosen
