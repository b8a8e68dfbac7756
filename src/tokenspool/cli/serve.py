"""`tokenspool serve`."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from tokenspool.cli.flags import settings_flags
from tokenspool.cli.options import ModelOption, RedisOption
from tokenspool.producer.gateway.batches.settings import BatchSettings
from tokenspool.producer.gateway.settings import GatewaySettings
from tokenspool.producer.local.data_folder import data_folder
from tokenspool.producer.local.stack import private_stack
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings


@settings_flags("engine", EngineSettings)
@settings_flags("batches", BatchSettings)
@settings_flags("settings", GatewaySettings)
def serve(
    settings: GatewaySettings,
    engine: EngineSettings,
    batches: BatchSettings,
    model: ModelOption = None,
    redis: RedisOption = None,
) -> None:
    """Serve OpenAI's and Anthropic's routes, and our own. Each request names its model."""
    # Typer takes an empty variable for none, but this one may be a secret gone missing.
    if settings.api_key is None and os.environ.get("TOKENSPOOL_API_KEY") == "":
        raise SetupError("TOKENSPOOL_API_KEY is empty; set it, or unset it")
    if redis is not None:
        stack: AbstractContextManager[str] = nullcontext(redis)
    elif model is not None:
        stack = _kept_stack(model, engine, settings.data_dir)
    else:
        raise SetupError("give --model to start a private worker, or --redis to use running ones")
    try:
        from tokenspool.producer.gateway import server
    except ModuleNotFoundError as error:
        raise SetupError(f'serve needs {error.name}: install the "gateway" extra') from None

    # Bound first: a port that is taken should not cost the wait for a model.
    with server.bound_sockets(settings, redis) as sockets, stack as url:
        asyncio.run(server.run(sockets, url, settings, batches, private=redis is None))


@contextmanager
def _kept_stack(model: str, engine: EngineSettings, data_dir: Path | None) -> Iterator[str]:
    """A private stack whose Redis has its data again after a restart."""
    with data_folder(model, data_dir) as folder, private_stack(model, engine, folder) as url:
        tell(f"keeping files, batches and jobs in {folder}")
        yield url
