"""What a GPU's loop does differently, on the C kernels, where every bit must then be the same."""

import pytest
import torch

from tests.checkpoints import random_model
from tests.cuda.requests import decoder_of, mixed_requests, outcomes
from tokenspool.worker.engine.engine import Engine
from tokenspool.worker.engine.limits import Limits
from tokenspool.worker.engine.request import Request
from tokenspool.worker.engine.sequence import Sequence
from tokenspool.worker.kernels.cpu.backend import CKernels

VOCABULARY = 300
ROOMY = Limits(max_jobs=16, step_tokens=256, logit_rows=64, pages=128)
CRAMPED = Limits(max_jobs=16, step_tokens=24, logit_rows=16, pages=9)


@pytest.fixture(scope="module")
def model():
    return decoder_of(random_model(vocab_size=VOCABULARY), CKernels(torch.float32, 1))


def plain(model, requests):
    return outcomes(Engine(model, ROOMY, overlap=False, buckets=[]), requests)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limits", [ROOMY, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize(("overlap", "buckets"), [(True, []), (False, [4, 16]), (True, [2, 8])])
def test_padding_and_overlap_change_no_bit(model, overlap, buckets, limits, seed):
    expected = plain(model, mixed_requests(VOCABULARY, seed, tokens=40))
    engine = Engine(model, limits, overlap, buckets)
    assert outcomes(engine, mixed_requests(VOCABULARY, seed, tokens=40)) == expected
    assert all(fault is None for *_, fault in expected)
    assert (engine.scheduler.preemptions > 0) == (limits is CRAMPED)
    assert engine.scheduler.pool.free == limits.pages


def test_each_bucket_is_captured_once_and_then_replayed(model, monkeypatch):
    sizes, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda b: sizes.append(len(b.tokens)) or forward(b))
    requests = [Request([1, 2, 3], max_tokens) for max_tokens in (5, 9, 20, 30, 40)]
    outcomes(Engine(model, ROOMY, overlap=True, buckets=[2, 8]), requests)
    assert sizes == [15, 8, 2]


def test_the_overlapped_loop_launches_a_step_before_it_collects_the_last(model):
    engine, sequence = Engine(model, ROOMY, overlap=True), Sequence(Request([1, 2, 3], 5))
    engine.add(sequence)
    assert engine.step() == []
    assert engine.step() == [sequence]
    assert (len(sequence.tokens), sequence.in_flight) == (4, 1)


@pytest.mark.parametrize("steps", range(1, 12, 2))
def test_ending_jobs_with_a_token_in_flight_leaves_the_others_unchanged(model, steps):
    expected = plain(model, mixed_requests(VOCABULARY))
    engine = Engine(model, CRAMPED, overlap=True, buckets=[4, 16])
    sequences = [Sequence(request) for request in mixed_requests(VOCABULARY)]
    for sequence in sequences:
        engine.add(sequence)
    for _ in range(steps):
        engine.step()
    ended = [list(each.tokens) for each in sequences[::2]]
    for sequence in sequences[::2]:
        engine.finish(sequence)
    outcomes(engine, [])
    assert [each.tokens for each in sequences[::2]] == ended
    assert [(s.tokens, s.prompt_scores, s.scores, s.fault) for s in sequences[1::2]] == expected[
        1::2
    ]


@pytest.mark.parametrize("failing", range(1, 12, 2))
def test_a_launch_that_runs_out_of_memory_behind_another_changes_nothing(
    model, monkeypatch, failing
):
    expected = plain(model, mixed_requests(VOCABULARY))
    calls, sample = iter(range(10**6)), model.kernels.sample

    def short_of_memory(logits, parameters):
        if next(calls) == failing and len(logits) > 1:
            raise torch.OutOfMemoryError
        return sample(logits, parameters)

    monkeypatch.setattr(model.kernels, "sample", short_of_memory)
    engine = Engine(model, ROOMY, overlap=True, buckets=[4, 16])
    assert outcomes(engine, mixed_requests(VOCABULARY)) == expected
