"""On a GPU, every graph is captured and one is tried before the first job. Or steps stay plain."""

import logging
from dataclasses import replace

import numpy as np
import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.device.runner import Runner
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Floats, Limits, StateMoves
from tokenspool.worker.engine.native.step_builder import StepBuilder
from tokenspool.worker.models.interface import Model

log = logging.getLogger(__name__)

PROMPT_TOKENS = 7


def start_runner(model: Model, limits: Limits, buckets: list[int] | None = None) -> Runner:
    """Ranks call this together."""
    runner = Runner(model, limits, buckets)
    if model.kernels.device.type == "cuda":
        capture_all(runner)
    return runner


@torch.inference_mode()
def capture_all(runner: Runner) -> None:
    if runner.buckets and (problem := _capture(runner) or _try_replays(runner)):
        runner.buckets, runner.replaying = [], False
        log.warning(
            "Steps fall back to running kernel by kernel, because %s. "
            "The cost: hundreds of launches in every step, which slows small batches most.",
            problem,
        )
    runner.steps = runner.replayed_steps = 0


def _capture(runner: Runner) -> str | None:
    """Each capture first runs its collectives, so all ranks have to stop at the same one."""
    for capture in runner.captures():
        problem = None
        try:
            capture()
        except RuntimeError as error:
            problem = f"a CUDA graph cannot be captured: {first_line(error)}"
        if problem := next(filter(None, runner.model.ranks.of_all(problem)), None):
            return problem
    return None


def _try_replays(runner: Runner) -> str | None:
    # The replays go first, so that nothing that they should have written is there already.
    try:
        replayed = _logprobs(runner)
    except RuntimeError as error:  # After a bad access to memory, the GPU runs nothing more.
        raise SetupError(f"a CUDA graph crashes: {first_line(error)}; try --eager") from error
    runner.replaying = False
    plain, runner.replaying = _logprobs(runner), True
    # cuBLAS may round otherwise on another stream, while a bad replay gives unrelated numbers.
    agrees = bool(np.abs(replayed - plain).mean() <= 0.1 * plain.std())
    if all(runner.model.ranks.of_all(agrees)):
        return None
    return "a replayed CUDA graph gives other results than its kernels do"


def _logprobs(runner: Runner) -> Floats:
    """Those of a short prompt, and then of one more token in a step for decodes."""
    model, limits, parts = runner.model, runner.limits, []
    length = min(PROMPT_TOKENS, limits.step_tokens, limits.logit_rows, model.context - 1) + 1
    tokens = [(37 * at + 11) % model.vocabulary for at in range(length)]
    sequence = Sequence(Request(tokens, 0, score_from=1, last_tokens=tuple(tokens)))
    sequence.slot = limits.scoring_slots[0]
    sequence.pages = [1 + table for table in range(len(model.layout.windows))]
    for end in length - 1, length:
        builder = StepBuilder(limits.step_tokens, limits.logit_rows, model.vocabulary)
        builder.admit(sequence)
        builder.add_span(sequence, end)
        step, sequence.computed = builder.build().step, end
        if model.recurrences:  # From nothing into state 1, and then on from there.
            sources = (step.positions > 0).astype(np.int32)
            step = replace(step, states=StateMoves(sources, np.ones_like(step.tokens)))
        runner.forward(step)
        scores = runner.sample(step, masks=None).wait().target_scores
        assert scores
        parts.append(scores.logprobs)
    return np.concatenate(parts)
