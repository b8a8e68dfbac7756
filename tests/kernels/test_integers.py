"""Quantising at load, and matmuls in integers."""

import hashlib
import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.test_c_kernels import REFERENCE, ints, matmul
from tests.matrices import check_experts, quantised
from tokenspool.worker.kernels.check.comparison import worst_error
from tokenspool.worker.kernels.quantised import INTEGER_FORMATS, Format, Quantised, dequantised

FORMATS = pytest.mark.parametrize("format", INTEGER_FORMATS)


def weights_of(matrix, inputs):
    return dequantised(matrix)[..., :inputs]


@pytest.mark.parametrize(("format", "error"), [(Format.INT8, 0.007), (Format.LEVELS4, 0.086)])
def test_weights_with_outliers_keep_the_error_of_a_bell_curve(kernels, format, error):
    """llama.cpp's Q4_0 is off by 0.086 on a bell curve, and by more with outliers."""
    plain = torch.randn(100, 640) * torch.randn(100, 640).mul(0.7).exp()
    ours = dequantised(kernels.quantise(plain, format))
    assert (ours - plain).norm() / plain.norm() < error


def test_every_build_makes_the_same_weights(kernels):
    """Started jobs depend on them. If this digest changes, so must QUANTIZE_VERSION."""
    numbers = torch.arange(70 * 200) ** 2 % 1009 - 504
    plain, digest = (numbers.view(70, 200) * (1 + torch.arange(200) % 5)) / 4096, hashlib.sha256()
    for format in INTEGER_FORMATS:
        matrix = kernels.quantise(plain, format)
        for each in matrix.codes, matrix.scales, matrix.balance:
            digest.update(each.numpy())
    assert digest.hexdigest()[:16] == "1fb8e204c0091c4c"


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 8), (202, 72), (130, 1024)])
@pytest.mark.parametrize("format", [*INTEGER_FORMATS, "w8a8"])
def test_a_matmul_is_close_and_has_the_same_bits_at_any_height(
    kernels, format, outputs, inputs, gated
):
    x, bias = torch.randn(71, inputs), torch.randn(outputs)
    if format == "w8a8":
        matrix = quantised(Format.INT8, inputs, False, outputs, inputs)
    else:
        matrix = kernels.quantise(torch.randn(outputs, inputs) / inputs**0.5, format)
    whole = matmul(kernels, x, matrix, bias, gated)
    assert worst_error(whole, matmul(REFERENCE, x, weights_of(matrix, inputs), bias, gated)) < 0.04
    for rows in *range(1, 15), 17, 32, 33:
        assert matmul(kernels, x[-rows:], matrix, bias, gated).equal(whole[-rows:])


def test_no_sum_saturates_with_extreme_weights_and_inputs(kernels):
    """Every pattern of signs and zeros in 8 inputs, each against the extreme weights of each sign.

    Such inputs are rounded alike, so a row's results are the exact ones times one number.
    """
    patterns = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 8)[::5].repeat(1, 16)
    codes = torch.cartesian_prod(*[torch.tensor([-128, 127], dtype=torch.int8)] * 8).repeat(1, 16)
    matrix = Quantised(Format.INT8, 128, codes.view(torch.uint8), torch.ones(256, 1))
    patterns = patterns[patterns.any(1)]
    ours = matmul(kernels, 3e30 * patterns, matrix, None, False).double() / 3e30
    exact = patterns.double() @ codes.double().T
    rounding = ours.abs().amax(1, keepdim=True) / exact.abs().amax(1, keepdim=True)
    assert (rounding - 1).abs().max() < 0.017  # 31.5 to 32.
    torch.testing.assert_close(ours, exact * rounding, atol=0.01, rtol=1e-6)


@FORMATS
def test_inputs_that_the_rotation_turns_into_extremes_do_not_saturate(kernels, format):
    """One large input, or 64 equal ones, and weights of the same two kinds."""
    spikes = torch.cat([torch.eye(64)[:8], torch.ones(1, 64)])
    x = torch.cat([spikes, -spikes])
    matrix = kernels.quantise(x, format)
    assert worst_error(matmul(kernels, x, matrix, None, False), x @ dequantised(matrix).T) < 0.03


@FORMATS
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_only_its_own_row_or_output(kernels, format, bad):
    x, plain = torch.randn(5, 130), torch.randn(7, 130)
    x[1, 129], plain[2, 3], x[4], plain[6], plain[:, 70] = bad, bad, 0, 0, 0
    out = matmul(kernels, x, kernels.quantise(plain, format), None, False)
    spoilt = torch.zeros(5, 7, dtype=torch.bool)
    spoilt[1], spoilt[:, 2] = True, True
    assert out.isfinite().equal(~spoilt)
    assert out[4].nan_to_num().count_nonzero() == out[[0, 2, 3], 6].count_nonzero() == 0


@FORMATS
def test_experts_match_the_reference(kernels, format):
    check_experts(kernels, kernels.quantise(torch.randn(3, 80, 40), format))


def test_embedding_reads_rows_back_out_of_the_bytes(kernels):
    matrix = kernels.quantise(torch.randn(333, 72) * torch.rand(72), Format.INT8)
    tokens, out = ints([0, 332, 17, 64, 17]), torch.empty(5, 72)
    kernels.embed(tokens, replace(kernels.pack(matrix, None), scale=3.0), out)
    torch.testing.assert_close(out, 3 * weights_of(matrix, 72)[tokens])
