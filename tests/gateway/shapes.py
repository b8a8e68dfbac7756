"""Calls through the `openai` package, whose every answer is checked against its types.

The package itself builds its objects without validating them.
"""

import copy

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.shared import ErrorObject
from pydantic import BaseModel

from support.gateway import strict_json


def check(shape, body):
    """Valid, and with no key that OpenAI does not have."""
    assert not unknown_keys(shape.model_validate(body, strict=True))
    return body


def counts(body):
    """Its `usage`, less what depends on the prefix cache."""
    return {name: n for name, n in body["usage"].items() if name != "prompt_tokens_details"}


def unknown_keys(value):
    """`model_validate` can refuse them itself only from pydantic 2.12, and we allow 2.11."""
    if isinstance(value, BaseModel):
        return [*value.model_extra, *unknown_keys(list(vars(value).values()))]
    return [key for item in value for key in unknown_keys(item)] if isinstance(value, list) else []


def check_completion(body, streamed=False):
    """OpenAI sends null in two places where `Completion` has no room for it, and so do we."""
    filled = copy.deepcopy(body)
    for choice in filled["choices"]:
        if streamed and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        if (logprobs := choice["logprobs"]) and logprobs["token_logprobs"][:1] == [None]:
            assert logprobs["top_logprobs"][0] is None
            logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0.0, {}
    check(Completion, filled)
    return body


def check_error(response):
    return check(ErrorObject, strict_json(response.text)["error"])


def complete(gateway, model, **parameters):
    raw = gateway.openai.completions.with_raw_response.create(model=model, **parameters)
    return check_completion(strict_json(raw.text))


def chat(gateway, model, **parameters):
    raw = gateway.openai.chat.completions.with_raw_response.create(model=model, **parameters)
    return check(ChatCompletion, strict_json(raw.text))


def stream_completion(gateway, model, **parameters):
    stream = gateway.openai.completions.create(model=model, stream=True, **parameters)
    return [check_completion(event.to_dict(warnings=False), streamed=True) for event in stream]


def stream_chat(gateway, model, **parameters):
    stream = gateway.openai.chat.completions.create(model=model, stream=True, **parameters)
    return [check(ChatCompletionChunk, event.to_dict()) for event in stream]


def joined(events, index=0):
    """One choice's text, logprob arrays and finish reason, as a client would gather them."""
    text, logprobs, endings = "", {}, []
    for choice in (each for event in events for each in event["choices"]):
        if choice["index"] == index:
            text += choice["delta"].get("content", "") if "delta" in choice else choice["text"]
            for key, entries in (choice["logprobs"] or {}).items():
                logprobs[key] = entries if entries is None else logprobs.get(key, []) + entries
            endings.append(choice["finish_reason"])
    assert not any(endings[:-1])
    return text, logprobs or None, endings[-1]
