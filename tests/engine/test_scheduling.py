"""What the engine computes, what it spares, and whom a fault reaches."""

import pytest
import torch

from support.checkpoints import POISON, write_poisoned
from support.driving import assignment, drain, engine_for, result_of, results_of, unpack
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.slots import SKIP

PREFIX = list(range(100, 260))  # Ten pages.


def job(ids, **fields):
    return {"prompt_token_ids": ids, "max_tokens": 6, "temperature": 0, "logprobs": True, **fields}


def test_jobs_that_arrive_together_compute_their_prefix_once(tiny_folder):
    engine = engine_for(tiny_folder, step_tokens=50)
    results_of(engine, *[job([*PREFIX, last]) for last in range(10)])
    assert engine.core.prompt_tokens == len(PREFIX) + 10


def test_equal_pages_after_different_ones_are_not_shared(tiny_folder):
    first, second = job(PREFIX), job([7, *PREFIX[1:]])
    alone = result_of(engine_for(tiny_folder), **second)
    assert results_of(engine_for(tiny_folder), first, second)[1] == alone


def test_prompt_from_lets_what_lies_before_it_come_from_the_cache(tiny_folder):
    engine = engine_for(tiny_folder)
    scoring = job([*PREFIX, 5, 6, 7], max_tokens=0, prompt_logprobs=True)
    whole, before = result_of(engine, **scoring), engine.core.prompt_tokens
    assert (
        result_of(engine, **scoring, prompt_from=-2).prompt_logprobs == whole.prompt_logprobs[-2:]
    )
    assert engine.core.prompt_tokens - before == 2
    assert result_of(engine, **scoring) == whole


def test_candidates_compute_the_shared_prompt_once(tiny_folder):
    engine, prompt = engine_for(tiny_folder), [*PREFIX, 5]
    result = result_of(engine, prompt_token_ids=prompt, candidates=[[id] for id in range(500)])
    assert len(set(result.candidate_logprobs)) > 490
    assert engine.core.prompt_tokens == len(prompt)

    engine = engine_for(tiny_folder)
    result_of(engine, prompt_token_ids=prompt, candidates=[[id, 8, 9] for id in range(20)])
    assert engine.core.prompt_tokens == len(PREFIX) + 20 * 3


def test_a_long_scored_prompt_never_has_all_its_logits_at_once(tiny_folder):
    heights = []
    engine = engine_for(
        tiny_folder, step_tokens=2048, tamper=lambda logits, *_: heights.append(len(logits))
    )
    result = result_of(engine, **job(PREFIX * 12, max_tokens=0, prompt_logprobs=True))
    assert sum(heights) == len(result.prompt_logprobs) - 1 == 1919
    assert max(heights) * 49152 * 4 <= 80 * 2**20


def test_a_job_without_logprobs_has_none_computed_beside_one_with(tiny_folder, monkeypatch):
    heights, scored = [], []
    engine = engine_for(tiny_folder, tamper=lambda logits, *_: heights.append(len(logits)))
    score = CKernels.score

    def counting(self, logits, rows, targets, tops, out):
        scored.extend(top for top in tops.tolist() if top != SKIP)
        score(self, logits, rows, targets, tops, out)

    monkeypatch.setattr(CKernels, "score", counting)
    results_of(engine, job(PREFIX, logprobs=False), job([1, 9]), job([8], top_logprobs=20))
    assert sum(heights) == 3 * 6
    assert sorted(scored) == [0] * 6 + [20] * 6


def test_candidates_are_scored_together_even_in_a_worker_with_one_slot(tiny_folder):
    engine = engine_for(tiny_folder, max_jobs=1)
    result_of(engine, prompt_token_ids=[5], candidates=[[id, 8] for id in range(100)])
    assert engine.core.runner.steps == 1


def test_a_short_job_behind_long_ones_finishes_first(tiny_folder):
    engine = engine_for(tiny_folder)
    for key in range(8):
        engine.start(assignment(key, job(PREFIX, max_tokens=200, ignore_eos=True)))
    first = engine.step()
    assert first
    assert not any(each.finish_reason for each in first)
    engine.start(assignment("short", job([5])))
    while not (ended := [each.lease_id for each in engine.step() if each.finish_reason]):
        pass
    assert ended == ["short"]


def test_dropping_a_job_frees_its_pages_at_once(tiny_folder):
    engine = engine_for(tiny_folder, kv_tokens=200)
    for key in ("running", "waiting"):
        engine.start(assignment(key, job([len(key) + ord(key[0]), *PREFIX])))
    engine.step()
    assert engine.load().starved
    assert engine.load().kv_use > 0.8
    for key in ("running", "waiting", "unknown"):
        engine.drop(key)
    assert (engine.load().kv_use, engine.load().starved) == (0, False)
    assert drain(engine) == {}


def test_a_job_that_needs_more_pages_than_there_are_fails_and_never_waits(tiny_folder):
    engine = engine_for(tiny_folder, kv_tokens=64)
    long_prompt, long_output, fits = results_of(
        engine, job(PREFIX), job([5], max_tokens=500, ignore_eos=True), job(PREFIX[:59])
    )
    assert long_prompt.error.code == long_output.error.code == "out_of_memory"
    assert "160 tokens; the KV cache holds 64" in long_prompt.error.message
    assert long_output.completion_tokens == len(long_output.logprobs) == 64
    assert fits.finish_reason == "length"


@pytest.mark.parametrize("backend", ["c", "reference"])
def test_nan_fails_its_own_job_and_its_pages_harm_no_later_one(tmp_path, tiny_folder, backend):
    write_poisoned(tmp_path, tiny_folder)
    good = [job([*PREFIX[:16], 5]), job([9, 8, 7])]
    expected = [result_of(engine_for(tmp_path, backend), **each) for each in good]

    engine = engine_for(tmp_path, backend, kv_tokens=96)
    bad = job([*PREFIX[:16], *[POISON] * 30], logprobs=False)
    failed, *beside = results_of(engine, bad, *good)
    scored = result_of(engine, **job([POISON] * 96, max_tokens=0, prompt_logprobs=True))
    assert failed.error.code == scored.error.code == "engine_failed"
    for result, clean in zip(beside + results_of(engine, *good), expected * 2, strict=True):
        assert result.text == clean.text
        assert result.logprobs == pytest.approx(clean.logprobs, abs=1e-4)


def test_an_out_of_memory_step_fails_only_the_job_at_fault(tiny_folder):
    def too_big(logits, tokens, positions):
        if POISON in tokens:
            torch.empty(2**60, dtype=torch.uint8)

    good = [job([*PREFIX[:40], last], frequency_penalty=-1.0) for last in range(4)]
    expected = results_of(engine_for(tiny_folder), *good)
    engine = engine_for(tiny_folder, tamper=too_big)
    *before, failed, third, fourth = results_of(engine, *good[:2], job([5, POISON]), *good[2:])
    assert failed.error.code == "out_of_memory"
    assert [*before, third, fourth] == expected


def test_time_limit_counts_from_the_first_start_by_any_owner(tiny_folder):
    engine = engine_for(tiny_folder)
    timed = job([5, 6], max_tokens=50, time_limit=600, prompt_logprobs=True, include=["timings"])
    engine.start(assignment("fresh", timed))
    engine.start(assignment("late", timed, elapsed=601))
    engine.start(assignment("resumed", timed, elapsed=601, first_token=0.75, token_ids=[7, 8]))
    encoded = drain(engine)
    fresh, late, resumed = (unpack(encoded[key])[-1] for key in ("fresh", "late", "resumed"))
    assert fresh["finish_reason"] == "length"
    assert (late["finish_reason"], len(late["prompt_logprobs"])) == ("time_limit", 2)
    assert (resumed["finish_reason"], resumed["completion_tokens"]) == ("time_limit", 3)
    assert (resumed["timings"]["queued"], resumed["timings"]["first_token"]) == (0.5, 0.75)
    assert resumed["timings"]["total"] >= 601.5
