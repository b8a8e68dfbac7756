"""Running the gateway: its socket, its loop and its way of stopping."""

import asyncio
import gc
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import uvicorn
from redis import Redis, RedisError

from tokenspool.producer.gateway.app import create_app
from tokenspool.producer.gateway.batches.feeder import Feeder
from tokenspool.producer.gateway.batches.settings import BatchSettings
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import RedisUnreachable, SetupError
from tokenspool.schemas.ledger import refuse_eviction
from tokenspool.schemas.ledger.address import sync_pool

GRACE_SECONDS = 5  # For requests under way at a SIGTERM. Docker kills after ten.


def bind(host: str, port: int) -> socket.socket:
    """The socket does not listen yet, so callers are refused until there is someone to answer."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host} port {port}: {error}") from None
    return bound


def _refuse_eviction(url: str) -> None:
    with Redis.from_pool(sync_pool(url, socket_timeout=5)) as redis, suppress(RedisError):
        refuse_eviction(redis)


async def run(
    bound: socket.socket,
    url: str,
    api_key: str | None,
    origins: Sequence[str],
    *,
    private: bool,
    hosts: Sequence[str] = (),
    batches: BatchSettings | None = None,
    defaults: Mapping[str, Any] = {},
    expected_models: Sequence[str] = (),
    for_metrics: socket.socket | None = None,
) -> None:
    """Serve until a signal comes or, if it is `private`, until Redis is gone."""
    async with (
        QueueClient(url, expected_models) as queue,
        Feeder(url, queue, batches or BatchSettings()) as feeder,
    ):
        try:
            await queue.models()
            await asyncio.to_thread(_refuse_eviction, url)
        except RedisUnreachable as error:
            tell(f"warning: {error}; requests get a 503 until it answers")
        sockets = [bound, for_metrics] if for_metrics else [bound]
        app = create_app(
            queue,
            api_key,
            origins,
            hosts=hosts,
            feeder=feeder,
            defaults=defaults,
            metrics_port=for_metrics.getsockname()[1] if for_metrics else None,
        )
        config = uvicorn.Config(
            app,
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
        host, port = bound.getsockname()[:2]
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
