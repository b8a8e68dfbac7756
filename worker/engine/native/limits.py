"""How large a step and the KV cache may be on this device."""

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.native.device.memory import room_for_cache, spare_memory
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for
from tokenspool.worker.models.interface import Model
from tokenspool.worker.resources import usable_memory

GIB = 2**30

CPU_DEFAULTS = 64, 384  # Jobs at once, and tokens in a step.
# The same on a GPU, by how much of the worker's share of memory the weights leave. Larger steps
# are more efficient, but their buffers come out of the KV cache, which more jobs need more of.
GPU_DEFAULTS = {
    48 * GIB: (1024, 16384),
    20 * GIB: (512, 8192),
    8 * GIB: (256, 4096),
    0: (128, 2048),
}


def gpu_defaults(spare: int) -> tuple[int, int]:
    return GPU_DEFAULTS[max(least for least in GPU_DEFAULTS if least <= max(spare, 0))]


def choose_limits(
    model: Model,
    max_jobs: int | None = None,
    step_tokens: int | None = None,
    kv_tokens: int | None = None,
    memory_fraction: float = 0.9,
    overrun: int = 0,
    set_aside: int = 0,
) -> Limits:
    """Ranks call this together. Each sizes its own share, and the tightest decides.

    `set_aside` is the bytes that adapters and a vision tower will need. `overrun` is as in
    `Limits`.
    """
    gpu, ranks = model.kernels.device.type == "cuda", model.ranks
    token_bytes = model.layout.token_bytes(model.kernels.dtype.itemsize)
    if gpu:
        spare = spare_memory(model.kernels.device, memory_fraction) - (kv_tokens or 0) * token_bytes
    else:
        spare = usable_memory() // 4 // ranks.size
    spare, overrun = min(ranks.of_all(spare - gpu * set_aside)), max(ranks.of_all(overrun))
    default_jobs, default_tokens = gpu_defaults(spare) if gpu else CPU_DEFAULTS
    states = 0
    if state_bytes := sum(each.state_bytes for each in model.recurrences):
        # Half of the spare memory at most, with a quarter of that for snapshots and drafts.
        affordable = max(spare // 2 // state_bytes, 4)
        max_jobs = max_jobs or min(default_jobs, affordable * 3 // 4)
        states = max(min(affordable, 2 * max_jobs + 32), max_jobs + 1)
    max_jobs, step_tokens = max_jobs or default_jobs, step_tokens or default_tokens
    logit_bytes = min(step_tokens * 2**17, GIB) if gpu else 80 * 2**20
    logit_rows = min(step_tokens, max(max_jobs, logit_bytes // (4 * model.vocabulary)))
    step_tokens, logit_rows = step_tokens + overrun, logit_rows + overrun
    if kv_tokens is not None:
        return Limits(max_jobs, step_tokens, logit_rows, pages_for(kv_tokens), states, overrun)

    if gpu:
        room = room_for_cache(model, max_jobs, step_tokens, logit_rows, memory_fraction)
        room = min(ranks.of_all(room - set_aside)) - states * state_bytes
    else:
        room = min(max(2 * GIB // ranks.size, model.context * token_bytes), spare)
    pages = min(room // (token_bytes * PAGE_TOKENS), 4 * max_jobs * pages_for(model.context))
    if pages < 1:
        advice = "raise --memory-fraction, or lower --step-tokens or --max-jobs"
        raise SetupError(f"the model and one full step leave no memory for a KV cache; {advice}")
    return Limits(max_jobs, step_tokens, logit_rows, pages, states, overrun)
