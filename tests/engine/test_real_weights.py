"""SmolLM2, GPT-2 and Granite 4, number by number against transformers."""

import functools

import pytest
import torch

from support import oracle
from support.checkpoints import GPT2, GRANITE, SMOL
from support.driving import engine_for, result_of, results_of
from tokenspool.worker.models.decoder import Decoder

STORY = (
    "The lighthouse keeper climbed the stairs each evening to trim the wick, wind the clockwork and"
    " write the weather in a book that nobody had asked to see for eleven years. One night in March"
)
PROMPTS = [STORY, STORY + ", a boat came", "def fibonacci(n):", "1, 1, 2, 3, 5, 8,", "Paris is"]
BACKENDS = pytest.mark.parametrize("backend", ["c", "reference"])
EVERYTHING = {
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 5,
    "prompt_logprobs": True,
    "prompt_top_logprobs": 3,
    "include": ["token_ids", "ranks", "prompt_token_ids", "prompt_ranks"],
}


def assert_greedy(model, prompt, ids, max_tokens):
    """Each token is transformers' likeliest after those before it, which one pass can tell."""
    tokenizer = oracle.tokenizer(model)
    logits = oracle.logits(model, tokenizer.encode(prompt) + ids)
    assert ids == logits[-len(ids) - 1 : -1].argmax(1).tolist()
    assert tokenizer.eos_token_id not in ids[:-1]
    assert len(ids) == max_tokens or ids[-1] == tokenizer.eos_token_id


@functools.cache
def continued_story():
    ids = oracle.tokenizer(SMOL).encode(STORY)
    return ids + oracle.generate(SMOL, ids, 20)


def assert_scores_match(model, result):
    ids = result.prompt_token_ids + result.token_ids
    table = oracle.logits(model, ids).log_softmax(-1)
    scores = zip(
        ids[1:],
        result.prompt_logprobs[1:] + result.logprobs,
        result.prompt_ranks[1:] + result.ranks,
        result.prompt_top_logprobs[1:] + result.top_logprobs,
        table[:-1],
        strict=True,
    )
    for token, logprob, rank, top, row in scores:
        assert logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < rank <= (row > row[token] - 1e-3).sum()
        ours = [each.logprob for each in top]
        assert ours == pytest.approx(row.topk(len(top)).values.tolist(), abs=1e-3)
        assert ours == pytest.approx(row[[each.id for each in top]].tolist(), abs=1e-3)
    assert {len(top) for top in result.top_logprobs} == {5}
    assert {len(top) for top in result.prompt_top_logprobs[1:]} == {3}


@BACKENDS
@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_a_job_alone_has_transformers_tokens_and_scores(model, backend):
    result = result_of(engine_for(model, backend), prompt=STORY, max_tokens=20, **EVERYTHING)
    assert_greedy(model, STORY, result.token_ids, 20)
    assert result.text == oracle.tokenizer(model).decode(result.token_ids)
    assert result.prompt_logprobs[0] is result.prompt_ranks[0] is None
    assert result.prompt_top_logprobs[0] is None
    assert_scores_match(model, result)


def test_granite_4_is_native_and_has_transformers_tokens_and_scores():
    engine = engine_for(GRANITE, "c")
    assert isinstance(engine.core.runner.model, Decoder)
    result = result_of(engine, prompt=STORY, max_tokens=12, **EVERYTHING)
    assert_greedy(GRANITE, STORY, result.token_ids, 12)
    assert_scores_match(GRANITE, result)


@BACKENDS
def test_a_mixed_batch_under_preemption_has_transformers_tokens_and_scores(backend):
    engine = engine_for(SMOL, backend, kv_tokens=128, step_tokens=24)
    plain = {"temperature": 0, "include": ["token_ids"]}
    jobs = [
        {"prompt": prompt, "max_tokens": 20, **(plain if index % 2 else EVERYTHING)}
        for index, prompt in enumerate(PROMPTS)
    ]
    results = results_of(engine, *jobs, {"prompt": "Noise", "max_tokens": 9, "top_p": 0.9})[:-1]
    assert engine.core.scheduler.preemptions > 0
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_greedy(SMOL, prompt, result.token_ids, 20)
    for result in results[::2]:
        assert_scores_match(SMOL, result)


@BACKENDS
def test_bf16_is_no_further_from_float32_than_transformers_own_bf16(backend):
    ids = continued_story()
    engine = engine_for(SMOL, backend, "bfloat16")
    ours = result_of(engine, prompt_token_ids=ids, max_tokens=0, prompt_logprobs=True)
    truth = torch.tensor(oracle.logprobs(SMOL, ids))
    our_error = (torch.tensor(ours.prompt_logprobs[1:]) - truth).abs().mean()
    their_error = (torch.tensor(oracle.logprobs(SMOL, ids, "bfloat16")) - truth).abs().mean()
    print(f"mean error: ours {our_error:.4f}, transformers {their_error:.4f}")
    assert 0 < our_error <= their_error


def test_a_chat_ends_at_the_end_of_turn_token_as_in_transformers():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = oracle.tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True)
    include = ["token_ids", "prompt_token_ids", "stop_reason"]
    result = result_of(engine_for(SMOL), messages=messages, temperature=0, include=include)
    assert result.prompt_token_ids == ids["input_ids"]
    assert result.token_ids == oracle.generate(SMOL, ids["input_ids"], 100)
    assert (result.finish_reason, result.stop_reason) == ("stop", "eos")
    assert "Paris" in result.text


def test_candidates_score_the_tokens_after_the_shared_prefix():
    candidates = ["yes", "no", "no idea", "no way", "yes"]
    job = {"prompt": STORY + "? Answer: ", "include": ["candidate_token_ids"]}
    tokenizer = oracle.tokenizer(SMOL)
    shared = tokenizer.encode(STORY + "? Answer:")
    for eos in ([], [tokenizer.eos_token_id]):
        result = result_of(engine_for(SMOL), **job, candidates=candidates, candidate_eos=bool(eos))
        tails = [tokenizer.encode(" " + each) + eos for each in candidates]
        assert result.candidate_token_ids == tails
        sums = [sum(oracle.logprobs(SMOL, shared + tail)[-len(tail) :]) for tail in tails]
        assert result.candidate_logprobs == pytest.approx(sums, abs=1e-3)
        assert (result.text, result.completion_tokens, result.finish_reason) == ("", 0, "length")


def test_the_bits_of_real_weights_are_the_same_alone_in_a_batch_and_when_scored():
    job = {"prompt": STORY, "max_tokens": 24, **EVERYTHING, "temperature": 0.9, "seed": 7}
    alone = result_of(engine_for(SMOL, dtype="bfloat16"), **job)
    engine = engine_for(SMOL, dtype="bfloat16", kv_tokens=128, step_tokens=17)
    others = [{"prompt": prompt, "max_tokens": 20, "ignore_eos": True} for prompt in PROMPTS[1:]]
    assert results_of(engine, *others[:2], job, *others[2:])[2] == alone
    assert engine.core.scheduler.preemptions > 0
    ids = alone.prompt_token_ids + alone.token_ids
    scored = result_of(engine, prompt_token_ids=ids, max_tokens=0, prompt_logprobs=True)
    assert scored.prompt_logprobs == alone.prompt_logprobs + alone.logprobs
