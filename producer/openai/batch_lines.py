"""Lines of an OpenAI Batch file, and the lines that answer them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenspool.producer.openai.errors import error_body, refusal, status_of
from tokenspool.producer.openai.request import ApiRequest, read_request
from tokenspool.producer.openai.response import Response
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.errors import ApiError

_KEYS = ("custom_id", "method", "url", "body")
_CHAT_URLS = ("/v1/chat/completions", "/chat/completions")
_COMPLETION_URLS = ("/v1/completions", "/completions")


def is_batch_line(row: object) -> bool:
    """Two of the four keys are enough, so that a faulty line is still answered in its format."""
    return isinstance(row, dict) and sum(key in row for key in _KEYS) >= 2


def read_batch_line(
    row: Mapping[str, Any], model: str | None, defaults: Mapping[str, Any], format: int
) -> ApiRequest:
    """Translate `row`, or raise `ApiError`. `model`, if given, replaces the one that it names."""
    if row.get("custom_id") is None:
        raise refusal('an OpenAI Batch line needs a "custom_id"')
    if (method := row.get("method") or "POST") not in ("POST", "post"):
        raise refusal(f'"method" must be POST, got {method!r:.60}')
    if (url := row.get("url")) not in _CHAT_URLS + _COMPLETION_URLS:
        raise refusal(f'"url" must be {_CHAT_URLS[0]} or {_COMPLETION_URLS[0]}, got {url!r:.60}')
    if not isinstance(body := row.get("body"), dict):
        raise refusal('"body" must be an object')
    for name in ("priority", "expires", "group"):
        if body.get(name) is not None:
            raise refusal(f'"{name}" is not for a batch, whose lines all run as one low group')
    if model is not None:
        body = body | {"model": model}
    request = read_request(body, chat=url in _CHAT_URLS, defaults=defaults, format=format)
    return replace(request, scheduling=replace(request.scheduling, priority="low"))


def answer_line(
    row: Mapping[str, Any], request: ApiRequest, results: Sequence[Result]
) -> dict[str, Any]:
    """`results` are in the order of `request.jobs`. If one of them failed, so does the line."""
    try:
        return _line(row, 200, Response(request).body(results), None)
    except ApiError as error:
        return error_line(row, error.code, str(error))


def error_line(row: object, code: str, message: str) -> dict[str, Any]:
    """Some readers look at the status and others at `error`, so both tell of the failure."""
    error = refusal(message, code)
    body = error_body(error)
    summary = {"code": code, "message": body["error"]["message"]}
    return _line(row, status_of(error), body, summary)


def _line(
    row: object, status: int, body: dict[str, Any], error: dict[str, str] | None
) -> dict[str, Any]:
    token = uuid.uuid4().hex
    return {
        "id": f"batch_req_{token}",
        "custom_id": row.get("custom_id") if isinstance(row, dict) else None,
        "response": {"status_code": status, "request_id": f"req_{token}", "body": body},
        "error": error,
    }
