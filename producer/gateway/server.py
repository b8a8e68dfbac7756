"""Running the gateway: its socket, its loop and its way of stopping."""

import asyncio
import gc
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address

import uvicorn
from redis import Redis, RedisError

from tokenspool.producer.gateway.app import create_app
from tokenspool.producer.gateway.batches.feeder import Feeder
from tokenspool.producer.gateway.batches.settings import BatchSettings
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.responses.background import Background
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import RedisUnreachable, SetupError
from tokenspool.schemas.ledger import refuse_eviction
from tokenspool.schemas.ledger.address import redact, sync_pool
from tokenspool.schemas.ledger.failures import describe
from tokenspool.schemas.ledger.keys import TENANTS

GRACE_SECONDS = 5  # For requests under way at a SIGTERM. Docker kills after ten.


@contextmanager
def bound_sockets(settings: GatewaySettings, url: str | None) -> Iterator[list[socket.socket]]:
    """The main one first. They do not listen yet, so callers are refused until we can answer."""
    host, ports = settings.host, [settings.port, *filter(None, [settings.metrics_port])]
    with ExitStack() as stack:
        sockets = [stack.enter_context(_bind(host, port)) for port in ports]
        if not (settings.api_key or _may_be_keyless(sockets[0], settings) or _has_keys(url)):
            raise SetupError(
                f"anyone who can reach {host} could run and read jobs; set TOKENSPOOL_API_KEY, make"
                " a key with `tokenspool keys add`, or give --no-auth if something else keeps"
                " them out"
            )
        yield sockets


def _may_be_keyless(bound: socket.socket, settings: GatewaySettings) -> bool:
    return settings.no_auth or ip_address(bound.getsockname()[0]).is_loopback


def _has_keys(url: str | None) -> bool:
    if url is None:
        return False
    with Redis.from_pool(sync_pool(url, socket_timeout=5)) as redis:
        try:
            return bool(redis.exists(TENANTS))
        except RedisError as error:
            cause = f"{redact(url)} cannot tell whether it has keys: {describe(error)}"
            raise SetupError(f"there is no TOKENSPOOL_API_KEY or --no-auth, and {cause}") from None


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, proto, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, proto)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host} port {port}: {error}") from None
    return bound


def _refuse_eviction(url: str) -> None:
    with Redis.from_pool(sync_pool(url, socket_timeout=5)) as redis, suppress(RedisError):
        refuse_eviction(redis)


async def run(
    sockets: list[socket.socket],
    url: str,
    settings: GatewaySettings,
    batches: BatchSettings,
    *,
    private: bool,
) -> None:
    """Serve until a signal comes or, if it is `private`, until Redis is gone."""
    keyless = _may_be_keyless(sockets[0], settings)
    async with (
        QueueClient(url, settings.expect_model, may_be_keyless=keyless) as queue,
        Feeder(url, queue, batches) as feeder,
        Background(url, queue, settings) as background,
    ):
        try:
            await queue.models()
            await queue.needs_key()
            await asyncio.to_thread(_refuse_eviction, url)
        except RedisUnreachable as error:
            tell(f"warning: {error}; requests get a 503 until it answers")
        config = uvicorn.Config(
            create_app(queue, feeder, background, settings),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            # Longer than clients keep an idle connection, or we might close one as it is reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        gc.freeze()  # Or each large request would have the collector walk all that was imported.
        # Uvicorn raises the signal again when it has stopped, and we still have to clean up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        for each in sockets:
            each.listen(config.backlog)
        host, port = sockets[0].getsockname()[:2]
        tell(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        serving = asyncio.create_task(server.serve(sockets))
        try:
            while not (await asyncio.wait([serving], timeout=1))[0]:
                await queue.tick()
                if private:
                    await queue.models()
        except RedisUnreachable:
            server.should_exit = True
            raise
        finally:
            await serving
            # Requests that were cut off are still cancelling their jobs.
            await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
