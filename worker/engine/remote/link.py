"""Reaching a server: at the start, and again after each outage."""

import asyncio
import logging
import time
from typing import NamedTuple

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Capabilities
from tokenspool.worker.engine.remote.checks import check_streaming, check_tokenizer
from tokenspool.worker.engine.remote.http import Http
from tokenspool.worker.engine.remote.process import ServerProcess
from tokenspool.worker.engine.remote.server import (
    Description,
    Expected,
    Misdirected,
    Outage,
    Refused,
    Server,
    ServerLoading,
    Unreachable,
)

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
ANSWER_SECONDS = 10  # For a question that needs no model. `--step-timeout` is for those that do.


class Checked(NamedTuple):
    """A server that has our model, and has just generated a token."""

    description: Description
    capabilities: Capabilities
    tells_load: bool


class Link:
    def __init__(
        self,
        server: Server,
        http: Http,
        expected: Expected,
        process: ServerProcess | None,
        timeout: float,
    ) -> None:
        """`process` is the server's, if it is ours to start. `timeout` is `--step-timeout`."""
        self.server, self.timeout = server, timeout
        self._http, self._expected, self._process = http, expected, process

    def __str__(self) -> str:
        return "the server that we started" if self._process else f"the server at {self._http.url}"

    async def describe(self) -> Description:
        """Raises an `Outage`, or SetupError if it has another model."""
        seconds = min(self.timeout, ANSWER_SECONDS)
        try:
            return await asyncio.wait_for(self.server.describe(), seconds)
        except TimeoutError:
            raise Outage(f"has not answered in {seconds:g} s") from None
        except Refused as refusal:
            raise Outage(f"refuses to describe itself: {refusal!s:.200}") from None

    async def check(self, tokenizer: bool = True) -> Checked:
        """Have the server describe itself and generate a token. Raises as `describe` does."""
        description, server = await self.describe(), self.server
        try:
            async with asyncio.timeout(self.timeout):
                if tokenizer:
                    await check_tokenizer(server, self._expected)
                capabilities, load = await server.capabilities(), await server.load()
                await check_streaming(server, self._expected, "logprobs" not in capabilities.lacks)
        except TimeoutError:
            raise Outage(f"has not generated a token in {self.timeout:g} s") from None
        except Refused as refusal:
            raise Outage(f"refuses a test request: {refusal!s:.200}") from None
        return Checked(description, capabilities, load is not None)

    async def connect(self) -> Checked:
        """Start the server if it is ours, and wait for it. Raises SetupError to give up.

        A model may take an hour to download and load. So there is no time limit while our own
        process has yet to listen, or while a server says that it is loading.
        """
        if process := self._process:
            self._http.url = await asyncio.to_thread(process.start)
        deadline, told = time.monotonic() + self.timeout, bool(process)
        while True:
            try:
                return await self.check()
            except (SetupError, Misdirected) as error:
                raise SetupError(f"{self} {error}") from None
            except Outage as outage:
                if process and process.has_ended:
                    raise SetupError(f"{self} {process.last_words()}") from None
                starting = process and isinstance(outage, Unreachable)
                if starting or isinstance(outage, ServerLoading):
                    deadline = time.monotonic() + self.timeout
                elif time.monotonic() > deadline:
                    raise SetupError(f"{self} {outage}") from None
                if not told:
                    log.warning("%s %s; waiting for it", self, outage)
                    told = True
            await asyncio.sleep(RETRY_SECONDS)

    async def reconnect(self) -> Checked:
        """Wait out an outage. Raises SetupError only if our own process does not start again."""
        deadline, told = time.monotonic() + self.timeout, ""
        while True:
            if (process := self._process) and (process.has_ended or time.monotonic() > deadline):
                ending = process.last_words() if process.has_ended else "has not recovered"
                log.error("%s %s; starting another", self, ending)
                return await self.connect()
            try:
                return await self.check()
            except (SetupError, Misdirected) as error:
                if told != (told := str(error)):
                    log.error("%s %s; waiting for that to be mended", self, error)
            except Outage as outage:
                log.debug("%s %s", self, outage)
            await asyncio.sleep(RETRY_SECONDS)
