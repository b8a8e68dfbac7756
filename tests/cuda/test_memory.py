"""Sizing the KV cache. The heaviest step runs for real, on the CPU; the GPU's figures are given."""

import pytest
import torch

from support.checkpoints import random_model
from support.families import FAMILIES
from tests.cuda.requests import decoder_of
from tokenspool.worker.engine.native.device.memory import HEADROOM, room_for_cache, spare_memory
from tokenspool.worker.engine.native.limits import gpu_defaults
from tokenspool.worker.kernels.cpu.backend import CKernels

GIB = 2**30


@pytest.fixture
def model():
    peer = random_model(vocab_size=300, max_position_embeddings=64)
    return decoder_of(peer, CKernels(torch.float32, 1))


@pytest.fixture
def gpu(monkeypatch):
    """80 GiB, of which the weights take 16 and a step's temporaries 2, which count twice."""
    state = {"free": 63 * GIB}
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 18 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (state["free"], 80 * GIB))
    return state


@pytest.mark.parametrize(
    ("fraction", "free", "room"), [(0.9, 63, 52), (0.5, 63, 20), (1, 63, 59), (0.9, 10, 6)]
)
def test_the_cache_gets_what_is_left_of_the_share_and_never_what_others_hold(
    model, gpu, fraction, free, room
):
    gpu["free"] = free * GIB
    assert room_for_cache(model, 4, 100, 30, fraction) == room * GIB - HEADROOM


@pytest.mark.parametrize(
    ("limits", "size"),
    [((4, 101, 30), (101, 30)), ((64, 10, 10), (10, 10)), ((1, 200, 200), (64, 64))],
)
def test_the_measured_step_is_as_large_as_the_limits_and_the_context_allow(
    model, gpu, monkeypatch, limits, size
):
    sizes, forward = [], model.forward

    def measured(batches, logit_rows, *rest):
        sizes.append((len(batches[0].tokens), len(logit_rows)))
        forward(batches, logit_rows, *rest)

    monkeypatch.setattr(model, "forward", measured)
    room_for_cache(model, *limits, 0.9)
    assert sizes == [size]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe_text"])
def test_the_step_is_measured_with_windows_and_with_states_too(gpu, family):
    peer = random_model(family, vocab_size=300, **FAMILIES[family])
    model = decoder_of(peer, CKernels(torch.float32, 1))
    assert room_for_cache(model, 4, 100, 30, 0.9) == 52 * GIB - HEADROOM


def test_a_step_that_does_not_fit_leaves_no_room(model, gpu, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(model, "forward", too_large)
    assert room_for_cache(model, 4, 100, 30, 0.9) == 0


@pytest.mark.parametrize(
    ("fraction", "free", "defaults"),
    [
        (0.9, 63, (1024, 16384)),
        (0.5, 63, (512, 8192)),
        (0.9, 10, (256, 4096)),  # Another process holds the rest.
        (0.25, 63, (128, 2048)),
        (0.1, 63, (128, 2048)),
    ],
)
def test_jobs_and_step_tokens_follow_the_memory_that_the_weights_leave(
    gpu, fraction, free, defaults
):
    gpu["free"] = free * GIB
    assert gpu_defaults(spare_memory(torch.device("cuda"), fraction)) == defaults
