"""How much of a GPU's memory is left for the KV cache, found by running the heaviest step."""

import torch

from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.device.runner import Runner
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.engine.native.step_builder import StepBuilder
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.models.interface import Model

# For what comes later: CUDA graphs, longer page tables, and kernels that are loaded on first use.
HEADROOM = 768 * 2**20


def spare_memory(device: torch.device, fraction: float) -> int:
    """What torch may still take. `fraction` is this worker's share, so workers can share a GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(int(fraction * total) - torch.cuda.memory_reserved(device), free)


@torch.inference_mode()
def room_for_cache(
    model: Model, max_jobs: int, step_tokens: int, logit_rows: int, fraction: float
) -> int:
    """The bytes that are left for the KV cache, once the heaviest step has what it needs."""
    device = model.kernels.device
    _release(model)
    before = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        runner = _run_heaviest_step(model, max_jobs, step_tokens, logit_rows)
    except torch.OutOfMemoryError:
        if model.ranks.size > 1:  # The others are in the middle of the step, and wait for this one.
            raise
        return 0
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    # These are needed twice: in the graphs' own pool, and for the trial run before each capture.
    temporaries = peak - torch.cuda.memory_reserved(device)
    del runner
    _release(model)
    return spare_memory(device, fraction) - (peak - before) - temporaries - HEADROOM


def _release(model: Model) -> None:
    model.reserve(pages=1, tokens=1, logit_rows=1)
    torch.cuda.empty_cache()


def _run_heaviest_step(model: Model, max_jobs: int, tokens: int, logit_rows: int) -> Runner:
    """Every token goes to the scratch page, so the step needs no cache and its results no care."""
    jobs = min(max_jobs, logit_rows)
    step, unscored = StepBuilder(tokens, logit_rows, model.vocabulary), logit_rows - jobs
    for index in range(jobs):
        length = min((tokens + index) // jobs, model.context)
        scored = min(unscored, length - 1)
        unscored -= scored
        sequence = Sequence(Request([0] * length, 1, top=1, score_from=length - scored))
        sequence.slot = 1 + index
        step.admit(sequence)  # With no page written, its table is all scratch page.
        step.add_span(sequence, length)

    runner = Runner(model, Limits(max_jobs, tokens, logit_rows, pages_for(length)), buckets=[])
    heaviest = step.build().step
    runner.forward(heaviest)
    runner.sample(heaviest, masks=None).wait()
    return runner
