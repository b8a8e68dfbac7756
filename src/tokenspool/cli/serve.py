"""`tokenspool serve`."""

import asyncio
import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tokenspool.cli.flags import settings_flags
from tokenspool.cli.options import ModelOption, RedisOption
from tokenspool.producer.gateway.batches.settings import BatchSettings
from tokenspool.producer.local.data_folder import data_folder
from tokenspool.producer.local.stack import private_stack
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.schemas.submission import is_name

HostOption = Annotated[str, typer.Option(envvar="TOKENSPOOL_HOST", help="The address to bind.")]
PortOption = Annotated[
    int, typer.Option(envvar="TOKENSPOOL_PORT", min=0, max=65535, help="0 picks a free one.")
]
MetricsPortOption = Annotated[
    int | None,
    typer.Option(
        envvar="TOKENSPOOL_GATEWAY_METRICS_PORT",
        min=1,
        max=65535,
        help="Serve /metrics on this port too, with no key.",
    ),
]
DataOption = Annotated[
    Path | None,
    typer.Option(
        envvar="TOKENSPOOL_DATA_DIR",
        help="Where a private Redis keeps files, batches and jobs. By default, under "
        "~/.local/share/tokenspool.",
    ),
]
KeyOption = Annotated[
    str | None,
    typer.Option(envvar="TOKENSPOOL_API_KEY", help="Require this bearer token of callers."),
]
NoAuthOption = Annotated[
    bool,
    typer.Option(
        "--no-auth",
        envvar="TOKENSPOOL_NO_AUTH",
        help="With no key, serve on an address other than loopback all the same.",
    ),
]
HostsOption = Annotated[
    list[str] | None,
    typer.Option(
        envvar="TOKENSPOOL_ALLOW_HOST",
        help="With no key, answer to this name besides localhost. Repeat it for more.",
    ),
]
OriginsOption = Annotated[
    list[str] | None,
    typer.Option(
        envvar="TOKENSPOOL_ALLOW_ORIGIN",
        help="Let pages of this origin call the gateway (CORS). Repeat it for more.",
    ),
]
ReasoningOption = Annotated[
    bool,
    typer.Option(
        "--reasoning",
        envvar="TOKENSPOOL_REASONING",
        help="Put thinking in reasoning_content, unless a chat request says otherwise.",
    ),
]
ExpectedOption = Annotated[
    list[str] | None,
    typer.Option(
        envvar="TOKENSPOOL_EXPECT_MODEL",
        help="Queue this model's jobs even if it has never had a worker. Repeat it for more.",
    ),
]


@settings_flags("engine", EngineSettings)
@settings_flags("batches", BatchSettings)
def serve(
    engine: EngineSettings,
    batches: BatchSettings,
    model: ModelOption = None,
    redis: RedisOption = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8000,
    metrics_port: MetricsPortOption = None,
    data_dir: DataOption = None,
    api_key: KeyOption = None,
    no_auth: NoAuthOption = False,
    allow_host: HostsOption = None,
    allow_origin: OriginsOption = None,
    reasoning: ReasoningOption = False,
    expect_model: ExpectedOption = None,
) -> None:
    """Serve OpenAI's routes, and our own, over HTTP. Each request names its model."""
    if api_key is None:  # Typer takes an empty variable for none. It may be a secret gone missing.
        api_key = os.environ.get("TOKENSPOOL_API_KEY")
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise SetupError(
            "--api-key, or TOKENSPOOL_API_KEY, must be printable ASCII with no space, and not empty"
        )
    for name in expect_model or ():
        if not (name.isprintable() and is_name(name)):
            raise SetupError(f"--expect-model takes a model's name, not {name!r:.80}")
    if metrics_port == port:
        raise SetupError("--metrics-port needs no key, so it must be another than --port")
    if redis is not None:
        stack: AbstractContextManager[str] = nullcontext(redis)
    elif model is not None:
        stack = _kept_stack(model, engine, data_dir)
    else:
        raise SetupError("give --model to start a private worker, or --redis to use running ones")
    try:
        from tokenspool.producer.gateway import server
    except ModuleNotFoundError as error:
        raise SetupError(f'serve needs {error.name}: install the "gateway" extra') from None

    # Bound first: a port that is taken should not cost the wait for a model.
    with (
        server.bind(host, port) as bound,
        server.bind(host, metrics_port) if metrics_port else nullcontext() as for_metrics,
    ):
        if not (api_key or no_auth or ipaddress.ip_address(bound.getsockname()[0]).is_loopback):
            raise SetupError(
                f"anyone who can reach {host} could run and read jobs; set TOKENSPOOL_API_KEY, or"
                " give --no-auth if something else keeps them out"
            )
        origins = [origin.rstrip("/") for origin in allow_origin or ()]
        defaults = {"reasoning": True} if reasoning else {}
        with stack as url:
            asyncio.run(
                server.run(
                    bound,
                    url,
                    api_key,
                    origins,
                    private=redis is None,
                    hosts=allow_host or (),
                    batches=batches,
                    defaults=defaults,
                    expected_models=expect_model or (),
                    for_metrics=for_metrics,
                )
            )


@contextmanager
def _kept_stack(model: str, engine: EngineSettings, data_dir: Path | None) -> Iterator[str]:
    """A private stack whose Redis has its data again after a restart."""
    with data_folder(model, data_dir) as folder, private_stack(model, engine, folder) as url:
        tell(f"keeping files, batches and jobs in {folder}")
        yield url
