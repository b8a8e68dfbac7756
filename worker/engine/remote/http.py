"""JSON and server-sent events from one server. Whatever goes wrong becomes one of our errors."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

import aiohttp
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from tokenspool.schemas.errors import first_line
from tokenspool.worker.engine.remote.server import (
    Misdirected,
    Outage,
    Refused,
    ServerFailed,
    ServerFull,
    ServerLoading,
    Unreachable,
)

MAX_EVENT_BYTES = 16 * 2**20
# Both servers close a connection that is idle for 5 s, and a request sent just then is lost.
IDLE_SECONDS = 2


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    assert isinstance(info.context, int)
    if not 0 <= token < info.context:
        raise ValueError("not in the vocabulary")
    return token


TokenId = Annotated[int, AfterValidator(_in_vocabulary)]
Logprob = Annotated[float, Field(le=1e-3)]  # Rounding may leave one just over 0. NaN is refused.


class Answer(BaseModel):
    """The part of a server's JSON that we use. Whatever does not fit it is nonsense."""

    model_config = ConfigDict(strict=True)


class Tokens(Answer):
    """What both servers answer to /tokenize."""

    tokens: list[int]


class Problem(BaseModel):
    """How both servers report an error, under "error" in an answer or in an event."""

    code: int
    message: str = ""
    param: str | None = None


class _Failure(BaseModel):
    error: Problem


Parsed = TypeVar("Parsed", bound=Answer)


class Http:
    """Make it within the event loop that will use it."""

    def __init__(self, url: str, key: str | None, vocabulary: int, keep_alive: bool) -> None:
        self.url, self._vocabulary = url, vocabulary
        reuse: dict[str, Any] = {"force_close": True}
        if keep_alive:
            reuse = {"keepalive_timeout": IDLE_SECONDS}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **reuse),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(),  # The engine keeps the time, by the tokens that come.
        )

    async def close(self) -> None:
        await self._session.close()

    async def text(self, route: str) -> str:
        async with self._request(route, None) as response:
            return await response.text(errors="replace")

    async def json(
        self, route: str, kind: type[Parsed], body: Mapping[str, Any] | None = None
    ) -> Parsed:
        """A POST if there is a body, and otherwise a GET."""
        async with self._request(route, body) as response:
            return self._parse(route, kind, await response.read())

    async def events(
        self, route: str, kind: type[Parsed], body: Mapping[str, Any]
    ) -> AsyncGenerator[list[Parsed], None]:
        """Yield a list of events for each read. Closing this closes the connection."""
        async with self._request(route, body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > MAX_EVENT_BYTES:
                    raise ServerFailed(f"sent an endless line from {route}")
                events = [line[5:].strip() for line in lines if line.startswith(b"data:")]
                yield [self._parse(route, kind, each) for each in events if each != b"[DONE]"]

    @asynccontextmanager
    async def _request(
        self, route: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            # A redirect is not followed, since it would take the prompts to some other host.
            request = self._session.request(
                method, self.url + route, json=body, allow_redirects=False
            )
            async with request as response:
                if response.status != 200:
                    problem = _problem_in(await response.read()) or Problem(code=0)
                    raise _error(route, response.status, problem)
                yield response
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"cannot be reached ({first_line(error.os_error)})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFailed(f"broke off {route} ({type(error).__name__})") from None

    def _parse(self, route: str, kind: type[Parsed], data: bytes) -> Parsed:
        try:
            return kind.model_validate_json(data, context=self._vocabulary)
        except ValidationError as error:
            if problem := _problem_in(data):
                raise _error(route, problem.code, problem) from None
            where = error.errors()[0]["loc"][:1]
            what = f'an unusable "{where[0]}"' if where else "something that is no JSON object"
            raise ServerFailed(f"answered {route} with {what}") from None


def _problem_in(data: bytes) -> Problem | None:
    try:
        return _Failure.model_validate(json.loads(data.decode(errors="replace"))).error
    except (ValueError, RecursionError):
        return None


def _error(route: str, status: int, problem: Problem) -> Outage | Refused:
    answered = f"answered {route} with status {status}"
    if status in (400, 413, 422):
        return Refused(problem.message or f"it {answered}", problem.param)
    if status in (401, 403):
        return Misdirected(f"{answered}; set TOKENSPOOL_ENGINE_API_KEY to its key")
    if 300 <= status < 400 or status in (404, 405):
        return Misdirected(f"{answered}; check --engine and --engine-url")
    if status == 503 and "loading" in problem.message.lower():
        return ServerLoading("is loading its model")
    # llama.cpp's slots may share one KV cache. When that fills up, it fails them with a 500.
    if status in (429, 503) or problem.message.startswith("Context size has been exceeded"):
        return ServerFull(f"is full: it {answered}")
    if status in (408, 502, 504):  # From a proxy, which speaks of the server and not of the job.
        return Outage(answered)
    return ServerFailed(answered)
