"""Check the engine on one model shape, with and without `exact`."""

import gc
import json
import sys
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.checkpoints import random_checkpoint
from benchmarks.gpu.workloads import Job, Workload, jobs_of, report
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.choose import KernelOptions, choose_device, choose_kernels
from tokenspool.worker.models.families import build_decoder
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.load import checked

PROMPTS, NEW_TOKENS = (5, 47, 300, 700), 24
ON_GPU = torch.cuda.is_available()


def main(shape: str) -> None:
    for exact in False, True:
        check(shape, exact)
        gc.collect()
        torch.cuda.empty_cache()


def check(shape: str, exact: bool) -> None:
    name, device = "--exact" if exact else "default", choose_device("auto")
    peer, config, tensors = random_checkpoint(shape, device)
    kernels = choose_kernels(KernelOptions(exact=exact), device, peer.dtype)
    model, problem = build_decoder(config, tensors, kernels), None
    del tensors
    try:
        checked(model, exact)
    except SetupError as error:
        problem = str(error)
    if fallen := getattr(kernels, "library", None):
        problem = f"these fell back to the library's: {', '.join(sorted(fallen))}"
    report(check=f"{name}: kernels match the reference", passed=not problem, detail=problem)

    check_logprobs(peer, check_loop(model, name, exact), name)


def check_loop(model: Model, name: str, exact: bool) -> list[Sequence]:
    def jobs(count: int, prompt: tuple[int, int], output: tuple[int, int]) -> list[Job]:
        return jobs_of(Workload(count, prompt, output), model.vocabulary, seed=0)

    requests = [
        Request(
            jobs(1, (length, length), (1, 1))[0].prompt,
            NEW_TOKENS,
            sampling=Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, seed=length),
            top=5,
            score_from=1,
        )
        for length in PROMPTS
    ]
    limits = choose_limits(model, max_jobs=64, step_tokens=2048, kv_tokens=8192)
    # Padded alike, since cuBLAS chooses its order of sums by the number of rows.
    engine = EngineCore(model, limits, overlap=False)
    engine.runner.replaying = False
    eager = run(engine, requests)
    engine = EngineCore(model, limits, overlap=True)
    if not engine.runner.buckets:
        report(check=f"{name}: steps are captured as graphs", passed=False)
        return eager
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")  # A launch that waits would undo the overlap.
    replayed = run(engine, requests)
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("default")
    report(check=f"{name}: graphs and overlap give the eager bits", passed=_same(eager, replayed))

    if exact:
        others = [Request(job.prompt, job.tokens) for job in jobs(57, (1, 60), (1, 40))]
        crowded = run(engine, others + requests)[len(others) :]
        alone = [run(engine, [request])[0] for request in requests]
        report(check=f"{name}: the same bits alone and among 61 jobs", passed=_same(alone, crowded))
    return replayed


@torch.no_grad()
def check_logprobs(peer: Any, sequences: list[Sequence], name: str) -> None:
    """We may be twice as far from transformers in float32 as it is itself in the model's type."""
    dtype, rounded = peer.dtype, [_logprobs(peer, each.tokens) for each in sequences]
    # One part at a time is widened, since all of an 8B model in float32 would not fit beside ours.
    for part in peer.model.embed_tokens, *peer.model.layers, peer.model.norm, peer.lm_head:
        part.register_forward_pre_hook(lambda part, *_: _convert(part, torch.float32))
        part.register_forward_hook(lambda part, *_: _convert(part, dtype))
    truth = [_logprobs(peer, each.tokens) for each in sequences]
    ours = [
        torch.tensor([s.logprob for s in each.prompt_scores + each.scores]) for each in sequences
    ]

    for phase, where in ("prompt", slice(-NEW_TOKENS)), ("generated", slice(-NEW_TOKENS, None)):
        error, allowed = (
            torch.cat([(a - b)[where] for a, b in zip(side, truth, strict=True)])
            .square()
            .mean()
            .sqrt()
            .item()
            for side in (ours, rounded)
        )
        report(
            check=f"{name}: {phase} logprobs match transformers",
            passed=error < 2 * allowed + 1e-4,
            detail=f"RMS error {error:.2g}; its own is {allowed:.2g}",
        )


def run(engine: EngineCore, requests: list[Request]) -> list[Sequence]:
    sequences = [Sequence(request) for request in requests]
    for sequence in sequences:
        engine.add(sequence)
    while not engine.idle:
        engine.step()
    if faults := [each.fault.message for each in sequences if each.fault]:
        raise RuntimeError(faults[0])
    return sequences


def _convert(module: torch.nn.Module, dtype: torch.dtype) -> None:
    module.to(dtype)  # A hook's result would replace the module's input or output.


def _logprobs(peer: Any, tokens: list[int]) -> Tensor:
    ids = torch.tensor(tokens, device=peer.device)
    logits = peer(ids[None, :-1], use_cache=False).logits[0].float()
    return logits.log_softmax(1).gather(1, ids[1:, None]).flatten().cpu()


def _same(*sides: list[Sequence]) -> bool:
    first, second = ([(s.tokens, s.prompt_scores, s.scores) for s in side] for side in sides)
    return first == second


if __name__ == "__main__":
    main(json.loads(sys.argv[1])["shape"])
