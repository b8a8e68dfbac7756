"""For each native family, nothing around a job can change one bit of its result."""

import random
from functools import cache

import pytest
import torch

from support.checkpoints import random_model, tiny_model
from support.drafts import informed, key_of
from support.driving import assignment, drain, engine_for, results_of, unpack
from support.families import FAMILIES
from tests.cuda.requests import decoder_of, mixed_requests, outcomes
from tests.engine.test_same_bits import random_jobs
from tokenspool.schemas.chunk import fold
from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.handoff import PRIORITIES
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.cuda.backend import graph_sizes
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

VOCABULARY = 300
ROOMY = Limits(max_jobs=16, step_tokens=256, logit_rows=64, pages=128, states=64)
SEVENS = Limits(max_jobs=16, step_tokens=7, logit_rows=7, pages=128, states=64)
CRAMPED = Limits(max_jobs=8, step_tokens=24, logit_rows=16, pages=7, states=9)
AS_ON_A_GPU = True, graph_sizes(256)  # Overlapped, and padded to a few sizes.
# One of each way to keep the past: pages, windows alone, windows beside full layers, and states.
CACHES = pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gemma3_text", "qwen3_5_text"])


def requests():
    return mixed_requests(VOCABULARY, seed=1, tokens=60)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def load(family, dtype):
        folder = tmp_path_factory.mktemp(family)
        random_model(family, vocab_size=VOCABULARY, **FAMILIES[family]).save_pretrained(folder)
        return load_model(
            open_checkpoint(str(folder)), KernelOptions("cpu", dtype, "c", threads=2, exact=True)
        )

    return load


def assert_all_is_given_back(engine, limits):
    pool = engine.scheduler.pool
    engine.scheduler.schedule()
    assert pool.free == pool.size
    assert pool.states is None or pool.states.free == limits.states


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_alone_in_a_crowd_in_steps_of_7_from_the_cache_and_preempted(model_of, family, dtype):
    model = model_of(family, dtype)
    alone = [outcomes(EngineCore(model, ROOMY), [each])[0] for each in requests()]
    assert not any(fault for *_, fault in alone)

    engine = EngineCore(model, ROOMY)
    assert outcomes(engine, requests()) == alone
    cold = engine.prompt_tokens
    assert outcomes(engine, requests()[::-1]) == alone[::-1]
    assert engine.prompt_tokens - cold < cold, "the second run found a warm cache"

    assert outcomes(EngineCore(model, SEVENS), requests()) == alone
    for loop in (), AS_ON_A_GPU:
        engine = EngineCore(model, CRAMPED, *loop)
        assert outcomes(engine, requests()) == alone
        assert engine.scheduler.preemptions > 0
        assert_all_is_given_back(engine, CRAMPED)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_takeover_on_a_cold_engine_goes_on_with_the_same_bits(model_of, family):
    model = model_of(family, "bfloat16")
    request = Request([*range(5, 45)], 50, top=2, sampling=Sampling(1.0, seed=3))
    [(tokens, _, scores, _)] = outcomes(EngineCore(model, ROOMY), [request])
    for kept in 1, 8, 9, 37:
        resumed = request._replace(resumed=tokens[40 : 40 + kept])
        engine, sequence = EngineCore(model, ROOMY), Sequence(resumed)
        engine.add(sequence)
        while not engine.idle:
            engine.step()
        assert (sequence.tokens, sequence.scores) == (tokens, scores[kept:])


@pytest.mark.parametrize("family", FAMILIES)
def test_right_and_wrong_drafts_change_no_bit(model_of, family):
    model = model_of(family, "float32")
    expected = outcomes(EngineCore(model, ROOMY), requests())
    outputs = {key_of(each): said[0] for each, said in zip(requests(), expected, strict=True)}
    for limits, loop in (ROOMY, ()), (CRAMPED, AS_ON_A_GPU):
        engine = EngineCore(model, limits, *loop)
        engine.speculator = informed(outputs, 0.7, VOCABULARY)
        for _ in range(2):  # The second run reads what the first has left in the cache.
            assert outcomes(engine, requests()) == expected
        assert 0 < engine.accepted_tokens < engine.drafted_tokens
        assert_all_is_given_back(engine, limits)


@CACHES
@pytest.mark.parametrize("seed", range(4))
def test_chats_that_fork_and_preempt_each_other_keep_their_bits(model_of, family, seed):
    """Each prompt starts as some earlier job's tokens do, and comes at a random time."""
    model, rng, said = model_of(family, "float32"), random.Random(seed), [[1]]
    calm, jobs = EngineCore(model, ROOMY), []
    for index in range(30):
        earlier = rng.choice(said[-4:])
        prompt = earlier[: rng.choice([rng.randrange(90), 90])]
        prompt += rng.choices(range(VOCABULARY), k=rng.randrange(1, 30))
        request = Request(prompt, rng.randrange(1, 40), top=0, sampling=Sampling(1.0, seed=index))
        calm.scheduler.pool.forget_prefixes()
        [(tokens, _, scores, _)] = outcomes(calm, [request])
        said.append(tokens)
        jobs.append((Sequence(request), tokens, scores))

    limits = Limits(4, rng.choice([5, 16, 40]), 5, pages=rng.choice([11, 40]), states=5 + 4 * seed)
    engine = EngineCore(model, limits, overlap=seed % 2 == 1)
    for sequence, *_ in jobs:
        sequence.priority = rng.choice(PRIORITIES)
        engine.add(sequence)
        for _ in range(rng.randrange(30)):
            engine.step()
    while not engine.idle:
        engine.step()
    assert [(each, each.tokens, each.scores) for each, *_ in jobs] == jobs
    assert engine.scheduler.cached_tokens > 0
    assert_all_is_given_back(engine, limits)


@CACHES
def test_the_next_turn_of_a_chat_computes_only_from_the_last_page_edge(model_of, family):
    engine = EngineCore(model_of(family, "float32"), ROOMY)
    [(tokens, *_)] = outcomes(engine, [Request([*range(70)], 100)])
    outcomes(engine, [Request([*tokens, 5, 6], 1)])
    assert engine.prompt_tokens - 70 <= 172 - 160


def test_jobs_that_share_a_long_opening_resume_a_recurrence_where_they_part(model_of):
    engine, opening = EngineCore(model_of("qwen3_5_text", "float32"), ROOMY), [*range(100)]
    computed = []
    for own in range(3):
        before = engine.prompt_tokens
        outcomes(engine, [Request(opening + [own] * 40, 1)])
        computed.append(engine.prompt_tokens - before)
    assert computed == [140, 140, 140 - 96]


def test_windowed_layers_give_back_the_pages_that_they_no_longer_see():
    shape = {"num_hidden_layers": 6, "layer_types": None, "vocab_size": VOCABULARY}
    peer = random_model("gemma3_text", **FAMILIES["gemma3_text"] | shape)
    model = decoder_of(peer, CKernels(torch.float32, 2))
    request = Request([index % VOCABULARY for index in range(600)], 400, top=0)
    # Were all six layers to keep every token, this would be room for 304 of the 1,000.
    engine = EngineCore(model, Limits(1, step_tokens=32, logit_rows=1, pages=19))
    [(tokens, _, scores, fault)] = outcomes(engine, [request])
    assert (len(tokens), fault, engine.scheduler.preemptions) == (1000, None, 0)
    expected = peer(torch.tensor([tokens])).logits[0, 599:-1].log_softmax(1)
    logprobs = expected[range(400), tokens[600:]].tolist()
    assert [each.logprob for each in scores] == pytest.approx(logprobs, abs=1e-4)

    [(*_, fault)] = outcomes(engine, [request._replace(max_tokens=1400)])
    assert fault.code == "out_of_memory"


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_every_job_field_survives_a_crowd_and_a_takeover(tmp_path, monkeypatch, family):
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)
    folder, jobs = tiny_model(tmp_path, family, **FAMILIES[family]), random_jobs(10, seed=5)
    jobs.append({"prompt_token_ids": [7] * 40, "candidates": [[8, id] for id in range(9)]})
    together = results_of(engine_for(folder, kv_tokens=256, max_jobs=4), *jobs)
    assert not any(result.error for result in together)
    for job, expected in zip(jobs, together, strict=True):
        (engine := engine_for(folder)).start(assignment("job", job))
        encoded = drain(engine)["job"]
        assert fold("job", unpack(encoded)) == expected
        if kept := encoded[: len(encoded) // 2]:
            tokens = [token for each in kept for token in each.token_ids]
            engine = engine_for(folder)
            engine.start(assignment("job", job, token_ids=tokens, first_token=0.6))
            assert fold("job", unpack(kept + drain(engine)["job"])) == expected
