"""Loading an embedding model or a reranker: into our own engine, or by way of a vLLM server."""

import asyncio
import os
from functools import partial
from typing import Any

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.pooling import EmbedJob, RerankJob
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.pooling import Pooler
from tokenspool.worker.handoff import Profile
from tokenspool.worker.models.files.description import fingerprint, read_config
from tokenspool.worker.models.files.modules import Modules
from tokenspool.worker.text.pooling_engine import PoolingEngine
from tokenspool.worker.text.prompts.pooling import TextEncoder
from tokenspool.worker.text.prompts.tokenizer import load_tokenizer
from tokenspool.worker.tokens import Text

CPU_DEFAULTS, GPU_DEFAULTS = (64, 1024), (512, 16384)  # Jobs at once, and tokens in a step.
# These count their positions from after that of their padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_NO_STATED_LIMIT = 10**9  # A tokenizer that has none gives a still larger number.


def load_pooling(
    model: str, name: str, modules: Modules, settings: EngineSettings, timeout: float
) -> PoolingEngine:
    if (modules.folder / "adapter_config.json").exists():
        raise SetupError(f"{model!r} is an adapter of an embedding model; merge it into its base")
    if settings.engine == "llama.cpp":
        raise SetupError(
            f"{model!r} is a model to {modules.kind} with, which needs --engine native or vllm"
        )
    if settings.engine == "native":
        config = read_config(model, modules.folder, settings.trust_remote_code)
    else:
        from tokenspool.worker.loading.remote import read_any_config

        config = read_any_config(model, modules.folder)
    tokenizer = load_tokenizer(modules.folder, settings.trust_remote_code, config.model_type)
    if modules.kind == "rerank" and (modules.as_chat or tokenizer.chat_template):
        raise SetupError(f"{model!r} reranks through a chat template, which is not supported")
    context = _context(config.get_text_config(), tokenizer, modules, settings.context)
    encoder = TextEncoder(
        tokenizer,
        context,
        prompts=modules.prompts,
        default_prompt=modules.default_prompt,
        pools_prompt=modules.pools_prompt,
        lower_case=modules.lower_case,
        as_chat=modules.as_chat,
    )
    if settings.engine == "native":
        pooler, profile = _native(model, modules, settings, context)
    else:
        pooler, profile = _remote(
            (model, name), modules, settings, context, tokenizer, encoder, timeout
        )
    profile = profile._replace(kind=modules.kind, quantize=settings.quantize)
    return PoolingEngine(
        pooler,
        encoder,
        name,
        profile,
        normalised=modules.normalised,
        sigmoid=modules.sigmoid,
        dimensions=modules.dimensions,
    )


def _context(config: Any, tokenizer: Any, modules: Modules, asked: int | None) -> int:
    """The longest text. A model that was tuned on short ones may have positions for longer."""
    positions = getattr(config, "max_position_embeddings", None) or _NO_STATED_LIMIT
    if config.model_type in _OFFSET_POSITIONS:
        positions -= config.pad_token_id + 1
    if asked and asked > positions:
        raise SetupError(f"--context {asked} is more than this model's {positions} tokens")
    context: int = asked or min(modules.max_tokens or tokenizer.model_max_length, positions)
    if context >= _NO_STATED_LIMIT:
        raise SetupError("the model states no longest input; pass --context")
    if context <= (least := tokenizer.num_special_tokens_to_add(pair=modules.kind == "rerank")):
        raise SetupError(
            f"--context must be more than the {least} tokens that this model adds to a text"
        )
    return context


def _native(
    model: str, modules: Modules, settings: EngineSettings, context: int
) -> tuple[Pooler, Profile]:
    from tokenspool.worker.engine.native.pooling import NativePooler
    from tokenspool.worker.kernels.choose import KernelOptions
    from tokenspool.worker.models.files.checkpoint import QUANTIZE_VERSION, checkpoint_in
    from tokenspool.worker.models.pooling.load import load_embedder

    if settings.tensor_parallel > 1:
        raise SetupError(
            "--tensor-parallel is for models that generate; start a worker on each GPU"
        )
    checkpoint = checkpoint_in(modules.folder, model, settings.trust_remote_code)
    options = KernelOptions(**settings.model_dump(include={*KernelOptions._fields}))
    embedder = load_embedder(checkpoint, modules, options, context)
    kernels = embedder.kernels
    if kernels.device.type == "cpu":  # The cores belong to the kernels.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    max_jobs, step_tokens = CPU_DEFAULTS if kernels.device.type == "cpu" else GPU_DEFAULTS
    pooler = NativePooler(embedder, settings.step_tokens or step_tokens)
    # The context decides where a long text is cut.
    facts = f"{context}" + f", {settings.quantize} {QUANTIZE_VERSION}" * bool(settings.quantize)
    files = {modules.folder: [*checkpoint.shards, *modules.files]}
    return pooler, Profile(
        fingerprint(files, settings.trust_remote_code, facts),
        *(str(kernels.dtype).removeprefix("torch."), str(kernels.device), kernels.name),
        *(settings.max_jobs or max_jobs, context, pooler.capacity),
    )


def _remote(
    names: tuple[str, str],
    modules: Modules,
    settings: EngineSettings,
    context: int,
    tokenizer: Any,
    encoder: TextEncoder,
    timeout: float,
) -> tuple[Pooler, Profile]:
    from tokenspool.worker.engine.remote.checks import SAMPLE
    from tokenspool.worker.engine.remote.pooling import PoolingLink, RemotePooler
    from tokenspool.worker.engine.remote.server import Expected
    from tokenspool.worker.loading.remote import connect, warn_of_unused

    warn_of_unused(settings)
    if not modules.pools_prompt or len(modules.pooling) > 1:
        raise SetupError("vLLM cannot pool as this model does; use --engine native")
    if modules.kind == "embed":
        [probe] = encoder.of_embed(EmbedJob(input="a", truncate=True))
    else:
        [probe] = encoder.of_rerank(RerankJob(query="a", documents=["b"], truncate=True))
    assert isinstance(probe, Text)
    sample = SAMPLE, tokenizer.encode(SAMPLE, add_special_tokens=False)
    expected, loop = (
        Expected(names, [b""] * len(tokenizer), {}, None, sample),
        asyncio.new_event_loop(),
    )
    with_context = settings.model_copy(
        update={"context": context}
    )  # The server must take that many.
    link, checked = loop.run_until_complete(
        connect(names[0], with_context, expected, timeout, partial(PoolingLink, probe))
    )
    assert isinstance(link, PoolingLink)
    pooler = RemotePooler(loop, link, checked)
    facts = f"vllm, {checked.description.identity}, revision {settings.revision}, {context}"
    return pooler, Profile(
        fingerprint({modules.folder: modules.files}, settings.trust_remote_code, facts),
        *(
            "not reported",
            "remote",
            "vllm",
            settings.max_jobs or GPU_DEFAULTS[0],
            context,
            pooler.capacity,
        ),
    )
