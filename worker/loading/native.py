"""Loading a checkpoint into our own engine."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.engine import NativeEngine
from tokenspool.worker.engine.native.speculation.cost import RecentCost
from tokenspool.worker.engine.native.speculation.speculator import Speculator
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.handoff import Profile
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.loading.tensor_parallel import TensorParallelWorkers, limits_for, load_rank
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.files.checkpoint import checkpoint_in
from tokenspool.worker.models.interface import Model
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.prompts.tokenizer import load_tokenizer

DRAFT_DEPTH = 16


def load_native(
    model: str, folder: Path, settings: EngineSettings, response_template: dict[str, Any] | None
) -> tuple[NativeEngine, Planner, Profile]:
    checkpoint = checkpoint_in(folder, model, settings.trust_remote_code)
    tp_workers = TensorParallelWorkers(model, settings)
    # Reading the weights and hashing them leave the GIL free, so the tokenizer is read meanwhile.
    background = ThreadPoolExecutor(2)
    tokenizer_read = background.submit(
        load_tokenizer, checkpoint.folder, settings.trust_remote_code, checkpoint.config.model_type
    )
    fingerprint = background.submit(checkpoint.fingerprint, settings.quantize)
    background.shutdown(wait=False)
    loaded, tokenizer = load_rank(checkpoint, settings, 0), tokenizer_read.result()
    tp_workers.join(loaded)
    if loaded.kernels.device.type == "cpu":  # The cores belong to the kernels.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sizes = loaded.vocabulary, loaded.context
    planner = Planner(
        tokenizer, checkpoint.eos_ids, *sizes, response_template, checkpoint.generation_config
    )
    limits = limits_for(loaded, settings)
    core = EngineCore(loaded, limits, False, []) if settings.eager else EngineCore(loaded, limits)
    core.runner.tp_workers = tp_workers.pipes
    if depth := _draft_depth(loaded, settings):
        core.speculator = Speculator(RecentCost(), depth)
    profile = profile_of(loaded, limits, fingerprint.result())
    profile = profile._replace(
        chat_template=bool(tokenizer.chat_template), quantize=settings.quantize
    )
    return NativeEngine(core), planner, profile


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
