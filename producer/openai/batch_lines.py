"""Lines of an OpenAI Batch file, and the lines that answer them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenspool.producer.openai.endpoints import ENDPOINTS, Endpoint
from tokenspool.producer.openai.errors import error_body, status_of
from tokenspool.producer.openai.request import Translation
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.errors import ApiError, InvalidJob
from tokenspool.schemas.submission import OPTION_NAMES, SubmitOptions

_KEYS = ("custom_id", "method", "url", "body")


def is_batch_line(row: object) -> bool:
    """Two of the four keys are enough, so that a faulty line is still answered in its format."""
    return isinstance(row, dict) and sum(key in row for key in _KEYS) >= 2


def read_batch_line(
    row: Mapping[str, Any],
    model: str | None,
    defaults: Mapping[str, Any],
    options: SubmitOptions,
    format: int,
) -> Translation[Any]:
    """Raises `InvalidJob`. `model`, if given, replaces the one that the line names."""
    if row.get("custom_id") is None:
        raise InvalidJob('an OpenAI Batch line needs a "custom_id"', field="custom_id")
    if (method := row.get("method") or "POST") not in ("POST", "post"):
        raise InvalidJob.about("method", f"must be POST, got {method!r:.60}")
    endpoint = _endpoint(row.get("url"))
    if not isinstance(body := row.get("body"), dict):
        raise InvalidJob.about("body", "must be an object")
    for name in OPTION_NAMES:
        if body.get(name) is not None:
            raise InvalidJob.about(name, "is not for a batch, whose lines are all submitted alike")
    if model is not None:
        body = body | {"model": model}
    if body.get("stream") is True:  # A line is answered whole.
        body = body | {"stream": False}
    request: Translation[Any] = endpoint.request.read(body).translate(defaults, format)
    return replace(request, options={**request.options, "priority": "low", **options})


def _endpoint(url: object) -> Endpoint:
    for path, endpoint in ENDPOINTS.items():
        if url in (path, path.removeprefix("/v1")):
            return endpoint
    raise InvalidJob.about("url", f"must be {' or '.join(ENDPOINTS)}, got {url!r:.60}")


def answer_line(
    row: Mapping[str, Any], request: Translation[Any], results: Sequence[Result]
) -> dict[str, Any]:
    """`results` are in the order of `request.jobs`. If one of them failed, so does the line."""
    try:
        return _line(row, 200, _endpoint(row["url"]).response(request).body(results), None)
    except ApiError as error:
        return error_line(row, error)


def endings_in(body: Mapping[str, Any]) -> list[dict[str, Any]]:
    """How each job of an answered line ended, in a result's keys."""
    if "output" in body:
        texts = (each["content"][0]["text"] for each in body["output"] if each["type"] == "message")
        calls = [each for each in body["output"] if each["type"] == "function_call"]
        ending = {
            "finish_reason": "stop" if body["status"] == "completed" else "length",
            "text": "".join(texts),
            "tool_calls": [each for each in calls if each["status"] == "completed"],
        }
        return [ending]
    return [
        {
            "finish_reason": choice["finish_reason"],
            "text": choice.get("text") or choice.get("message", {}).get("content") or "",
            "tool_calls": choice.get("message", {}).get("tool_calls"),
        }
        for choice in body.get("choices", ())
    ]


def error_line(row: object, error: InvalidJob) -> dict[str, Any]:
    """Some readers look at the status and others at `error`, so both tell of the failure."""
    body = error_body(error)
    summary = {"code": error.code, "message": body["error"]["message"]}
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
