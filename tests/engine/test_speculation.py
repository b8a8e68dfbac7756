"""Drafts change how many steps a job takes, and nothing else."""

import math
import random

import pytest
import torch

from support import plain
from support.checkpoints import SMOL, random_model
from support.drafts import CHEAP_ROWS, FixedCost, informed, key_of
from support.driving import assignment, drain, engine_for, result_of, results_of, unpack
from support.scraping import total
from support.stack import Stack, free_port, wait_until
from tests.cuda.requests import decoder_of, mixed_requests, outcomes
from tests.engine.test_same_bits import random_jobs
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.speculation import ngrams
from tokenspool.worker.engine.native.speculation.cost import RecentCost, StepCost
from tokenspool.worker.engine.native.speculation.ngrams import (
    RecentOutputs,
    as_string,
    match_in_context,
)
from tokenspool.worker.engine.native.speculation.speculator import Speculator
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.cuda.backend import graph_sizes
from tokenspool.worker.loading import load_text_engine

VOCABULARY = 300
ROOMY = Limits(max_jobs=16, step_tokens=256, logit_rows=64, pages=128)
CRAMPED = Limits(max_jobs=16, step_tokens=24, logit_rows=16, pages=9)
LOOPS = pytest.mark.parametrize(
    "loop", [(False, None), (True, graph_sizes(256))], ids=["plain", "as on a GPU"]
)


@pytest.fixture(scope="module")
def model():
    return decoder_of(random_model(vocab_size=VOCABULARY), CKernels(torch.float32, 2))


def speculating(model, speculator, limits=ROOMY, loop=()):
    engine = EngineCore(model, limits, *loop)
    engine.speculator = speculator
    return engine


def outputs_of(requests, results):
    return {key_of(request): each[0] for request, each in zip(requests, results, strict=True)}


@LOOPS
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("limits", [ROOMY, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize("right", [0, 0.7, 1])
def test_right_wrong_and_partly_right_drafts_change_no_bit(model, right, limits, seed, loop):
    requests = mixed_requests(VOCABULARY, seed, tokens=60)
    expected = outcomes(EngineCore(model, ROOMY), requests)
    speculator = informed(outputs_of(requests, expected), right, VOCABULARY)
    engine = speculating(model, speculator, limits, loop)
    assert outcomes(engine, mixed_requests(VOCABULARY, seed, tokens=60)) == expected
    assert engine.drafted_tokens > 10
    assert (engine.accepted_tokens > 0) == (right > 0)
    assert (engine.scheduler.preemptions > 0) == (limits is CRAMPED)
    assert engine.scheduler.pool.free == limits.pages


@LOOPS
@pytest.mark.parametrize("index", range(6), ids=lambda index: f"request {index}")
def test_a_step_gains_a_token_for_each_right_draft_token_whatever_the_job_asks_for(
    model, index, loop
):
    def request():
        return mixed_requests(VOCABULARY)[index]._replace(max_tokens=25)

    expected = outcomes(EngineCore(model, ROOMY), [request()])
    speculator = informed(outputs_of([request()], expected), 1, VOCABULARY, depth=5)
    engine = speculating(model, speculator, loop=loop)
    assert outcomes(engine, [request()]) == expected
    assert engine.runner.steps == 1 + 24 // 6


def test_the_prefix_cache_gets_the_accepted_tokens_and_never_a_rejected_one(model):
    first = Request([1, 2, 3], 70, sampling=Sampling(1.0, seed=5))
    [said] = outcomes(EngineCore(model, ROOMY), [first])
    engine = speculating(model, informed({key_of(first): said[0]}, 0.6, VOCABULARY))
    assert outcomes(engine, [first]) == [said]
    assert 0 < engine.accepted_tokens < engine.drafted_tokens

    engine.speculator, computed = None, engine.prompt_tokens
    next_turn = Request([*said[0], 9], 4, top=3)
    assert outcomes(engine, [next_turn]) == outcomes(EngineCore(model, ROOMY), [next_turn])
    assert engine.prompt_tokens - computed == 2


@pytest.mark.parametrize("right", [0.7, 1])
def test_jobs_with_stops_and_constraints_keep_their_results_across_takeovers(
    tiny_folder, monkeypatch, right
):
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)
    jobs = [job | {"seed": seed} for seed, job in enumerate(random_jobs(16, seed=4))]
    jobs[0] |= {"regex": "[a-z]{3}( and so on){2}", "min_tokens": 4, "max_tokens": 30, "stop": None}
    expected = results_of(engine_for(tiny_folder), *jobs)
    outputs = {
        (*job["prompt_token_ids"], job["seed"]): job["prompt_token_ids"] + result.token_ids
        for job, result in zip(jobs, expected, strict=True)
    }
    engine = engine_for(tiny_folder)
    engine.core.speculator = informed(outputs, right, vocabulary=40_000)
    assert results_of(engine, *jobs) == expected
    assert engine.core.accepted_tokens > 50

    for job, result in zip(jobs, expected, strict=True):
        engine.start(assignment("first", job))
        encoded = drain(engine)["first"]
        for kept in range(1, len(encoded)):
            tokens = [token for each in encoded[:kept] for token in each.token_ids]
            engine.start(assignment(kept, job, token_ids=tokens, first_token=0.6))
        for kept, rest in drain(engine).items():
            assert fold("job", unpack(encoded[: int(kept)] + rest)) == result


def test_a_draft_that_runs_past_a_stop_string_into_a_fault_still_stops(tiny_folder):
    job = {"prompt_token_ids": [500], "max_tokens": 9, "seed": 1, "include": ["token_ids"]}
    whole = result_of(engine_for(tiny_folder), **job)
    job["stop"] = [result_of(engine_for(tiny_folder), **job | {"max_tokens": 3}).text]

    def break_the_fifth_token(logits, tokens, positions):
        logits[torch.tensor(positions) == 4] = math.nan

    expected = result_of(engine_for(tiny_folder, tamper=break_the_fifth_token), **job)
    engine = engine_for(tiny_folder, tamper=break_the_fifth_token)
    engine.core.speculator = informed({(500, 1): [500, *whole.token_ids]}, 1, 40_000)
    assert result_of(engine, **job) == expected
    assert (expected.finish_reason, engine.core.accepted_tokens) == ("stop", 3)


def test_a_real_model_that_quotes_its_prompt_or_fills_a_schema_takes_far_fewer_steps():
    text = "The ferry leaves the harbour at seven, and reaches the island two hours later. "
    names = ["where_the_ferry_leaves_from", "whether_it_reaches_an_island"]
    properties = {name: {"enum": ["harbour", "yes"]} for name in names}
    schema = {"properties": properties, "required": names, "additionalProperties": False}
    common = {"max_tokens": 40, "logprobs": True, "top_logprobs": 2, "seed": 1}
    for job in (
        {"prompt": text * 2 + "The ferry", "temperature": 0, **common},
        {"prompt": text, "json_schema": schema | {"type": "object"}, **common},
    ):
        expected = result_of(engine_for(SMOL), **job)
        engine = engine_for(SMOL)
        engine.core.speculator = Speculator(CHEAP_ROWS, depth=16)
        assert result_of(engine, **job) == expected
        assert engine.core.runner.steps < expected.completion_tokens / 2


def test_what_one_job_said_is_drafted_for_the_next(model):
    engine = speculating(model, Speculator(CHEAP_ROWS, depth=16))
    request, steps = Request([1, 2, 3], 100, sampling=Sampling(2.0, seed=1)), []
    for _ in range(2):
        outcomes(engine, [request])
        steps.append(engine.runner.steps - sum(steps))
    assert steps[0] > 90
    assert steps[1] < 30


def test_proposals_that_keep_missing_stop_being_drafted(model):
    engine = speculating(model, Speculator(CHEAP_ROWS, depth=16))
    prompt = [*range(VOCABULARY)]  # Whatever is sampled, the prompt has a token to propose next.
    outcomes(engine, [Request(prompt, 1000, sampling=Sampling(100.0, seed=1))])
    assert engine.drafted_tokens < 20


def test_nothing_is_drafted_once_the_jobs_alone_keep_the_device_busy(model):
    requests = [Request([token], 20) for token in range(8)]
    outputs = outputs_of(requests, outcomes(EngineCore(model, ROOMY), requests))
    drafted = []
    for free_rows in 8, 24:
        proposer = informed(outputs, 1, VOCABULARY).proposer
        engine = speculating(model, Speculator(FixedCost(1e6, free_rows), 16, proposer))
        outcomes(engine, requests)
        drafted.append(engine.drafted_tokens)
    assert drafted[0] == 0 < drafted[1]


def test_drafting_that_saves_nothing_gets_a_hundredth_of_the_time():
    speculator, spent = Speculator(FixedCost(least=1, free_rows=10), depth=4), 0
    for _ in range(10_000):
        if speculator.can_gain(sequences=1):
            speculator.charge(0.5)
            speculator.settle(sequences=1, drafted=4, accepted=0)
            spent += 0.5
    assert spent == pytest.approx(100, abs=2)


def test_a_busy_moment_at_the_start_does_not_turn_drafts_off_for_good(model):
    """At the start, each row seemed to take as long as a whole step."""
    requests = [Request([*range(150)], 20)]
    outputs = outputs_of(requests, outcomes(EngineCore(model, ROOMY), requests))
    proposer, drafted = informed(outputs, 1, VOCABULARY).proposer, []
    for cost in FixedCost(60, 1), RecentCost(StepCost(60, 1)):
        outcomes(engine := speculating(model, Speculator(cost, 4, proposer)), requests)
        drafted.append(engine.drafted_tokens)
    assert drafted[0] == 0 < drafted[1]


def test_the_estimate_follows_a_machine_that_changes_but_not_a_crowd_or_one_slow_step():
    recent = RecentCost(StepCost(least=10, free_rows=5))

    def steps(count, rows, slowness=1):
        for _ in range(count):
            recent.observe(rows, rows, slowness * max(10, 2 * rows))
        return recent.cost

    assert steps(100, rows=12) == steps(1, 1, slowness=50) == steps(1, 30, slowness=50) == (10, 5)
    steps(20, rows=1, slowness=3)
    assert steps(20, rows=40, slowness=3) == (30, 5)
    steps(1, rows=1)
    assert steps(1, rows=40) == (10, 5)


def test_the_context_is_searched_for_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices([0, 0xD800, 262_143], k=rng.randrange(1, 40))
        matches = [
            (length, end)
            for length in ngrams.LENGTHS
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        length, end = max(matches, default=(0, 0))
        found = match_in_context(as_string(tokens))
        assert found == ((tokens[end], length, 0) if matches else None)


def test_recent_outputs_stay_within_their_bound_and_keep_the_latest(monkeypatch):
    monkeypatch.setattr(ngrams, "NGRAMS_PER_TABLE", 100)
    outputs, said = RecentOutputs(), as_string(range(5000))
    outputs.add(said, first=1)
    assert len(outputs) <= 200
    assert outputs.match(said[:-1]).token == 4999
    assert outputs.match(said[:100]) is None


@pytest.mark.parametrize(
    ("settings", "on"),
    [
        ({}, True),
        ({"speculate": 0}, False),
        ({"backend": "reference"}, False),
        ({"backend": "reference", "speculate": 2}, True),
    ],
)
def test_it_is_on_by_default_only_where_the_bits_are_the_same(tiny_folder, settings, on):
    engine = load_text_engine(str(tiny_folder), "model", EngineSettings(device="cpu", **settings))
    assert (engine.engine.core.speculator is not None) == on
    assert result_of(engine, prompt="a a a a", max_tokens=20).completion_tokens == 20


def test_a_worker_exports_how_many_tokens_it_drafted_and_accepted(tiny_folder, tmp_path):
    port, job = free_port(), {"prompt": "Say:", "regex": "One two three four five six seven"}
    with Stack(tmp_path, tiny_folder, metrics_port=port, threads=1) as stack:
        said = plain.result(stack.redis, plain.submit(stack.redis, stack.model, job))
        wait_until(lambda: total(port, "finished_jobs_total", finish_reason="stop"))
        drafted, accepted = (total(port, f"{n}_tokens_total") for n in ("drafted", "accepted"))
    assert said["text"] == job["regex"]
    assert 0 < accepted == drafted < said["completion_tokens"]
