import math
import random
from functools import partial

import pytest
import torch

from tests.logits import EXPECTED_UNIFORM_NUMBERS, sample, score, uniform_numbers
from tokenspool.worker.kernels.check.sampling import SamplingCheck
from tokenspool.worker.kernels.reference.backend import ReferenceKernels


@pytest.fixture(params=["own", "library"])
def kernels_for(kernels_for, request):
    return partial(kernels_for, sampling=request.param, logprobs=request.param)


@pytest.fixture
def reference(device):
    return ReferenceKernels(device, torch.float32)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("size", "grain"), [(50, 1e-6), (50, 1), (17001, 1e-6), (17001, 0.5)])
def test_samples_and_what_could_be_sampled_match_the_reference(
    kernels_for, reference, device, size, grain
):
    """A coarse `grain` makes ties, which stay or go together."""
    rng = random.Random(size)
    filters = [(0, 1, 0), (1, 1, 0), (7, 1, 0), (0, 0.6, 0), (0, 1, 0.1), (30, 0.9, 0.02)]
    filters += [(0, 1e-9, 0), (0, 1, 1), (size - 1, 1, 0)]
    parameters = [(rng.choice([0.5, 1, 1.7]), *each, rng.random()) for each in filters]
    parameters = torch.tensor(
        [*parameters, (0, 0, 1, 0, 0), (1e-10, 0, 0.9, 0, 0.5)], device=device
    )
    logits = ((4 * torch.randn(len(parameters), size) / grain).round() * grain).to(device)
    logits[:, 3::5] = -math.inf

    samples, expected = (
        sample(kernels_for(), logits, parameters),
        sample(reference, logits, parameters),
    )
    assert samples.tokens.tolist() == expected.tokens.tolist()
    kept, wanted = (logits.isfinite() & (logits >= d.floors[:, None]) for d in (samples, expected))
    assert torch.equal(kept, wanted)


def test_the_extreme_uniform_numbers_sample_only_possible_tokens(kernels_for, device):
    logits = torch.full((2, 20000), -math.inf, device=device)
    logits[:, [9000, 9001, 12000]] = logits.new_tensor([0.1, 0.7, 0.3])
    parameters = logits.new_tensor([(1, 0, 1, 0, 0), (1, 0, 1, 0, 1 - 2**-24)])
    assert sample(kernels_for(), logits, parameters).tokens.tolist() == [9000, 12000]


def test_the_lowest_id_wins_a_tie_within_a_lane_and_across_lanes(kernels_for, device):
    logits = torch.zeros(1, 20000, device=device)
    tied = [9, 8192 + 3, 8192 + 9, 2 * 8192 + 3]
    logits[0, tied] = 5
    kernels, zero = kernels_for(), ints([0], device)
    assert sample(kernels, logits, logits.new_tensor([(0, 0, 1, 0, 0)])).tokens.tolist() == [9]
    assert score(kernels, logits, zero, zero, 6).top_ids.tolist() == [[*tied, 0, 1]]


def test_broken_rows_are_marked_and_leave_the_others_alone(kernels_for, device):
    logits = torch.randn(4, 300, device=device)
    logits[0, 299], logits[1, 7], logits[2], logits[3, 11] = math.nan, math.inf, -math.inf, 50
    kernels, rows = kernels_for(), ints(range(4), device)
    for temperature in 0, 1:
        parameters = logits.new_tensor([(temperature, 5, 0.9, 0, 0.5)] * 4)
        assert sample(kernels, logits, parameters).tokens.tolist() == [-1, -1, -1, 11]
    assert score(kernels, logits, rows, rows, 2).logprobs.isnan().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(("size", "top"), [(50, 0), (50, 50), (17001, 1), (17001, 20)])
def test_scores_ranks_and_alternatives_match_the_reference(
    kernels_for, reference, device, size, top
):
    logits = (torch.randn(3, size, device=device) * 30).round() / 10
    logits[1, 4:] = -math.inf
    rows, targets = ints([2, 1, 1], device), ints([size - 1, 2, 9], device)
    scores = score(kernels_for(), logits, rows, targets, top)
    expected = score(reference, logits, rows, targets, top)
    possible = expected.top_logprobs > -math.inf
    assert torch.equal(scores.ranks, expected.ranks)
    assert torch.equal(scores.top_ids[possible], expected.top_ids[possible])
    torch.testing.assert_close(scores.logprobs, expected.logprobs)
    torch.testing.assert_close(scores.top_logprobs, expected.top_logprobs)


def test_a_row_past_two_billion_logits_is_reached(kernels_for, device):
    logits = torch.empty(2**21 + 2, 1024, device=device)  # On a CPU, only touched memory is real.
    logits[-1] = torch.randn(1024)
    scores = score(kernels_for(), logits, ints([len(logits) - 1], device), ints([5], device), 0)
    torch.testing.assert_close(scores.logprobs[0], logits[-1].log_softmax(0)[5])


@pytest.mark.parametrize("vocabulary", [5, 17001])
def test_slots_are_read_and_written_as_in_the_reference(kernels_for, vocabulary):
    SamplingCheck(kernels_for()).slots(vocabulary)


def test_the_uniform_numbers_are_hashlibs_blake2b(kernels_for):
    assert uniform_numbers(kernels_for()) == EXPECTED_UNIFORM_NUMBERS
