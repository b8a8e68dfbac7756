"""From a model's name and the settings to an engine that is ready for jobs."""

import gc
import sys

from transformers.utils import logging as transformers_logging

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Engine
from tokenspool.worker.text.text_engine import TextEngine


def load_text_engine(
    model: str, name: str, settings: EngineSettings, step_timeout: float = 120
) -> TextEngine:
    transformers_logging.set_verbosity_warning()  # It may know of a fault in the model's files.
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    engine: Engine
    replies = None
    try:
        if settings.response_template is not None:
            from tokenspool.worker.text.replies.response_template import read_response_template

            replies = read_response_template(settings.response_template)
        # Each is imported only if it is chosen: one needs torch, and the other aiohttp.
        if settings.engine == "native":
            from tokenspool.worker.loading.native import load_native

            engine, planner, profile = load_native(model, settings, replies)
        else:
            from tokenspool.worker.loading.remote import load_remote

            engine, planner, profile = load_remote(model, name, settings, replies, step_timeout)
    except SetupError:
        raise
    except Exception as error:  # Damaged files, too little memory: each library has its own error.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"cannot load model {model!r}: {cause}") from error
    transformers_logging.set_verbosity_error()  # From here on it would be warning about jobs.
    gc.freeze()  # Or a full collection would walk all of torch and transformers between two steps.
    gc.set_threshold(20_000)  # A step makes thousands of small objects, and next to no cycles.
    gc.enable()
    return TextEngine(engine, planner, name, profile._replace(revision=settings.revision))
