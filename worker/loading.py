"""From a model's name and the settings to an engine that is ready for jobs."""

import gc
import os
import sys

from transformers.utils import logging as transformers_logging

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.engine import Engine
from tokenspool.worker.engine.speculation.cost import measure_cost
from tokenspool.worker.engine.speculation.speculator import Speculator
from tokenspool.worker.engine.step import Limits
from tokenspool.worker.followers import Followers, limits_for, load_rank
from tokenspool.worker.handoff import Profile
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.models.checkpoint import open_checkpoint
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.interface import Model
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.replies.response_template import read_response_template
from tokenspool.worker.text.tokenizer import load_tokenizer
from tokenspool.worker.text_engine import TextEngine

DRAFT_DEPTH = 16


def load_text_engine(model: str, name: str, settings: EngineSettings) -> TextEngine:
    transformers_logging.set_verbosity_warning()  # It may know of a fault in the model's files.
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    template = settings.response_template
    replies = None if template is None else read_response_template(template)
    try:
        checkpoint = open_checkpoint(model, settings.revision, settings.trust_remote_code)
        tokenizer = load_tokenizer(checkpoint.folder, settings.trust_remote_code)
        followers = Followers(model, settings)
        loaded = load_rank(checkpoint, settings, 0)
        followers.join(loaded)
        if loaded.kernels.device.type == "cpu":  # The cores belong to the kernels.
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        planner = Planner(tokenizer, checkpoint.eos_ids, loaded.vocabulary, loaded.context, replies)
        engine = Engine(loaded, limits := limits_for(loaded, settings))
        engine.runner.followers = followers.pipes
        if depth := _draft_depth(loaded, settings):
            engine.speculator = Speculator(measure_cost(engine.runner, limits.draws), depth)
    except SetupError:
        raise
    except Exception as error:  # Damaged files, too little memory: each library has its own error.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"cannot load model {model!r}: {cause}") from error
    profile = profile_of(loaded, limits, checkpoint.fingerprint())
    profile = profile._replace(chat_template=bool(tokenizer.chat_template))
    transformers_logging.set_verbosity_error()  # From here on it would be warning about jobs.
    gc.freeze()  # Or a full collection would walk all of torch and transformers between two steps.
    gc.set_threshold(20_000)  # A step makes thousands of small objects, and next to no cycles.
    return TextEngine(engine, planner, name, profile)


def _draft_depth(model: Model, settings: EngineSettings) -> int:
    """Where the batch changes a job's bits, so would drafts. There they have to be asked for."""
    if settings.speculate is not None:
        return settings.speculate
    same_bits = settings.exact or (isinstance(model, Decoder) and model.kernels.name == "c")
    return DRAFT_DEPTH if same_bits else 0


def profile_of(model: Model, limits: Limits, fingerprint: str) -> Profile:
    return Profile(
        fingerprint=fingerprint,
        dtype=str(model.kernels.dtype).removeprefix("torch."),
        device=str(model.kernels.device),
        backend=model.kernels.name,
        max_jobs=limits.max_jobs,
        context=model.context,
        kv_tokens=limits.pages * PAGE_TOKENS,
    )
