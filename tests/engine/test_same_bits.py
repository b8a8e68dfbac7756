"""With the C kernels, nothing around a job can change one bit of its result."""

import random

import pytest

from support.driving import assignment, drain, engine_for, result_of, results_of, unpack
from tokenspool.schemas.chunk import fold
from tokenspool.worker.handoff import PRIORITIES
from tokenspool.worker.kernels.cuda.backend import graph_sizes

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def random_jobs(count, seed):
    rng = random.Random(seed)
    prefix = [rng.randrange(100, 40_000) for _ in range(50)]
    options = {
        "temperature": [0, 0.7, 1.5],
        "top_p": [1, 0.8],
        "top_k": [0, 30],
        "min_p": [0, 0.1],
        "repetition_penalty": [1, 1.4],
        "frequency_penalty": [0, -0.8],
        "top_logprobs": [0, 4],
        "logprobs_mode": ["raw", "sampled"],
        "prompt_logprobs": [False, False, True],
        "prompt_from": [0, -5],
        "regex": [None, None, "[a-z é]{60,}"],
        "stop": [None, ["e t", "ing "]],
        "seed": [None, 1, -(2**63), 2**64 - 1],
    }
    return [
        {
            "prompt_token_ids": prefix[: rng.choice([0, 16, 33, 50])]
            + [rng.randrange(100, 40_000) for _ in range(rng.randrange(1, 30))],
            "max_tokens": rng.randrange(1, 40),
            "logprobs": True,
            "include": ["token_ids", "ranks", "seed"],
            **{name: rng.choice(values) for name, values in options.items()},
        }
        for _ in range(count)
    ]


@DTYPES
def test_batching_chunking_the_prefix_cache_and_preemption_change_nothing(tiny_folder, dtype):
    jobs = random_jobs(24, seed=1)
    alone = [result_of(engine_for(tiny_folder, dtype=dtype), **job) for job in jobs]
    assert not any(result.error for result in alone)

    engine = engine_for(tiny_folder, dtype=dtype)
    assert results_of(engine, *jobs) == alone
    cold = engine.core.prompt_tokens
    assert results_of(engine, *jobs[::-1]) == alone[::-1]
    assert engine.core.prompt_tokens - cold < cold, "the second run found a warm cache"

    for step_tokens in (1, 7, 16, 61):
        engine = engine_for(tiny_folder, dtype=dtype, step_tokens=step_tokens, kv_tokens=128)
        assert results_of(engine, *jobs) == alone
    assert engine.core.scheduler.preemptions > 0

    as_on_a_gpu = True, graph_sizes(61)  # Overlapped, and padded to a few sizes.
    engine = engine_for(tiny_folder, dtype=dtype, step_tokens=61, kv_tokens=256, loop=as_on_a_gpu)
    assert results_of(engine, *jobs) == alone
    assert engine.core.scheduler.preemptions > 0


@DTYPES
def test_scoring_the_generated_ids_returns_the_bits_that_generation_reported(tiny_folder, dtype):
    jobs = [job | {"logprobs_mode": "raw"} for job in random_jobs(12, seed=2)]
    generated = results_of(engine_for(tiny_folder, dtype=dtype), *jobs)
    engine = engine_for(tiny_folder, dtype=dtype)
    for job, result in zip(jobs, generated, strict=True):
        scored = result_of(
            engine,
            prompt_token_ids=job["prompt_token_ids"] + result.token_ids,
            max_tokens=0,
            prompt_logprobs=True,
            prompt_top_logprobs=job["top_logprobs"],
            prompt_from=result.prompt_tokens,
        )
        assert scored.prompt_logprobs == result.logprobs
        assert scored.prompt_top_logprobs == result.top_logprobs


@pytest.mark.parametrize("loop", [(), (True, [8, 64, 384])], ids=["plain", "as on a GPU"])
def test_a_takeover_after_any_chunk_gives_the_undisturbed_result(tiny_folder, monkeypatch, loop):
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)
    engine, takeovers = engine_for(tiny_folder, loop=loop), 0
    for job in random_jobs(10, seed=3):
        engine.start(assignment("first", job))
        encoded = drain(engine)["first"]
        for kept in range(1, len(encoded)):
            tokens = [token for each in encoded[:kept] for token in each.token_ids]
            engine.start(assignment(kept, job, token_ids=tokens, first_token=0.6))
        for kept, rest in drain(engine).items():
            assert fold("job", unpack(encoded[: int(kept)] + rest)) == fold("job", unpack(encoded))
            takeovers += 1
    assert takeovers > 50


@pytest.mark.parametrize("loop", [(), (True, [8, 64])], ids=["plain", "as on a GPU"])
def test_preempting_for_higher_priorities_changes_nothing(tiny_folder, loop):
    jobs, rng = random_jobs(40, seed=4), random.Random(4)
    jobs += [{"prompt_token_ids": [7] * 20, "candidates": [[8, id] for id in range(9)]}] * 3
    calm = results_of(engine_for(tiny_folder), *jobs)
    for max_jobs, kv_tokens, step_tokens in (3, 8192, 61), (16, 192, 61), (8, 256, 5):
        limits = {"max_jobs": max_jobs, "kv_tokens": kv_tokens, "step_tokens": step_tokens}
        engine, encoded = engine_for(tiny_folder, loop=loop, **limits), []
        for key in rng.sample(range(len(jobs)), len(jobs)):
            engine.start(assignment(key, jobs[key], priority=rng.choice(PRIORITIES)))
            for _ in range(rng.randrange(12)):
                encoded += engine.step()
        while not engine.idle:
            encoded += engine.step()
        for key, expected in enumerate(calm):
            assert (
                fold("job", unpack(each for each in encoded if each.lease_id == str(key)))
                == expected
            )
        assert engine.load().preemptions > 0
        assert engine.load().kv_use == 0
