"""The parameters of a chat request that are about tools and thinking, as job fields."""

from collections.abc import Mapping
from typing import Any

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import REASONING_FIELDS, TOOL_FIELDS

# `reasoning` may be an object, as in OpenAI's Responses API and at OpenRouter.
_REASONING_KEYS = {
    "enabled": "reasoning",
    "effort": "reasoning_effort",
    "max_tokens": "reasoning_budget",
}


def take_agent_fields(rest: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Takes them out of `rest`. A request that asks for nothing by them gives no field."""
    names = (*TOOL_FIELDS, *REASONING_FIELDS)
    fields = {name: defaults[name] for name in names if name in defaults}
    fields |= {name: rest.pop(name) for name in names if name in rest}
    if (budget := rest.pop("thinking_token_budget", -1)) != -1:  # vLLM's name, and its "no limit".
        fields["reasoning_budget"] = budget
    if isinstance(fields.get("reasoning"), dict):
        fields |= _reasoning_fields(fields["reasoning"])

    if fields.get("tools", []) == []:  # Clients send these two whether or not they have tools.
        fields.pop("parallel_tool_calls", None)
        if fields.get("tool_choice") == "none":
            del fields["tool_choice"]
    else:
        fields.setdefault("reasoning", True)
    return fields


def _reasoning_fields(options: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"reasoning": True}
    for key, value in options.items():
        if key in _REASONING_KEYS and value is not None:
            fields[_REASONING_KEYS[key]] = value
        elif value and key != "summary":  # The thinking itself stands in for a summary.
            raise InvalidJob.about("reasoning", f'has "{key:.64}", which is not supported')
    if fields["reasoning"] is False:
        fields["reasoning_effort"] = "none"
    return fields
