"""Who may call: the API key, the token that opens one job's events, and other sites' pages."""

import hmac
from collections.abc import Collection

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenspool.producer.gateway.page_routes import PAGE_FILES
from tokenspool.producer.gateway.transport import error_response
from tokenspool.schemas.errors import ApiError

_OPEN_PATHS = {*PAGE_FILES, "/health"}


def events_url(job_path: str, api_key: str | None) -> str:
    """An EventSource cannot send a header, and the key must not be in a URL. So we sign one."""
    path = f"{job_path}/events"
    return path if api_key is None else f"{path}?token={_token(path, api_key)}"


def _token(path: str, api_key: str) -> str:
    return hmac.new(api_key.encode(), path.encode(), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


class Guard:
    """Stands before every route, so that a new one is closed until it is listed as open."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app = app
        self._api_key = api_key
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes see the path still escaped, or a slash in a job's id would pick another route.
        scope["path"] = scope["raw_path"].decode()
        error = self._objection(Request(scope))
        await (error_response(error) if error else self._app)(scope, receive, send)

    def _objection(self, http: Request) -> ApiError | None:
        if http.scope["path"] in _OPEN_PATHS:
            return None
        if self._api_key is not None:
            if self._has_key(http, self._api_key):
                return None
            message = "the API key is missing or wrong; send it as Authorization: Bearer <key>"
            return ApiError(message, "invalid_api_key")
        # Any page that the user opens can post to loopback, even if it cannot read the answer.
        foreign = http.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        allowed = "*" in self._origins or http.headers.get("origin") in self._origins
        if http.method != "GET" and foreign and not allowed:
            return ApiError("a page of another origin needs --allow-origin", "forbidden_origin")
        return None

    @staticmethod
    def _has_key(http: Request, api_key: str) -> bool:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(key.strip(), api_key):
            return True
        return _same(http.query_params.get("token", ""), _token(http.scope["path"], api_key))
