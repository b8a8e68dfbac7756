"""Every build of the C kernels that this processor can run, against the reference."""

import math
import platform
import subprocess
from itertools import accumulate
from unittest import mock

import pytest
import torch

from tests.logits import EXPECTED_UNIFORM_NUMBERS, sample, score, uniform_numbers
from tests.matrices import DECODED, KINDS, check_experts, quantised
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check.encoding import EncodingCheck
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.check.sampling import SamplingCheck
from tokenspool.worker.kernels.choose import KernelOptions, choose_kernels
from tokenspool.worker.kernels.cpu import build
from tokenspool.worker.kernels.cpu.backend import CKernels
from tokenspool.worker.kernels.interface import KernelError
from tokenspool.worker.kernels.layers import (
    SILU,
    Activation,
    Attention,
    Matmul,
    Reduction,
    Rotation,
)
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.quantised import dequantised, expert_of
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.kernels.synthetic import batch_of

CPU = torch.device("cpu")
X86 = platform.machine() == "x86_64"
REFERENCE = ReferenceKernels(CPU, torch.float32)


def exact_in_bf16(*shape):
    return torch.randn(shape).bfloat16().float()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def matmul(kernels, x, matrix, bias, gated):
    weight = kernels.pack(matrix, bias, SILU if gated else None)
    out = torch.empty(len(x), weight.outputs)
    kernels.linear(x, weight, out)
    return out


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 2), (202, 70), (256, 2048)])
def test_a_matmul_is_right_and_has_the_same_bits_at_any_height(kernels, outputs, inputs, gated):
    x, matrix, bias = (
        exact_in_bf16(61, inputs),
        exact_in_bf16(outputs, inputs) / 16,
        torch.randn(outputs),
    )
    whole = matmul(kernels, x, matrix, bias, gated)
    expected = matmul(REFERENCE, x, matrix, bias, gated)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    for rows in range(1, 35):
        assert matmul(kernels, x[-rows:], matrix, bias, gated).equal(whole[-rows:])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("group", "inputs"), [(8, 8), (32, 72), (32, 32), (64, 160), (128, 1024)])
@pytest.mark.parametrize("format", DECODED)
def test_quantised_weights_give_the_result_of_dequantised_ones_at_any_height(
    kernels, format, group, inputs, gated
):
    x, bias = torch.randn(61, inputs), torch.randn(202)
    matrix = quantised(format, group, False, 202, inputs)
    if format in kernels.by_codes:
        # These round no weight to bf16, so they come closer than the dequantised matrix's bits.
        exact = x.bfloat16().float()  # Some builds round the inputs, and some do not.
        ours = matmul(kernels, exact, matrix, bias, gated)
        unrounded = matmul(REFERENCE, exact, dequantised(matrix), bias, gated)
        torch.testing.assert_close(ours, unrounded, atol=1e-5, rtol=1e-5)
        expected = matmul(kernels, x, matrix, bias, gated)
    else:
        expected = matmul(kernels, x, dequantised(matrix), bias, gated)
    for rows in *range(1, 15), 61:
        assert matmul(kernels, x[-rows:], matrix, bias, gated).equal(expected[-rows:])


@pytest.mark.parametrize(("format", "act_order"), KINDS)
def test_quantised_experts_and_act_order_match_the_reference(kernels, format, act_order):
    check, matrix = MatmulCheck(kernels, exact=True), quantised(format, 16, act_order, 3, 80, 40)
    check_experts(kernels, matrix)
    check.linear(Matmul(40, kernels.pack(expert_of(matrix, 0), None)))


@pytest.mark.parametrize(("format", "act_order"), KINDS)
def test_experts_with_groups_of_32_match_the_reference(kernels, format, act_order):
    """With AMX, their 4-bit codes have a layout of their own."""
    check_experts(kernels, quantised(format, 32, act_order, 3, 128, 64))


def test_embedding_reads_rows_back_out_of_the_panels(kernels):
    matrix, tokens, out = exact_in_bf16(333, 26), ints([0, 332, 17, 64, 17]), torch.empty(5, 26)
    kernels.embed(tokens, kernels.pack(matrix, None), out)
    assert out.equal(matrix[tokens])


def test_add_and_norm_match_the_reference(kernels):
    start, delta, norm_weight = torch.randn(19, 75), torch.randn(19, 75), torch.randn(75)
    residual, out = start.clone(), torch.empty(19, 75)
    kernels.add_rms_norm(residual, delta, norm_weight, 1e-5, out)
    assert residual.equal(start + delta)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(residual, [75], norm_weight, 1e-5))


def test_any_number_of_threads_does_each_task_once():
    start, delta, norm_weight = torch.randn(300, 8), torch.randn(300, 8), torch.ones(8)
    for threads in 1, 3, 7:
        kernels = CKernels(torch.float32, threads, target=["-O0"])  # A build has its own pool.
        for rows in range(300):
            residual = start[:rows].clone()
            kernels.add_rms_norm(residual, delta, norm_weight, 1e-5, torch.empty(rows, 8))
            assert residual.equal((start + delta)[:rows])


def unrounded(kernels):
    """The tolerance where the cache rounds nothing. AMX still rounds queries and weights."""
    return 3e-2 if kernels.amx else 2e-5


def attend(kernels, attention, rotation, qkvs, steps):
    """Run sequences through a poisoned cache. A step says how many tokens each one gets."""
    counts = [pages_for(len(qkv)) for qkv in qkvs]
    pages, firsts = torch.randperm(sum(counts)).int(), [0, *accumulate(counts)]
    cache = kernels.new_cache(attention, len(pages))
    for half in cache:
        half.fill_(math.nan)
    outs = [[] for _ in qkvs]
    for step in steps:
        spans = [(i, range(len(outs[i]), len(outs[i]) + n)) for i, n in enumerate(step) if n]
        places = [(i, at) for i, span in spans for at in span]
        held = [pages[firsts[i] :].tolist() for i, _ in spans]
        batch = batch_of(kernels, [attention], [span for _, span in spans], held)
        qkv = torch.stack([qkvs[i][at] for i, at in places])
        out = torch.empty(len(qkv), attention.heads * attention.head_size)
        kernels.rotate_and_store(qkv, attention, rotation, cache, batch)
        kernels.attend(qkv, attention, cache, batch, out)
        for (i, _), row in zip(places, out, strict=True):
            outs[i].append(row)
    return torch.stack([row for out in outs for row in out])


@pytest.mark.parametrize(
    "attention",
    [
        Attention(9, 3, 64, 0.125),
        Attention(2, 2, 80, 0.2, window=3),
        Attention(14, 2, 24, 0.3, window=21, soft_cap=2.0),
        Attention(4, 2, 256, 0.06),
    ],
)
def test_attention_is_right_and_has_the_same_bits_however_it_is_split(kernels, attention):
    size = attention.head_size
    angles = torch.rand(100, size // 2) * 6
    table = torch.cat([angles.cos(), angles.sin()], 1)
    rotation = Rotation(table, torch.rand(size) + 0.5, torch.rand(size) + 0.5, 1e-6)
    qkvs = [exact_in_bf16(length, attention.qkv_size) for length in (97, 16, 1)]
    at_once = [[97, 16, 1]]
    ragged = [[15, 0, 1], [1, 5, 0], [1, 1, 0], [47, 10, 0]] + [[1, 0, 0]] * 33

    for how in (None, rotation):  # Rotated keys are rounded by a bf16 cache; the others are not.
        tolerance = 3e-2 if how and kernels.dtype == torch.bfloat16 else unrounded(kernels)
        whole = attend(kernels, attention, how, qkvs, at_once)
        expected = attend(REFERENCE, attention, how, qkvs, at_once)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
        assert attend(kernels, attention, how, qkvs, ragged).equal(whole)


def test_a_head_of_odd_size_reads_no_nan_from_the_other_half_of_its_last_word(kernels):
    attention = Attention(2, 1, 7, 0.3)
    qkvs = [exact_in_bf16(40, attention.qkv_size)]
    ours, expected = (attend(each, attention, None, qkvs, [[40]]) for each in (kernels, REFERENCE))
    torch.testing.assert_close(ours, expected, atol=unrounded(kernels), rtol=0)


@pytest.mark.parametrize("column", [70, -1], ids=["key", "value"])
def test_nan_at_a_later_position_never_reaches_an_earlier_row(kernels, column):
    attention = Attention(2, 1, 32, 0.2)
    qkv = torch.randn(20, attention.qkv_size)
    qkv[17, column] = math.nan
    for each in (kernels, REFERENCE):
        out = attend(each, attention, None, [qkv], [[20]])
        assert out.isnan().any(1).tolist() == [False] * 17 + [True] * 3


def test_samples_match_the_reference(kernels):
    filters = [(0, 1, 0), (40, 1, 0), (0, 0.9, 0), (0, 1, 0.05), (300, 0.8, 0.01), (1, 1e-9, 1)]
    settings = [(t, *each) for t in (0, 0.3, 1, 40) for each in filters for _ in range(4)]
    parameters = torch.cat([torch.tensor(settings), torch.rand(len(settings), 1)], 1)
    logits = (torch.randn(len(parameters), 1003) * 3).round(decimals=1)  # Rounded, to make ties.
    logits[:, ::7] = -math.inf
    ours, expected = sample(kernels, logits, parameters), sample(REFERENCE, logits, parameters)
    assert ours.tokens.equal(expected.tokens)
    assert (logits >= ours.floors[:, None]).equal(logits >= expected.floors[:, None])


def test_the_ends_of_the_uniform_range_sample_only_possible_tokens(kernels):
    logits = torch.full((2, 600), -math.inf)
    logits[:, [300, 310]] = 0
    parameters = torch.tensor([[1, 0, 1, 0, 0], [1, 0, 1, 0, 1 - 2**-24]])
    assert sample(kernels, logits, parameters).tokens.tolist() == [300, 310]


@pytest.mark.parametrize("vocabulary", [5, 64, 1003])
def test_slots_are_read_and_written_as_in_the_reference(kernels, vocabulary):
    SamplingCheck(kernels).slots(vocabulary)


def test_the_uniform_numbers_are_hashlibs_blake2b(kernels):
    assert uniform_numbers(kernels) == EXPECTED_UNIFORM_NUMBERS


def test_scores_match_the_reference_with_ties(kernels):
    logits = (torch.randn(5, 1003) * 3).round(decimals=1)
    rows, targets = ints([4, 0, 0, 2]), ints([1002, 0, 5, 77])
    ours, expected = (score(each, logits, rows, targets, 100) for each in (kernels, REFERENCE))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_broken_logits_are_reported_for_their_own_row_only(kernels, fault):
    logits = torch.randn(2, 50)
    logits[0, 49] = fault
    for each in (kernels, REFERENCE):
        tokens = sample(each, logits, torch.tensor([[1, 0, 0.5, 0, 0.5]] * 2)).tokens
        assert (tokens < 0).tolist() == [True, False]
        assert score(each, logits, ints([0, 1]), ints([3, 3]), 2).logprobs.isnan().tolist() == [
            True,
            False,
        ]


@pytest.mark.skipif(not X86, reason="needs a compiler for x86")
@pytest.mark.parametrize("target", ["sapphirerapids", "cooperlake", "skylake-avx512", "alderlake"])
def test_the_builds_for_other_processors_compile_without_a_warning(tmp_path, target):
    defines = f"-DBF16={int(target != 'skylake-avx512')}", "-DAMX_PERMITTED=1"
    flags = [*build.FLAGS, "-O1", f"-march={target}", *defines, "-Wall", "-Werror"]
    command = ["cc", *flags, "-shared", *build.SOURCES.rglob("*.c"), "-o", tmp_path / "kernels.so"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_with_no_compiler_the_reference_back_end_runs_only_if_it_is_asked_for(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(SetupError, match=r"no C compiler.* or give --backend reference"):
        choose_kernels(KernelOptions(), CPU, torch.bfloat16)
    with pytest.raises(SetupError, match="no C compiler"):
        choose_kernels(KernelOptions(backend="c"), CPU, torch.bfloat16)
    assert (
        choose_kernels(KernelOptions(backend="reference"), CPU, torch.bfloat16).name == "reference"
    )


def test_an_encoders_kernels_agree_with_the_reference(kernels):
    """The check raises for a wrong value, and for bits that depend on the batch."""
    check = EncodingCheck(kernels, exact=True)
    for head_size in 26, 32, 64:
        check.attention(Attention(3, 3, head_size, head_size**-0.5))
    for size in 7, 312:
        check.layer_norm(size)
        for activation in Activation:
            check.activation(activation, size, kernels.activations)
        for reduction in Reduction:
            check.pooling(reduction, size)
    with (
        mock.patch.object(kernels, "activate"),
        pytest.raises(KernelError, match="GELU of size 7"),
    ):
        check.activation(Activation.GELU, 7, kernels.activations)
