"""/v1/chat/completions: its request as jobs, and their output as its answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenspool.producer.openai.agents import take_agent_fields
from tokenspool.producer.openai.logprobs import chat_logprobs
from tokenspool.producer.openai.request import Request, Translation
from tokenspool.producer.openai.response import Response
from tokenspool.schemas.chunk import Chunk, Result, ToolCallDelta
from tokenspool.schemas.content import text_part
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.job import Alternatives


class ChatRequest(Request):
    messages: Any = None  # `Job` checks them, without copying a wrong one of megabytes.
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    # vLLM's switches for how messages become a prompt. They pass if they ask for what we do.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    include_reasoning: bool | None = None  # vLLM's too.

    def translate(self, defaults: Mapping[str, Any] = {}, format: int = FORMAT) -> Translation:
        keys: tuple[str, ...] = () if self.include_reasoning is False else ("reasoning_content",)
        if self.include_reasoning:  # Whoever sends this reads the thinking under vLLM's name.
            keys, defaults = (*keys, "reasoning"), {**defaults, "reasoning": True}
        request = replace(super().translate(defaults, format), thinking_keys=keys)
        streams_calls = self.stream and request.jobs[0].tools
        return request.including("tool_call_deltas") if streams_calls else request

    def prompts(self) -> list[dict[str, Any]]:
        messages = self.messages
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise InvalidJob.about("messages", "must be a list of objects")
        continuing = bool(messages) and messages[-1].get("role") == "assistant"
        for name, ours in (
            ("continue_final_message", continuing),
            ("add_generation_prompt", not continuing),
            ("add_special_tokens", False),
        ):
            if getattr(self, name) not in (None, ours):
                raise InvalidJob.about(
                    name,
                    f"can only be {str(ours).lower()} here: the chat template writes the special"
                    " tokens, a final assistant message is continued, and any other is answered",
                )
        return [{"messages": [_plain_message(each, index) for index, each in enumerate(messages)]}]

    def own_fields(
        self, sampling: dict[str, Any], defaults: Mapping[str, Any], format: int
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.logprobs:
            fields = {"logprobs": True, "top_logprobs": self.top_logprobs, "include": ["pieces"]}
        elif self.top_logprobs:
            raise InvalidJob.about("top_logprobs", 'needs "logprobs" to be true')
        return fields | take_agent_fields(self.rest, defaults)


class ChatResponse(Response):
    id_prefix, body_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        return super().body(results) | self._request.reports.of_prompt(results[0])

    def events(self, index: int, chunk: Chunk) -> Iterator[dict[str, Any]]:
        if index not in self._lengths and not (chunk.error or chunk.finish_reason == "cancelled"):
            self._note_opening(index, chunk)
            delta = {"role": "assistant", "content": ""}
            opening = {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}
            yield self._event(opening) | self._request.reports.of_prompt(chunk)
        yield from super().events(index, chunk)

    def _content(self, index: int, output: Chunk | Result) -> dict[str, Any]:
        job = self._request.jobs[index]
        content: dict[str, Any] = {"logprobs": chat_logprobs(output, job) if job.logprobs else None}
        thinking = dict.fromkeys(
            self._request.thinking_keys if output.reasoning else (), output.reasoning
        )
        if isinstance(output, Chunk):
            return content | {"delta": _delta(output, thinking)}
        return content | {"message": _message(output) | thinking}

    def _envelope(self, object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return super()._envelope(object, choices) | {"service_tier": self._request.service_tier}


def _plain_message(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Chat templates know neither thinking as a part, nor OpenAI's newer name for `system`."""
    plain = {key: value for key, value in message.items() if value is not None}
    if "role" not in plain:
        raise InvalidJob.about("messages", 'needs a "role"', index)
    if plain["role"] == "developer":
        plain["role"] = "system"
    if isinstance(parts := plain.get("content"), list):
        read = [_thought_or_part(part) for part in parts]
        plain["content"] = [each for each in read if not isinstance(each, str)]
        if thoughts := [each for each in read if isinstance(each, str)]:
            plain.setdefault("reasoning_content", "\n".join(thoughts))
    if "content" not in plain and "tool_calls" not in plain and "refusal" in plain:
        plain["content"] = plain.pop("refusal")
    return plain


def _thought_or_part(part: object) -> str | dict[str, Any]:
    """The text of a part that is thinking. Any other is for `Job` to check."""
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return text
        case {"type": "thinking", "thinking": list(parts)} if all(
            isinstance(each, dict) and isinstance(each.get("text"), str) for each in parts
        ):  # As Mistral's API writes it.
            return "".join(each["text"] for each in parts)
    return part if isinstance(part, dict) else {}


def _message(result: Result) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.text, "refusal": None}
    if result.tool_calls:
        message["content"] = result.text or None
        message["tool_calls"] = [call.as_openai() for call in result.tool_calls]
    return message


def _delta(chunk: Chunk, thinking: dict[str, Any]) -> dict[str, Any]:
    delta = dict(thinking)
    if chunk.tool_call_deltas:
        delta["tool_calls"] = _call_deltas(chunk.tool_call_deltas)
    if chunk.text or (chunk.pieces and not delta):
        delta["content"] = chunk.text
    return delta


def _call_deltas(deltas: list[ToolCallDelta]) -> list[dict[str, Any]]:
    """One entry for each call, since not every client can take two of the same in one event."""
    calls: dict[int, dict[str, Any]] = {}
    for each in deltas:
        call = calls.setdefault(each.index, {"index": each.index, "function": {"arguments": ""}})
        if each.id:
            call |= {"id": each.id, "type": "function"}
            call["function"]["name"] = each.name
        call["function"]["arguments"] += each.arguments
    return [*calls.values()]
