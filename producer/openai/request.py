"""The body of a completion or chat request, as the jobs that answer it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenspool.producer.client.samples import samples
from tokenspool.producer.openai.agents import extras_for, take_agent_fields
from tokenspool.producer.openai.answer_size import check_answer_size
from tokenspool.producer.openai.errors import refusal
from tokenspool.producer.openai.scheduling import Scheduling, take_scheduling
from tokenspool.schemas.bounds import MAX_ALTERNATIVES
from tokenspool.schemas.codec import encode_job
from tokenspool.schemas.errors import ApiError, InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import (
    CONSTRAINT_FIELDS,
    Job,
    over_defaults,
    parse_large_job,
)

MAX_CHOICES = 1024
MAX_REQUEST_BYTES = 32 * 2**20  # Of all its jobs, each of which repeats what the choices share.
COMPLETION_TOKENS = 16  # OpenAI's default for `max_tokens` on completions.

# These mean the same in a request as in a job: OpenAI's own, then our extras.
_JOB_FIELDS = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("include_stop_str_in_output", "time_limit", "json_schema", "regex", "grammar"),
    *("logprobs_mode", "chat_template_kwargs", "add_special_tokens", "skip_special_tokens"),
    "cache_salt",
)
# No value of these changes the answer.
_IGNORED = (
    *("user", "safety_identifier", "metadata", "store", "prediction"),
    *("prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"),
)
# These we do not honour, so they pass only with a value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning": (False,),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "echo": (False,),
    "top_logprobs": (0,),
    # vLLM's, which tools that were written for it may send with every request.
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (False,),
}


@dataclass(frozen=True, slots=True)
class ApiRequest:
    chat: bool
    model: str
    jobs: list[Job]  # One per choice: each prompt's `n` samples stand together.
    n: int
    stream: bool
    include_usage: bool
    scheduling: Scheduling


def read_request(
    body: object, *, chat: bool, defaults: Mapping[str, Any] = {}, format: int = FORMAT
) -> ApiRequest:
    """Translate `body`, or raise `ApiError`. `defaults` are job fields that it may override."""
    # Each step takes the parameters that it honours out of `rest`.
    model, rest = split_model(body)
    n = _take_count(rest, "n", 1, MAX_CHOICES) or 1
    stream = _take_flag(rest, "stream")
    include_usage = _take_include_usage(rest)
    scheduling = take_scheduling(rest)

    usable = {name: defaults[name] for name in defaults if name in _JOB_FIELDS}
    prompts = [{"messages": _take_messages(rest)}] if chat else _take_prompts(rest)
    fields = over_defaults(_take_sampling(rest), usable)
    # A constraint ends the output by itself, and half of one is of no use.
    if not chat and (format == FIRST_FORMAT or not fields.keys() & CONSTRAINT_FIELDS):
        fields.setdefault("max_tokens", COMPLETION_TOKENS)
    fields |= _take_chat_outputs(rest) if chat else _take_completion_outputs(rest)
    if chat:
        fields |= take_agent_fields(rest, defaults)
    _refuse_unhonoured(rest, n)
    jobs = _jobs(fields, prompts, n, format)
    return ApiRequest(chat, model, jobs, n, stream, include_usage, scheduling)


def split_model(body: object) -> tuple[str, dict[str, Any]]:
    """The model that a request's body names, and its other parameters that are not null."""
    if not isinstance(body, dict):
        raise ApiError("the request's body must be a JSON object")
    rest = {name: value for name, value in body.items() if value is not None}
    model = rest.pop("model", None)
    if not (isinstance(model, str) and model and model.isprintable()):
        raise refusal('"model" must name a model')
    return model, rest


def _jobs(fields: dict[str, Any], prompts: list[dict[str, Any]], n: int, format: int) -> list[Job]:
    if (choices := len(prompts) * n) > MAX_CHOICES:
        raise refusal(f'"prompt" and "n" make {choices:,} choices; the limit is {MAX_CHOICES:,}')
    jobs: list[Job] = []
    size = 0
    for prompt in prompts:
        try:
            job = parse_large_job(fields | prompt)
            if extras := extras_for(job, format):
                job = job.model_copy(update={"include": [*job.include, *extras]})
            size += len(encode_job(job)) * n
        except InvalidJob as error:
            message = str(error).replace('"prompt_token_ids"', '"prompt"')
            raise refusal(message.replace("messages[", '"messages"[')) from None
        if size > MAX_REQUEST_BYTES:
            message = f"one job per choice makes more than {MAX_REQUEST_BYTES:,} bytes in all"
            raise ApiError(message, "body_too_large")
        jobs += samples(job, n)
    check_answer_size(jobs[::n], n)
    return jobs


def _take_flag(rest: dict[str, Any], name: str) -> bool:
    value = rest.pop(name, False)
    if not isinstance(value, bool):
        raise refusal(f'"{name}" must be true or false, got {value!r:.60}')
    return value


def _take_count(rest: dict[str, Any], name: str, least: int, most: int) -> int | None:
    value = rest.pop(name, None)
    if value is None:
        return None
    if type(value) not in (int, float) or not least <= value <= most or value % 1:
        raise refusal(f'"{name}" must be an integer from {least} to {most}, got {value!r:.60}')
    return int(value)


def _take_include_usage(rest: dict[str, Any]) -> bool:
    options = rest.pop("stream_options", {})
    if not isinstance(options, dict):
        raise refusal('"stream_options" must be an object')
    options = {name: value for name, value in options.items() if value is not None}
    include_usage = _take_flag(options, "include_usage")
    for name, value in options.items():
        if value is not False and name != "include_obfuscation":
            raise refusal(f'"stream_options" has "{name:.64}", which is not supported')
    return include_usage


def _take_sampling(rest: dict[str, Any]) -> dict[str, Any]:
    fields = {name: rest.pop(name) for name in _JOB_FIELDS if name in rest}
    # This is the newer name, so it wins where a tool sends both.
    if (limit := _take_count(rest, "max_completion_tokens", 0, 2**31 - 1)) is not None:
        fields["max_tokens"] = limit
    if fields.get("top_p") == 0 and fields["top_p"] is not False:  # Only the likeliest is left.
        fields |= {"top_p": 1, "temperature": 0}
    if (schema := _take_schema(rest)) is not None:
        if fields.keys() & CONSTRAINT_FIELDS:
            raise refusal('"response_format" cannot go with "json_schema", "regex" or "grammar"')
        fields["json_schema"] = schema
    return fields


def _take_schema(rest: dict[str, Any]) -> dict[str, Any] | None:
    match rest.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "json_schema": dict(named)} if named.get("schema") is None:
            return {}  # Any JSON.
    raise refusal(
        '"response_format" must be of the type text, json_object, or json_schema with an object'
        " as its json_schema.schema"
    )


def _take_chat_outputs(rest: dict[str, Any]) -> dict[str, Any]:
    alternatives = _take_count(rest, "top_logprobs", 0, MAX_ALTERNATIVES)
    if _take_flag(rest, "logprobs"):
        return {"logprobs": True, "top_logprobs": alternatives, "include": ["pieces"]}
    if alternatives:
        raise refusal('"top_logprobs" needs "logprobs" to be true')
    return {}


def _take_completion_outputs(rest: dict[str, Any]) -> dict[str, Any]:
    echo = _take_flag(rest, "echo")
    if rest.get("logprobs") is False:
        del rest["logprobs"]
    alternatives = _take_count(rest, "logprobs", 0, MAX_ALTERNATIVES)
    fields: dict[str, Any] = {"echo": echo, "include": []}
    if alternatives is not None:
        for side in ("", "prompt_") if echo else ("",):
            fields |= {f"{side}logprobs": True, f"{side}top_logprobs": alternatives}
            fields["include"] += [f"{side}token_ids", f"{side}pieces"]
    return fields


def _take_prompts(rest: dict[str, Any]) -> list[dict[str, Any]]:
    prompt = rest.pop("prompt", None)
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_list else [prompt]
    if len(prompts) > MAX_CHOICES:
        raise refusal(f'"prompt" makes {len(prompts):,} choices; the limit is {MAX_CHOICES:,}')
    if not all(isinstance(each, str | list) and each for each in prompts):
        raise refusal('"prompt" must be text, token ids or a list of either, and none of it empty')
    return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in prompts]


def _take_messages(rest: dict[str, Any]) -> list[dict[str, Any]]:
    messages = rest.pop("messages", None)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise refusal('"messages" must be a list of objects')
    _take_rendering(rest, continuing=bool(messages) and messages[-1].get("role") == "assistant")
    return [_plain_message(message, index) for index, message in enumerate(messages)]


def _take_rendering(rest: dict[str, Any], continuing: bool) -> None:
    """vLLM's switches for how messages become a prompt pass if they ask for what we do."""
    ours = {
        "continue_final_message": continuing,
        "add_generation_prompt": not continuing,
        "add_special_tokens": False,
    }
    for name, value in ours.items():
        if name in rest and _take_flag(rest, name) != value:
            raise refusal(
                f'"{name}" can only be {str(value).lower()} here: the chat template writes the'
                " special tokens, a final assistant message is continued, and any other is answered"
            )


def _plain_message(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Chat templates know neither content parts nor OpenAI's newer name for `system`."""
    plain = {key: value for key, value in message.items() if value is not None}
    if "role" not in plain:
        raise refusal(f'"messages"[{index}] needs a "role"')
    if plain["role"] == "developer":
        plain["role"] = "system"
    if isinstance(parts := plain.get("content"), list):
        texts = [_part_text(part, index) for part in parts]
        plain["content"] = "\n".join(text for is_thought, text in texts if not is_thought)
        if thoughts := [text for is_thought, text in texts if is_thought]:
            plain.setdefault("reasoning_content", "\n".join(thoughts))
    if "content" not in plain and "tool_calls" not in plain and "refusal" in plain:
        plain["content"] = plain.pop("refusal")
    return plain


def _part_text(part: object, index: int) -> tuple[bool, str]:
    """Whether the part is thinking, and its text."""
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return False, text
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return True, text
        case {"type": "thinking", "thinking": list(parts)} if all(
            isinstance(each, dict) and isinstance(each.get("text"), str) for each in parts
        ):  # As Mistral's API writes it.
            return True, "".join(each["text"] for each in parts)
        case {"type": str(kind)} if kind not in ("text", "refusal", "thinking"):
            raise refusal(f'"messages"[{index}] has a part of type {kind:.64}; only text is read')
    raise refusal(f'"messages"[{index}] has a part without its type or its text')


def _refuse_unhonoured(rest: dict[str, Any], n: int) -> None:
    idle = _IDLE_VALUES | {"best_of": (1, n)}
    for name, value in rest.items():
        if name not in _IGNORED and value not in idle.get(name, ()):
            raise ApiError(f'the parameter "{name:.64}" is not supported here', param=name[:64])
