"""Starting and stopping a worker."""

import contextlib
import logging
import signal
from collections.abc import Sequence

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.schemas.submission import is_name
from tokenspool.worker.delivery.inbox import Inbox
from tokenspool.worker.process.copies import folder_for_copies
from tokenspool.worker.process.handle import ENGINE_COMMAND, EngineProcess
from tokenspool.worker.process.logs import start_logging
from tokenspool.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)


def serve(
    model: str,
    settings: WorkerSettings,
    engine_settings: EngineSettings,
    engine_command: Sequence[str] = ENGINE_COMMAND,
) -> int:
    """Serve a model until SIGTERM or SIGINT, from the main thread. Returns the exit status."""
    name = settings.name or model
    if not (name.isprintable() and is_name(name)):
        raise SetupError(f"a model's name is 1 to 1024 bytes of printable text, not {name!r:.80}")
    start_logging(settings.log_level)
    inbox = Inbox()
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: inbox.signal())

    with contextlib.ExitStack() as stack:
        copies = stack.enter_context(folder_for_copies()) if engine_settings.has_adapters else None
        how = engine_settings, settings.log_level, settings.step_timeout, copies
        engine = stack.enter_context(
            contextlib.closing(EngineProcess(engine_command, model, name, *how))
        )
        # Imported while the engine imports torch.
        from tokenspool.worker.delivery.connection import connect
        from tokenspool.worker.delivery.dispatcher import Dispatcher
        from tokenspool.worker.metrics import Metrics

        redis = connect(settings.redis)
        logger.info("loading %r; this worker takes no job until it is serving", name)
        metrics = Metrics(redis, name)
        if settings.metrics_port:
            metrics.serve(settings.metrics_host, settings.metrics_port)
        return Dispatcher(redis, name, settings, engine, inbox, metrics).run()
