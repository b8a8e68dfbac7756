"""Loading a checkpoint into our own engine."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Capabilities
from tokenspool.worker.engine.native.adapters.pool import AdapterPool
from tokenspool.worker.engine.native.adapters.staging import Staging
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.engine import NativeEngine
from tokenspool.worker.engine.native.image_supply import ImageSupply
from tokenspool.worker.engine.native.speculation.cost import RecentCost
from tokenspool.worker.engine.native.speculation.speculator import Speculator
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.handoff import Profile
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.loading.adapters import adapter_memory, open_shelf
from tokenspool.worker.loading.tensor_parallel import TensorParallelWorkers, limits_for, load_rank
from tokenspool.worker.loading.vision import TOWER_BYTES, load_vision
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.files.checkpoint import checkpoint_in
from tokenspool.worker.models.interface import Model
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.prompts.tokenizer import load_tokenizer

DRAFT_DEPTH = 16


def load_native(
    model: str,
    folder: Path,
    settings: EngineSettings,
    response_template: dict[str, Any] | None,
    copies: Path | None,
) -> tuple[NativeEngine, Planner, Profile]:
    """`copies` is a folder for adapters, which outlives this engine."""
    checkpoint = checkpoint_in(folder, model, settings.trust_remote_code, settings.base_model)
    shelf = None
    if settings.has_adapters:
        assert copies
        shelf = open_shelf(settings, copies)
    tp_workers = TensorParallelWorkers(model, settings)
    # Reading the weights and hashing them leave the GIL free, so the tokenizer is read meanwhile.
    background = ThreadPoolExecutor(2)
    tokenizer_read = background.submit(
        load_tokenizer, checkpoint.folder, settings.trust_remote_code, checkpoint.config.model_type
    )
    fingerprint = background.submit(checkpoint.fingerprint, settings.quantize)
    background.shutdown(wait=False)
    loaded, tokenizer = load_rank(checkpoint, settings, 0), tokenizer_read.result()
    vision = load_vision(checkpoint, loaded, tokenizer, settings)
    tp_workers.join(loaded)
    if loaded.kernels.device.type == "cpu":  # The cores belong to the kernels.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sizes = loaded.vocabulary, loaded.context
    planner = Planner(
        tokenizer,
        checkpoint.eos_ids,
        *sizes,
        response_template,
        checkpoint.generation_config,
        vision.encoder,
    )
    limits = limits_for(loaded, settings, vision.block, TOWER_BYTES if vision.encoder else 0)
    core = EngineCore(loaded, limits, False, []) if settings.eager else EngineCore(loaded, limits)
    core.runner.tp_workers = tp_workers.pipes
    if depth := _draft_depth(loaded, settings):
        core.speculator = Speculator(RecentCost(), depth)
    profile = profile_of(loaded, limits, fingerprint.result())
    profile = profile._replace(
        chat_template=bool(tokenizer.chat_template),
        quantize=settings.quantize,
        images=bool(vision.encoder),
    )
    images, staging = ImageSupply(core, vision.encoder) if vision.encoder else None, None
    if shelf:
        staging = Staging(AdapterPool(core.runner, adapter_memory(settings, loaded.kernels.device)))
    engine = NativeEngine(core, images, shelf, staging)
    if vision.refusal:
        engine.capabilities = Capabilities("native", {"images": vision.refusal})
    if shelf:
        shelf.watch()
    return engine, planner, profile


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
