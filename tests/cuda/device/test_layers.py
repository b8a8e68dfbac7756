import json
import math

import pytest
import torch

from tests.matrices import KINDS, quantised
from tokenspool.worker.kernels.check import SelfCheck
from tokenspool.worker.kernels.cuda import backend, tuning
from tokenspool.worker.kernels.cuda.matmul import NARROW, matmul
from tokenspool.worker.kernels.cuda.tuning import Tuner
from tokenspool.worker.kernels.layers import SILU, Attention, Matmul, Routing
from tokenspool.worker.kernels.quantised import Format, dequantised, expert_of


@pytest.mark.parametrize("size", [8, 576, 4096])
def test_add_and_norm_match_the_reference(kernels_for, dtype, size):
    SelfCheck(kernels_for(dtype)).norm(size)


def test_norm_with_nothing_to_add_leaves_the_residual_alone(kernels_for, device):
    residual, norm_weight = torch.randn(3, 72, device=device), torch.randn(72, device=device)
    before, out = residual.clone(), torch.empty_like(residual)
    kernels_for().add_rms_norm(residual, None, norm_weight, 1e-5, out)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(before, (72,), norm_weight, 1e-5))
    assert torch.equal(residual, before)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("rows", "outputs"), [(1, 1030), (65, 37), (1100, 20)])
def test_gated_matmuls_with_a_bias_match_float64(kernels_for, device, dtype, exact, rows, outputs):
    kernels = kernels_for(dtype, exact)
    x = torch.randn(rows, 72, device=device).to(dtype)
    weight = kernels.pack(torch.randn(2 * outputs, 72) / 8, torch.randn(2 * outputs), SILU)
    both = x.new_full((rows, 2 * outputs), math.nan)
    kernels.linear(x, kernels.pack(weight.matrix, weight.bias), both)
    expected = x.double() @ weight.matrix.double().T + weight.bias
    eps = max(torch.finfo(dtype).eps, 1e-6)  # In float32, the order of a sum counts too.
    close = {"atol": 20 * eps, "rtol": 4 * eps}
    torch.testing.assert_close(both.double(), expected, **close)

    out = x.new_full((1, outputs), math.nan)
    kernels.linear(x[:1], weight, out)
    gate, up = expected[:1].chunk(2, dim=1)
    torch.testing.assert_close(out.double(), gate * gate.sigmoid() * up, **close)


def test_logits_are_not_rounded_to_the_weights_type(kernels_for, device, half):
    kernels, x = kernels_for(half), torch.randn(3, 64, device=device).to(half)
    weight = kernels.pack(torch.randn(101, 64) / 8, None)
    logits = torch.empty(3, 101, device=device)
    kernels.linear(x, weight, logits)
    expected = x.double() @ weight.matrix.double().T
    torch.testing.assert_close(logits.double(), expected, atol=1e-5, rtol=0)


def test_an_exact_matmul_gives_a_row_the_same_bits_in_either_tile(kernels_for, device, half):
    kernels = kernels_for(half, exact=True, processors=2)
    x, weight = (
        torch.randn(150, 200, device=device).to(half),
        kernels.pack(torch.randn(70, 200), None),
    )
    together, alone = torch.empty(150, 70, device=device), torch.empty(1, 70, device=device)
    kernels.linear(x, weight, together)
    for row in 0, 77, 149:
        kernels.linear(x[row : row + 1].clone(), weight, alone)
        assert torch.equal(alone[0], together[row])


@pytest.mark.parametrize(("group", "inputs"), [(8, 24), (48, 104), (128, 256)])
@pytest.mark.parametrize("format", Format)
def test_quantised_weights_give_the_bits_of_dequantised_ones(
    kernels_for, device, dtype, format, group, inputs
):
    kernels = kernels_for(dtype, exact=True)
    matrix = quantised(format, group, False, 37, inputs, device=device)
    x, outs = torch.randn(5, inputs, device=device).to(dtype), torch.empty(2, 5, 37, device=device)
    for each, out in zip((matrix, dequantised(matrix)), outs, strict=True):
        kernels.linear(x, kernels.pack(each, None), out)
    assert torch.equal(*outs)


@pytest.mark.parametrize(("format", "act_order"), KINDS)
def test_quantised_experts_and_act_order_match_the_reference(
    kernels_for, device, half, format, act_order
):
    kernels = kernels_for(half, exact=True)
    matrix = quantised(format, 16, act_order, 3, 80, 40, device=device)
    check = SelfCheck(kernels, exact=True)
    check.experts(Routing(3, 2), kernels.pack(matrix, None, SILU), kernels.pack(matrix, None))
    check.linear(Matmul(40, kernels.pack(expert_of(matrix, 0), None)))


def test_tuning_takes_the_fastest_tiles_and_changes_no_bit(
    kernels_for, device, half, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backend, "TUNED_ROWS", (16, 128))
    monkeypatch.setattr(tuning, "DECODING_CONTEXTS", 2)
    monkeypatch.setattr(tuning, "CONTEXT", 20)
    kernels, tiles, times = kernels_for(half, exact=True), [], iter(range(100, 0, -1))
    weight = kernels.pack(torch.randn(70, 200), torch.randn(70))
    x = torch.randn(150, 200, device=device).to(half)

    def multiply(rows):
        out = torch.empty(rows, 70, device=device)
        kernels.linear(x[:rows], weight, out)
        return out

    untuned, attention = multiply(150), Attention(2, 1, 16, 0.25)
    kernels.tuner = Tuner("a card", measure=lambda launch: (launch(), next(times))[1])
    kernels.tune([Matmul(200, weight)], [attention])  # The later an option, the faster.
    monkeypatch.setattr(backend, "matmul", lambda *all: tiles.append(all[-1]) or matmul(*all))
    for rows in 1, 17, 150:
        assert torch.equal(multiply(rows), untuned[:rows])
    assert NARROW != tiles[0] != tiles[1] == tiles[2]
    SelfCheck(kernels, exact=True).attention(attention, context=33)
    assert len(json.loads(kernels.tuner.path.read_text())) == 4
