"""Who is calling: an API key, the token that opens one job's events, or nobody in particular."""

import hmac
from contextlib import suppress
from ipaddress import ip_address

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenspool.producer.gateway.access import Access
from tokenspool.producer.gateway.failures import as_api_error
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.gateway.transport import come_back_later, error_response
from tokenspool.schemas.errors import ApiError, RedisUnreachable, TokenspoolError
from tokenspool.schemas.tenants import SECRET_PREFIX, ApiKey, digest_of, key_id


def _same(given: str, expected: str | None) -> bool:
    return expected is not None and hmac.compare_digest(given.encode(), expected.encode())


class AuthMiddleware:
    """Stands before every route, so that a new one is closed until it is listed as open."""

    def __init__(
        self, app: ASGIApp, queue: QueueClient, settings: GatewaySettings, open_paths: set[str]
    ) -> None:
        self._app, self._queue, self._open_paths = app, queue, open_paths
        self._api_key, self._metrics_port = settings.api_key, settings.metrics_port
        self._origins = settings.origins
        self._hosts = {each.lower() for each in ("localhost", *settings.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes see the path still escaped, or a slash in a job's id would pick another route.
        scope["path"] = scope["raw_path"].decode()
        http, answer = Request(scope), self._app
        try:
            if access := await self._access(http):
                scope["access"] = access
        except TokenspoolError as error:
            answer = _refusal(http, error)
        await answer(scope, receive, send)

    async def _access(self, http: Request) -> Access | None:
        if http.scope["server"][1] == self._metrics_port:
            if http.scope["path"] in ("/metrics", "/health"):
                return Access()
            raise ApiError("this port has only /metrics and /health", "route_not_found")
        if http.scope["path"] in self._open_paths:
            return None
        if self._api_key is None and not await self._queue.needs_key():
            self._refuse_other_sites(http)
            return Access()
        if access := await self._by_key(http) or await self._by_token(http):
            return access
        message = "the API key is missing or wrong; send Authorization: Bearer <key>, or x-api-key"
        raise ApiError(message, "invalid_api_key")

    async def _by_key(self, http: Request) -> Access | None:
        """Redis is asked each time, so a key works, or stops working, at once."""
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        secrets = bearer.strip() * (scheme.lower() == "bearer"), http.headers.get("x-api-key", "")
        for secret in secrets:
            if _same(secret, self._api_key):
                return Access(signing_key=self._api_key)
            if secret.startswith(SECRET_PREFIX):
                key = await self._queue.tenants.key(key_id(digest := digest_of(secret)))
                if key and _same(digest, key.digest):
                    return await self._of(key)
        return None

    async def _by_token(self, http: Request) -> Access | None:
        """An EventSource cannot send a header, and the key must not be in a URL."""
        token, access = http.query_params.get("token", ""), Access(signing_key=self._api_key)
        if (id := token.rpartition(".")[0]) and (key := await self._queue.tenants.key(id)):
            access = await self._of(key)
        return access if _same(token, access.token(http.scope["path"])) else None

    async def _of(self, key: ApiKey) -> Access:
        limits = await self._queue.tenants.limits(key.tenant)
        return Access(key.tenant, key.admin, limits, key.id, signing_key=key.digest)

    def _refuse_other_sites(self, http: Request) -> None:
        """Any page that the user opens can call loopback. It can read the answers too, if its owner
        points the page's own name at this address."""
        host = http.headers.get("host", "").lower()
        if not self._is_ours(host):
            message = f"with no API key, the host {host!r:.80} needs --allow-host"
            raise ApiError(message, "forbidden_host")
        origin, site = http.headers.get("origin"), http.headers.get("sec-fetch-site")
        if site is None:  # An older browser, a page that is not secure, or no browser at all.
            foreign = origin is not None and origin.lower().partition("://")[2] != host
        else:
            foreign = site in ("cross-site", "same-site") and bool(origin or http.method != "GET")
        if foreign and not ("*" in self._origins or origin in self._origins):
            raise ApiError("a page of another origin needs --allow-origin", "forbidden_origin")

    def _is_ours(self, host: str) -> bool:
        """DNS rebinding needs a name that its attacker owns: no IP address, and no localhost."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        with suppress(ValueError):
            return bool(ip_address(name))
        return name in self._hosts or name.endswith(".localhost")


def _refusal(http: Request, error: TokenspoolError) -> Response:
    if isinstance(error, RedisUnreachable) and "last-event-id" in http.headers:
        return come_back_later()
    return error_response(as_api_error(error), http.scope)
