"""Who may call: the API key, the token that opens one job's events, and other sites' pages."""

import hmac
from contextlib import suppress
from ipaddress import ip_address

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.gateway.transport import error_response
from tokenspool.schemas.errors import ApiError


def events_url(job_path: str, api_key: str | None) -> str:
    """An EventSource cannot send a header, and the key must not be in a URL. So we sign one."""
    path = f"{job_path}/events"
    return path if api_key is None else f"{path}?token={_token(path, api_key)}"


def _token(path: str, api_key: str) -> str:
    return hmac.new(api_key.encode(), path.encode(), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


class AuthMiddleware:
    """Stands before every route, so that a new one is closed until it is listed as open."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings, open_paths: set[str]) -> None:
        self._app, self._open_paths, self._origins = app, open_paths, settings.origins
        self._api_key, self._metrics_port = settings.api_key, settings.metrics_port
        self._hosts = {each.lower() for each in ("localhost", *settings.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes see the path still escaped, or a slash in a job's id would pick another route.
        scope["path"] = scope["raw_path"].decode()
        error = self._objection(Request(scope))
        await (error_response(error, scope) if error else self._app)(scope, receive, send)

    def _objection(self, http: Request) -> ApiError | None:
        if http.scope["server"][1] == self._metrics_port:
            if http.scope["path"] in ("/metrics", "/health"):
                return None
            return ApiError("this port has only /metrics and /health", "route_not_found")
        if http.scope["path"] in self._open_paths:
            return None
        if self._api_key is not None:
            if self._has_key(http, self._api_key):
                return None
            message = (
                "the API key is missing or wrong; send Authorization: Bearer <key>, or x-api-key"
            )
            return ApiError(message, "invalid_api_key")
        # Any page that the user opens can call loopback. It can read the answers too, if its owner
        # points the page's own name at this address.
        host = http.headers.get("host", "").lower()
        if not self._is_ours(host):
            message = f"with no API key, the host {host!r:.80} needs --allow-host"
            return ApiError(message, "forbidden_host")
        origin, site = http.headers.get("origin"), http.headers.get("sec-fetch-site")
        if site is None:  # An older browser, a page that is not secure, or no browser at all.
            foreign = origin is not None and origin.lower().partition("://")[2] != host
        else:
            foreign = site in ("cross-site", "same-site") and bool(origin or http.method != "GET")
        if foreign and not ("*" in self._origins or origin in self._origins):
            return ApiError("a page of another origin needs --allow-origin", "forbidden_origin")
        return None

    def _is_ours(self, host: str) -> bool:
        """DNS rebinding needs a name that its attacker owns: no IP address, and no localhost."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        with suppress(ValueError):
            return bool(ip_address(name))
        return name in self._hosts or name.endswith(".localhost")

    @staticmethod
    def _has_key(http: Request, api_key: str) -> bool:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(key.strip(), api_key):
            return True
        if _same(http.headers.get("x-api-key", ""), api_key):
            return True
        return _same(http.query_params.get("token", ""), _token(http.scope["path"], api_key))
