"""/v1/responses: its request as a job."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenspool.producer.openai.dialect import Dialect, Options, schema_format
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.responses.items import Item, as_messages, read_items
from tokenspool.producer.openai.responses.tools import Tool, chat_choice, chat_tools, usable_tools
from tokenspool.producer.openai.scheduling import Metadata
from tokenspool.producer.vllm.fields import CONSTRAINING
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.job import CONSTRAINT_FIELDS, Alternatives, Count, Effort, Many
from tokenspool.schemas.tools import MAX_TOOLS

_LOGPROBS = "message.output_text.logprobs"


class Format(Options):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")

    def as_chat(self) -> dict[str, Any]:
        is_schema = self.type == "json_schema"
        return schema_format(self.json_schema) if is_schema else {"type": self.type}

    def repeated(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        schema = {"schema": self.json_schema or {}, "strict": True}  # It is always enforced.
        return self.model_dump(exclude={"json_schema"}) | schema


class Text(Options):
    format: Format | None = None


class Reasoning(Options):
    effort: Effort | None = None


class ResponsesRequest(Dialect):
    ignored = (
        *("user", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
        *("max_tool_calls", "client_metadata"),  # The first counts only calls of hosted tools.
    )
    instead: ClassVar = {
        "messages": 'use "input"',
        "max_tokens": 'use "max_output_tokens"',
        "response_format": 'use "text": {"format": ...}',
        "reasoning_effort": 'use "reasoning": {"effort": ...}',
        "logprobs": f'put "{_LOGPROBS}" in "include"',
        "n": "send a request for each sample",
        "conversation": 'use "previous_response_id"',
        "prompt": 'send its text as "instructions"',
        "context_management": 'shorten "input" yourself',
    }
    names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
        "json_schema": "text",
    }

    input: Any = Field(default=[], description="Text, or a list of items.")
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=1024)
    store: bool = True
    background: bool = False
    stream: bool = False
    max_output_tokens: Count | None = None
    tools: Many[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: str | Tool = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: Many[str] = Field(default=[])
    top_logprobs: Alternatives = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    service_tier: str | None = None
    metadata: Metadata = Field(default={})
    safety_identifier: str | None = None

    def translate(self, defaults: Mapping[str, Any] = {}, format: int = FORMAT) -> Translation:
        """For a line of a Batch, whose response is not stored and can follow none that is."""
        for name in "previous_response_id", "background":
            if getattr(self, name):
                raise InvalidJob.about(name, "is not for a line of a batch, which stands alone")
        self.store = False
        return self.translate_items(read_items(self.input), defaults, format)

    def translate_items(
        self, items: list[Item], defaults: Mapping[str, Any] = {}, format: int = FORMAT
    ) -> Translation:
        """`items` are the whole conversation: those of earlier responses, and then `input`."""
        self._refuse_conflicts()
        tools = usable_tools(self.tools)
        request = self.as_chat(self._chat_parameters(items, tools), defaults, format)
        if request.jobs[0].tools and not self.stream:  # To tell of a call that is cut off.
            request = request.including("tool_call_deltas")
        if self.background:
            request = request.including("timings")
        return replace(request, echo=self._echo(request, tools))

    def _refuse_conflicts(self) -> None:
        if self.background and not self.store:
            raise InvalidJob.about("background", 'needs "store" to be true')
        if self.truncation == "auto":
            instead = '"truncate_prompt_tokens" keeps the last tokens of the prompt'
            raise InvalidJob.about("truncation", f'can only be "disabled"; {instead}')

    @property
    def _format(self) -> Format:
        return (self.text and self.text.format) or Format(type="text")

    def _chat_parameters(self, items: list[Item], tools: list[Tool]) -> dict[str, Any]:
        messages = as_messages(items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise InvalidJob.about("input", "is required")
        # As in a chat, a constrained answer starts at once unless thinking is asked for.
        constraints = self.rest.keys() & {*CONSTRAINT_FIELDS, *CONSTRAINING}
        is_free = self._format.type == "text" and not constraints
        # If Redis loses a background job's start, the job must come out the same again.
        needs_seed = self.background and "seed" not in self.rest
        return {
            "messages": messages,
            "stream": self.stream,
            "max_tokens": self.max_output_tokens,
            "tools": chat_tools(tools),
            "tool_choice": chat_choice(self.tool_choice, self.tools, tools),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._format.as_chat(),
            "reasoning": True if self.reasoning or is_free else None,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
            "service_tier": self.service_tier,
            "seed": secrets.randbits(53) if needs_seed else None,
        }

    def _echo(self, request: Translation, tools: list[Tool]) -> dict[str, Any]:
        sampling = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}
        repeated = {
            *("model", "instructions", "previous_response_id", "store", "background", "metadata"),
            *("max_output_tokens", "parallel_tool_calls", "top_logprobs", "truncation"),
            "safety_identifier",
        }
        choice, cache_key = self.tool_choice, self.rest.get("prompt_cache_key")
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            choice = {"mode": "auto"} | choice
        return {
            **self.model_dump(include=repeated),
            **request.jobs[0].model_dump(include=sampling),
            "tools": tools,
            "tool_choice": choice,
            "max_tool_calls": None,
            "text": {"format": self._format.repeated()},
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "prompt_cache_key": cache_key if isinstance(cache_key, str) else None,
        }
