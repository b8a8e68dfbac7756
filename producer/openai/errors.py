"""Errors in OpenAI's shape, and the HTTP status of each."""

from typing import Any

from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import ApiError, InvalidJob

# Any other code is our own fault, and gets a 500.
_STATUSES = {
    "invalid_job": 400,
    "prompt_too_long": 400,
    "unsupported": 400,
    "invalid_json_line": 400,
    "duplicate_custom_id": 400,
    "previous_response_not_found": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "forbidden_host": 403,
    "forbidden_origin": 403,
    "batch_not_found": 404,
    "file_not_found": 404,
    "job_not_found": 404,
    "model_not_found": 404,
    "item_not_found": 404,
    "response_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "batch_expired": 408,
    "batch_ended": 409,
    "job_conflict": 409,
    "job_not_failed": 409,
    "output_changed": 409,
    "body_too_large": 413,
    "storage_full": 413,
    "invalid_output": 422,
    "queue_full": 429,
    "quota_exceeded": 429,
    # Not 409 or 5xx, which OpenAI's clients would answer by sending the request again.
    "cancelled": 499,
    "batch_cancelled": 499,
    "expired": 503,
    "gateway_stopping": 503,
    "job_lost": 503,
    "model_loading": 503,
    "redis_unavailable": 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def status_of(error: InvalidJob) -> int:
    return _STATUSES.get(error.code, 500)


def error_body(error: InvalidJob) -> dict[str, Any]:
    status = status_of(error)
    return {
        "error": {
            # The message may quote a lone surrogate, which no UTF-8 output could hold.
            "message": printable(str(error)),
            "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
            "param": error.field and printable(error.field),
            # Tools shorten a conversation when they see OpenAI's name for this.
            "code": "context_length_exceeded" if error.code == "prompt_too_long" else error.code,
        }
    }


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def raise_if_failed(output: Chunk | Result) -> None:
    if output.error is not None:
        raise ApiError(output.error.message, output.error.code)
    if output.finish_reason == "cancelled":
        raise ApiError("the job was cancelled", "cancelled")
