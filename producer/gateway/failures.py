"""What an HTTP caller is told of each exception."""

import logging
import re
from collections.abc import Iterable

from starlette.exceptions import HTTPException

from tokenspool.schemas.errors import (
    ApiError,
    InvalidJob,
    JobConflict,
    JobFailed,
    LedgerError,
    QueueFull,
    QuotaExceeded,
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
        case QuotaExceeded():
            refusal = ApiError(str(error), "quota_exceeded")
            refusal.retry_after = error.retry_after
            return refusal
        case QueueFull():
            return ApiError(str(error), "queue_full")
        case LedgerError():
            log.error("%s", error)
        case RedisUnreachable() | SetupError():
            # The message has Redis's address, which is for the operator alone.
            log.warning("%s", error)
            return ApiError("Redis is unavailable", "redis_unavailable")
        case HTTPException(status_code=405):
            return ApiError("the route does not take this method", "method_not_allowed")
    return ApiError("the gateway failed; its log has the cause", "internal_error")


def no_route(path: str, routes: Iterable[str]) -> ApiError:
    """It blames the base URL only if the path is a route's, with a /v1 too few or too many."""

    def bare(path: str) -> str:
        return re.sub(r"^(/+v1)*/+", "/", path)

    meant = next((route for route in routes if bare(route) == bare(path)), None)
    advice = f"check the base URL, since there is {meant}" if meant else "/openapi.json lists them"
    return ApiError(f"{path:.200} is not one of this server's routes; {advice}", "route_not_found")
