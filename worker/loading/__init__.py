"""From a model's name and the settings to an engine that is ready for jobs."""

import gc
import sys
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Engine
from tokenspool.worker.handoff import JobEngine
from tokenspool.worker.models.files.hub import WEIGHT_FILES, folder_of
from tokenspool.worker.models.files.modules import read_modules
from tokenspool.worker.text.text_engine import TextEngine


def load_text_engine(
    model: str,
    name: str,
    settings: EngineSettings,
    step_timeout: float = 120,
    copies: Path | None = None,
) -> JobEngine:
    """With adapters, `copies` is the folder for our own copies of them."""
    transformers_logging.set_verbosity_warning()  # It may know of a fault in the model's files.
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    replies = None
    try:
        if settings.response_template is not None:
            from tokenspool.worker.text.replies.response_template import read_response_template

            replies = read_response_template(settings.response_template)
        loaded = _load(model, name, settings, replies, step_timeout, copies)
    except SetupError:
        raise
    except Exception as error:  # Damaged files, too little memory: each library has its own error.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"cannot load model {model!r}: {cause}") from error
    transformers_logging.set_verbosity_error()  # From here on it would be warning about jobs.
    gc.freeze()  # Or a full collection would walk all of torch and transformers between two steps.
    gc.set_threshold(20_000)  # A step makes thousands of small objects, and next to no cycles.
    gc.enable()
    loaded.profile = loaded.profile._replace(revision=settings.revision)
    return loaded


def _load(
    model: str,
    name: str,
    settings: EngineSettings,
    replies: dict[str, Any] | None,
    timeout: float,
    copies: Path | None,
) -> JobEngine:
    """Each loader is imported only if it is chosen: some need torch, and the others aiohttp."""
    weights = WEIGHT_FILES if settings.engine == "native" else ()
    folder = folder_of(model, settings.revision, settings.trust_remote_code, weights)
    if modules := read_modules(folder):
        if settings.has_adapters or settings.base_model:
            raise SetupError(f"adapters are for models that generate, and {model!r} does not")
        from tokenspool.worker.loading.pooling import load_pooling

        return load_pooling(model, name, modules, settings, timeout)
    engine: Engine
    if settings.engine == "native":
        from tokenspool.worker.loading.native import load_native

        engine, planner, profile = load_native(model, folder, settings, replies, copies)
    else:
        from tokenspool.worker.loading.remote import load_remote

        engine, planner, profile = load_remote(model, folder, name, settings, replies, timeout)
    return TextEngine(engine, planner, name, profile)
