"""What a GPU's loop does differently, on the C kernels, where every bit must then be the same."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from support.checkpoints import random_model
from tests.cuda.requests import Alternating, decoder_of, mixed_requests, outcomes
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.device.capture import capture_all
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.cuda.backend import graph_sizes

VOCABULARY = 300
ROOMY = Limits(max_jobs=16, step_tokens=256, logit_rows=64, pages=128)
CRAMPED = Limits(max_jobs=16, step_tokens=24, logit_rows=16, pages=9)
GPU_BUCKETS = graph_sizes(256)


@pytest.fixture(scope="module")
def model():
    return decoder_of(random_model(vocab_size=VOCABULARY), CKernels(torch.float32, 1))


def plain(model, requests):
    return outcomes(EngineCore(model, ROOMY, overlap=False, buckets=[]), requests)


def recorded_steps(engine, monkeypatch):
    steps, forward = [], engine.runner.forward
    monkeypatch.setattr(engine.runner, "forward", lambda step: forward(step) or steps.append(step))
    return steps


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limits", [ROOMY, CRAMPED], ids=["roomy", "cramped"])
@pytest.mark.parametrize(
    ("overlap", "buckets"), [(True, []), (False, GPU_BUCKETS), (True, GPU_BUCKETS), (True, [2, 8])]
)
def test_padding_and_overlap_change_no_bit(model, overlap, buckets, limits, seed):
    expected = plain(model, mixed_requests(VOCABULARY, seed, tokens=40))
    engine = EngineCore(model, limits, overlap, buckets)
    assert outcomes(engine, mixed_requests(VOCABULARY, seed, tokens=40)) == expected
    assert all(fault is None for *_, fault in expected)
    assert (engine.scheduler.preemptions > 0) == (limits is CRAMPED)
    assert engine.scheduler.pool.free == limits.pages


@pytest.mark.parametrize("limits", [Limits(4, 256, 64, 128), CRAMPED], ids=["few slots", "cramped"])
def test_once_captured_every_mix_of_prefill_and_decode_is_two_replays(model, monkeypatch, limits):
    expected, replays = plain(model, mixed_requests(VOCABULARY, tokens=40)), []
    capture = model.kernels.capture

    def counting(step):
        replay = capture(step)
        return lambda: replays.append(replay())

    monkeypatch.setattr(model.kernels, "capture", counting)
    engine = EngineCore(model, limits, overlap=True, buckets=GPU_BUCKETS)
    capture_all(engine.runner)
    steps = recorded_steps(engine, monkeypatch)
    replays.clear()
    for half in "forward", "logits":
        monkeypatch.setattr(model, half, None)
    assert outcomes(engine, mixed_requests(VOCABULARY, tokens=40)) == expected
    assert any(step.lengths.min() == 1 < step.lengths.max() for step in steps)
    with_logits = [step for step in steps if step.samples.size + len(step.scored_rows)]
    assert len(replays) == len(steps) + len(with_logits)
    assert engine.runner.replayed_steps == len(steps)


def test_a_flood_of_arrivals_is_all_replays_with_little_padding(monkeypatch):
    """`flood` of the GPU benchmark, with the limits of an H100. The model's size is no matter."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": VOCABULARY}
    model = decoder_of(random_model(**shape), CKernels(torch.float32, 1))
    limits, rng = Limits(1024, step_tokens=16384, logit_rows=1024, pages=2**15), random.Random(0)
    buckets = graph_sizes(limits.step_tokens)
    engine = EngineCore(model, limits, overlap=True, buckets=buckets)
    capture_all(engine.runner)
    steps = recorded_steps(engine, monkeypatch)
    prompts = [rng.choices(range(VOCABULARY), k=rng.randint(64, 192)) for _ in range(2048)]
    outcomes(engine, [Request(prompt, rng.randint(64, 192)) for prompt in prompts])
    assert engine.runner.replayed_steps == len(steps)
    assert sum(step.lengths.min() == 1 < step.lengths.max() for step in steps) > len(steps) / 3
    rows = np.array([len(step.tokens) for step in steps])
    assert np.take(buckets, np.searchsorted(buckets, rows)).sum() < 1.1 * rows.sum()


def test_only_arrays_reach_the_runner_and_a_jobs_settings_only_once(model, monkeypatch):
    def leaves(value):
        if isinstance(value, tuple):
            return [leaf for each in value for leaf in leaves(each)]
        return [] if value is None else [value]

    engine, requests = EngineCore(model, ROOMY, overlap=True), mixed_requests(VOCABULARY)
    steps = recorded_steps(engine, monkeypatch)
    outcomes(engine, requests)
    for step in steps:
        fields = tuple(getattr(step, field.name) for field in dataclasses.fields(step))
        assert all(type(each) is np.ndarray and each.dtype != object for each in leaves(fields))
    admitted = sum(len(step.admissions.slots) for step in steps if step.admissions)
    assert admitted == sum(request.max_tokens > 0 for request in requests)


def test_a_constrained_job_runs_in_every_step_of_the_overlapped_loop(model):
    engine = EngineCore(model, ROOMY, overlap=True)
    request = Request([1, 2, 3], 30, constraint=Alternating(VOCABULARY))
    [(tokens, *_), _] = outcomes(engine, [request, Request([4], 30)])
    assert [token % 2 for token in tokens[3:]] == [0, 1] * 15
    assert engine.runner.steps == 30


def test_a_slot_keeps_nothing_of_the_job_before(model):
    one_slot = Limits(max_jobs=1, step_tokens=64, logit_rows=64, pages=64)
    requests = [*mixed_requests(VOCABULARY), *mixed_requests(VOCABULARY, seed=1)[::-1]]
    expected = plain(model, mixed_requests(VOCABULARY))
    expected += plain(model, mixed_requests(VOCABULARY, seed=1))[::-1]
    assert outcomes(EngineCore(model, one_slot, overlap=True), requests) == expected


def test_the_overlapped_loop_launches_a_step_before_it_collects_the_last(model):
    engine, sequence = EngineCore(model, ROOMY, overlap=True), Sequence(Request([1, 2, 3], 5))
    engine.add(sequence)
    assert engine.step() == []
    assert engine.step() == [sequence]
    assert (sequence.generated, engine.runner.steps) == (1, 2)


@pytest.mark.parametrize("steps", range(1, 12, 2))
def test_ending_jobs_with_a_token_in_flight_leaves_the_others_unchanged(model, steps):
    expected = plain(model, mixed_requests(VOCABULARY))
    engine = EngineCore(model, CRAMPED, overlap=True, buckets=[4, 16])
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


@pytest.mark.parametrize("half", ["forward", "sample"])
@pytest.mark.parametrize("failing", range(1, 12, 2))
def test_a_launch_that_runs_out_of_memory_behind_another_changes_nothing(
    model, monkeypatch, half, failing
):
    expected = plain(model, mixed_requests(VOCABULARY))
    engine = EngineCore(model, ROOMY, overlap=True, buckets=[4, 16])
    launch = getattr(engine.runner, half)

    def short_of_memory(step, *masks):
        launched = launch(step, *masks)
        if engine.runner.steps == failing and len(step.slots) > 1:
            raise torch.OutOfMemoryError
        return launched

    monkeypatch.setattr(engine.runner, half, short_of_memory)
    assert outcomes(engine, mixed_requests(VOCABULARY)) == expected
    assert engine.scheduler.preemptions > 0
