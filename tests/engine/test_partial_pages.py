"""A prefix that ends inside a page is copied from a page that has it."""

import random

import pytest

from support.checkpoints import POISON, tiny_model, write_poisoned
from support.driving import engine_for, result_of, results_of

PREFIX = list(range(100, 146))  # Two pages and 14 tokens.


def job(ids, **fields):
    return {"prompt_token_ids": ids, "max_tokens": 3, "temperature": 0, "logprobs": True, **fields}


def computed_for(engine, *jobs):
    before = engine.core.prompt_tokens
    results = results_of(engine, *jobs)
    return engine.core.prompt_tokens - before, results


@pytest.mark.parametrize(("kind", "backend"), [("llama", "reference"), ("gemma2", "c")])
def test_later_jobs_compute_only_their_own_tokens_on_any_back_end(tmp_path, kind, backend):
    folder = tiny_model(tmp_path, kind, head_dim=16)
    first, *later = [job([*PREFIX, own, 8, 9]) for own in range(4)]
    alone = [result_of(engine_for(folder, backend), **each) for each in later]
    engine = engine_for(folder, backend)
    results_of(engine, first)
    computed, results = computed_for(engine, *later)
    assert computed == 3 * 3
    for result, expected in zip(results, alone, strict=True):
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_the_next_turn_of_a_chat_starts_after_the_last_computed_token(tiny_folder):
    engine = engine_for(tiny_folder)
    turn = result_of(engine, **job(PREFIX, max_tokens=7, include=["token_ids"]))
    computed, _ = computed_for(engine, job([*PREFIX, *turn.token_ids, 5, 6]))
    assert computed == 3


def test_a_token_that_is_to_be_scored_is_never_copied(tiny_folder):
    scoring = job(PREFIX, prompt_logprobs=True, prompt_from=-4)
    engine = engine_for(tiny_folder)
    cold = result_of(engine, **scoring)
    assert computed_for(engine, scoring) == (5, [cold])


@pytest.mark.parametrize("seed", range(4))
def test_source_pages_that_are_evicted_or_overwritten_change_no_bit(tiny_folder, seed):
    # Prompts that branch anywhere, in a cache so small that a source is often the next page taken.
    rng = random.Random(seed)
    jobs = [job(PREFIX[: rng.randrange(1, 40)] + rng.choices([7, 8], k=3)) for _ in range(30)]
    expected = [result_of(engine_for(tiny_folder, dtype="bfloat16"), **each) for each in jobs]
    engine = engine_for(tiny_folder, dtype="bfloat16", kv_tokens=64 + 16 * seed, step_tokens=20)
    assert results_of(engine, *jobs) == expected


def test_nan_after_the_copied_tokens_does_not_reach_the_job_that_copies(tmp_path, tiny_folder):
    write_poisoned(tmp_path, tiny_folder)
    good = job([*PREFIX[:5], 9])
    expected = result_of(engine_for(tmp_path), **good)

    # The bad job's first step fills the source page, and its second makes room for the good one.
    engine = engine_for(tmp_path, step_tokens=16)
    computed, (failed, result) = computed_for(engine, job([*PREFIX[:5], *[POISON] * 20]), good)
    assert (failed.error.code, result, computed) == ("engine_failed", expected, 25 + 1)
