"""/v1/messages: its request as a job."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenspool.producer.anthropic.history import Message, as_chat
from tokenspool.producer.openai.dialect import (
    Dialect,
    Options,
    function_tool,
    schema_format,
    unusable_tool,
)
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Count, Effort, Many, Stops
from tokenspool.schemas.tools import MAX_TOOLS


class Tool(Options):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_built_in(self) -> bool:
        """Anthropic runs such a tool itself, or its models know the schema by heart."""
        return self.type not in (None, "custom", "function") and self.input_schema is None


class ToolChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Options):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Options):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Options):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Dialect):
    """All of a request that bears on its prompt."""

    ignored = (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        "context_management",  # It only allows the server to drop old blocks, and we drop none.
    )
    instead: ClassVar = {
        "stop": 'use "stop_sequences"',
        "response_format": 'use "output_config": {"format": ...}',
        "thread": 'send the whole conversation in "messages"',
        "container": "run the code in a tool of your own",
        "mcp_servers": 'connect to them in the client, and send their "tools"',
    }
    names: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config",
        "json_schema": "output_config",
    }

    messages: Many[Message] = Field(min_length=1)
    system: Any = Field(default=None, description="Text, or a list of text blocks.")
    tools: Many[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older name of `output_config.format`.

    def translate(self, defaults: Mapping[str, Any] = {}) -> Translation:
        return self.as_chat(self._chat_parameters(), defaults).only_tokenizing()

    def _chat_parameters(self) -> dict[str, Any]:
        format, thinking = self.output_config.format or self.output_format, self.thinking
        parameters: dict[str, Any] = {
            "messages": as_chat(self.system, self.messages),
            "tools": self._chat_tools(),
            "tool_choice": self._chat_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": format and schema_format(format.json_schema),
            "reasoning_effort": self.output_config.effort,
        }
        if thinking and thinking.type == "disabled":
            parameters["reasoning_effort"] = "none"
        elif thinking:
            parameters |= {"reasoning": True, "reasoning_budget": thinking.budget_tokens}
        return parameters

    def _chat_tools(self) -> list[dict[str, Any]]:
        tools = []
        for index, tool in enumerate(self.tools):
            if tool.is_built_in:
                continue
            if tool.name is None or tool.input_schema is None:
                raise InvalidJob.about("tools", 'needs a "name" and an "input_schema"', index)
            tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        return tools

    def _chat_choice(self) -> str | dict[str, Any]:
        choice, built_in = self.tool_choice, [each.name for each in self.tools if each.is_built_in]
        if choice.type == "tool":
            if choice.name in built_in:
                raise unusable_tool(choice.name)
            return {"type": "function", "function": {"name": choice.name}}
        if choice.type == "any" and 0 < len(built_in) == len(self.tools):
            raise unusable_tool(built_in[0])
        return "required" if choice.type == "any" else choice.type


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stop_sequences: Stops = Field(default=[])
    stream: bool = False

    def translate(self, defaults: Mapping[str, Any] = {}) -> Translation:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences, "stream": self.stream}
        request = self.as_chat(self._chat_parameters() | own, defaults).including("stop_string")
        # A client that has not asked for thinking takes the first block for the answer.
        shown = self.thinking and self.thinking.display != "omitted"
        return request if shown else replace(request, thinking_keys=())
