"""`tokenspool worker`. This file must import without the `worker` extra, for `--help`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from tokenspool.cli.flags import settings_flags
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings, variable
from tokenspool.worker.settings import WorkerSettings


@settings_flags("engine_settings", EngineSettings)
@settings_flags("settings", WorkerSettings)
def worker(
    model: Annotated[
        str, typer.Option(envvar=variable("model"), help="A Hugging Face name or a folder.")
    ],
    settings: WorkerSettings,
    engine_settings: EngineSettings,
) -> None:
    """Serve a model: take its jobs from Redis and publish their chunks."""
    extra, own = (
        ("worker", "torch") if engine_settings.engine == "native" else ("remote", "aiohttp")
    )
    for package in ("celery", "prometheus_client", "transformers", own):
        if find_spec(package) is None:
            raise SetupError(
                f'{package} is missing; this worker needs the "{extra}" extra: tokenspool[{extra}]'
            )
    from tokenspool.worker.delivery.serve import serve

    raise typer.Exit(serve(model, settings, engine_settings))
