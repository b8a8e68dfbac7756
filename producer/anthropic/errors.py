"""Errors in Anthropic's shape. Their HTTP statuses are the same as on OpenAI's routes."""

from typing import Any

from tokenspool.producer.openai.errors import printable, status_of
from tokenspool.schemas.errors import InvalidJob

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: InvalidJob) -> dict[str, Any]:
    status, message = status_of(error), printable(str(error))
    if error.code == "prompt_too_long":  # In Anthropic's own words, since there is no code for it.
        message = f"prompt is too long: {message}"
    type = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    body: dict[str, Any] = {"type": type, "message": message}
    if error.field == "thread":  # At this code, the SDK's tool runner goes on without a thread.
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}
