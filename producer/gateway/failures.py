"""What an HTTP caller is told of each exception."""

import logging

from starlette.exceptions import HTTPException

from tokenspool.schemas.errors import (
    ApiError,
    InvalidJob,
    JobConflict,
    JobFailed,
    LedgerError,
    QueueFull,
    RedisUnreachable,
    SetupError,
    UnknownJob,
)

log = logging.getLogger(__name__)


def as_api_error(error: Exception) -> InvalidJob:
    match error:
        case InvalidJob():
            return error
        case JobFailed() if error.result.error:
            return ApiError(error.result.error.message, error.code)
        case JobConflict():
            return ApiError(str(error), "job_conflict", "id")
        case UnknownJob():
            return ApiError(str(error), "job_not_found")
        case QueueFull():
            return ApiError(str(error), "queue_full")
        case LedgerError():
            log.error("%s", error)
        case RedisUnreachable() | SetupError():
            # The message has Redis's address, which is for the operator alone.
            log.warning("%s", error)
            return ApiError("Redis is unavailable", "redis_unavailable")
        case HTTPException(status_code=404):
            return ApiError("there is no such route; OpenAI's are under /v1", "route_not_found")
        case HTTPException(status_code=405):
            return ApiError("the route does not take this method", "method_not_allowed")
    return ApiError("the gateway failed; its log has the cause", "internal_error")
