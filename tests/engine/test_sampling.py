"""Each sampling field against transformers' processor for it, or OpenAI's formula."""

import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from support import oracle
from support.checkpoints import tiny_model
from support.driving import engine_for, result_of, results_of, saying

BACKENDS = pytest.mark.parametrize("backend", ["c", "reference"])
EOS = 2
SETTINGS = [
    {"temperature": 0.6},
    {"top_k": 7},
    {"temperature": 0.3, "top_p": 0.6},
    {"min_p": 0.3},
    {"temperature": 0.4, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 0.3, "temperature": 0.5},
    {"repetition_penalty": 1.8, "logit_bias": {500: 20, 501: 19.5, 9: -100}},
    {"presence_penalty": 1.5, "frequency_penalty": 0.4, "logit_bias": {600: 12, 500: 11}},
    {"min_tokens": 4, "stop_token_ids": [700], "logit_bias": {EOS: 9, 700: 9}},
]


def distribution(logits, prompt, generated, settings):
    """The logprobs that the next token should be sampled from."""
    scores, ids, get = logits[None].clone(), torch.tensor([prompt + generated]), settings.get
    for token, bias in get("logit_bias", {}).items():
        scores[0, token] += bias
    scores = RepetitionPenaltyLogitsProcessor(get("repetition_penalty", 1.0))(ids, scores)
    for token, count in Counter(generated).items():
        scores[0, token] -= get("presence_penalty", 0) + count * get("frequency_penalty", 0)
    if len(generated) < get("min_tokens", 0):
        scores[0, [EOS, *get("stop_token_ids")]] = -math.inf
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    for name, warper in warpers.items():
        if name in settings:
            scores = warper(settings[name])(ids, scores)
    return scores[0].double().log_softmax(0)


@BACKENDS
def test_each_job_in_a_batch_is_sampled_from_its_own_processors_distribution(tiny_folder, backend):
    prompt = [500, 17, 500, 2048]
    job = {"prompt_token_ids": prompt, "max_tokens": 10, "logprobs": True, "top_logprobs": 100}
    job["include"] = ["token_ids", "ranks"]
    jobs = [
        job | each | {"logprobs_mode": mode} for mode in ("sampled", "raw") for each in SETTINGS
    ]
    results = results_of(engine_for(tiny_folder, backend), *jobs)
    for settings, result in zip(jobs, results, strict=True):
        logits = oracle.logits(tiny_folder, prompt + result.token_ids)[len(prompt) - 1 :]
        for index, token in enumerate(result.token_ids):
            applied = settings if settings["logprobs_mode"] == "sampled" else {}
            expected = distribution(logits[index], prompt, result.token_ids[:index], applied)
            top = expected.topk(min(100, expected.isfinite().sum()))
            assert result.logprobs[index] == pytest.approx(expected[token].item(), abs=1e-3)
            ours = [each.logprob for each in result.top_logprobs[index]]
            assert ours == pytest.approx(top.values.tolist(), abs=1e-3)
    sampled, raw = results[: len(SETTINGS)], results[len(SETTINGS) :]
    assert [each.token_ids for each in sampled] == [each.token_ids for each in raw]


@pytest.mark.parametrize(
    ("backend", "settings", "samples"),
    [("c", SETTINGS[4], 3000), ("c", {"temperature": 0.25}, 3000), ("reference", SETTINGS[1], 700)],
)
def test_frequencies_over_seeds_pass_a_chi_squared_test(tiny_folder, backend, settings, samples):
    job = {"prompt_token_ids": [500], "max_tokens": 1, "include": ["token_ids"], **settings}
    engine = engine_for(tiny_folder, backend)
    results = results_of(engine, *[job | {"seed": seed} for seed in range(samples)])
    counts = torch.bincount(torch.tensor([each.token_ids[0] for each in results]), minlength=49152)
    expected = (
        distribution(oracle.logits(tiny_folder, [500])[0], [500], [], settings).exp() * samples
    )
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    observed, wanted = counts[common].tolist(), expected[common].tolist()
    if (rare := expected[~common].sum().item()) > 0:
        observed, wanted = [*observed, counts[~common].sum().item()], [*wanted, rare]
    assert len(observed) > 5
    assert chisquare(observed, wanted).pvalue > 0.01


def test_one_seed_samples_independently_at_each_position(tiny_folder):
    def eight_equal_tokens(logits, *_):
        logits.fill_(-math.inf)[:, 100:108] = 0

    engine = engine_for(tiny_folder, tamper=eight_equal_tokens)
    ids = result_of(engine, prompt="a", max_tokens=1280, seed=0, include=["token_ids"]).token_ids
    pairs = Counter(zip(ids[::2], ids[1::2], strict=True))
    assert len(pairs) == 64
    assert chisquare(list(pairs.values())).pvalue > 0.01


def test_a_job_overrides_the_penalty_in_a_models_generation_config_and_keeps_its_eos(tmp_path):
    folder = tiny_model(tmp_path)
    settings = '{"eos_token_id": [2, 7], "repetition_penalty": 0.01, "top_k": 1}'
    (folder / "generation_config.json").write_text(settings)
    job = {"prompt": "a b c", "max_tokens": 30, "temperature": 0, "repetition_penalty": 1}
    plain, ended = results_of(
        engine_for(folder),
        job | {"include": ["ranks"]},
        job | {"logit_bias": {7: 100}, "include": ["stop_reason"]},
    )
    assert plain.ranks == [1] * 30
    assert ended.stop_reason == "eos"


@BACKENDS
def test_extreme_settings_mean_greedy_and_no_limit(tiny_folder, backend):
    job = {"prompt": "a", "max_tokens": 8, "seed": 3, "include": ["token_ids"]}
    greedy = [{"temperature": 0}, {"temperature": 1e-30}, {"temperature": 1e-8}, {"top_p": 1e-300}]
    free = [{}, {"top_k": 10**12}, {"top_k": -1}]
    hot = {"temperature": 1e300, "top_p": 0.5, "min_p": 1e-300}
    results = results_of(
        engine_for(tiny_folder, backend), *[job | e for e in [*greedy, *free, hot]]
    )
    ids = [result.token_ids for result in results]
    assert (
        ids[:4] == [oracle.generate(tiny_folder, oracle.tokenizer(tiny_folder).encode("a"), 8)] * 4
    )
    assert ids[4] == ids[5] == ids[6] != ids[0]
    assert len(ids[7]) == 8


@BACKENDS
def test_ties_go_to_the_lowest_id(tiny_folder, backend):
    def tie(logits, *_):
        logits[:, [900, 300, 40_000]] = 50

    engine = engine_for(tiny_folder, backend, tamper=tie)
    job = {"prompt": "a", "max_tokens": 1, "temperature": 0, "top_logprobs": 3}
    raw, sampled = results_of(
        engine, job | {"include": ["token_ids", "ranks"]}, job | {"logprobs_mode": "sampled"}
    )
    assert (raw.token_ids, raw.ranks) == ([300], [1])
    assert [each.id for each in raw.top_logprobs[0]] == [300, 900, 40_000]
    assert [each.logprob for each in raw.top_logprobs[0]] == pytest.approx([-math.log(3)] * 3)
    assert [(each.id, each.logprob) for each in sampled.top_logprobs[0]] == [(300, 0)]


def test_sampled_mode_leaves_out_alternatives_that_could_not_be_sampled(tiny_folder):
    job = {"prompt": "a", "max_tokens": 3, "top_k": 2, "top_logprobs": 5}
    for top in result_of(engine_for(tiny_folder), **job, logprobs_mode="sampled").top_logprobs:
        assert len(top) == 2
        assert sum(math.exp(each.logprob) for each in top) == pytest.approx(1)


def test_a_token_that_the_model_rules_out_still_has_a_finite_score(tiny_folder):
    engine = engine_for(tiny_folder, tamper=lambda logits, *_: logits[:, 5].fill_(-math.inf))
    result = result_of(engine, prompt_token_ids=[4, 5], max_tokens=0, prompt_logprobs=True)
    assert result.prompt_logprobs == [None, -9999]


def test_min_tokens_masks_eos_and_ignore_eos_makes_it_ordinary(tiny_folder):
    job = {"prompt": "a", "max_tokens": 4, "include": ["token_ids"]}
    masked, ignored = results_of(
        saying(tiny_folder, [EOS] * 4),
        job | {"min_tokens": 2},
        job | {"min_tokens": 2, "ignore_eos": True},
    )
    assert (masked.token_ids.index(EOS), masked.finish_reason) == (2, "stop")
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([EOS] * 4, "", "length")
