import json
import math
from dataclasses import replace

import pytest
import torch

from tests.cuda.device.launches import Chooses
from tests.matrices import DECODED, KINDS, check_experts, quantised
from tokenspool.worker.kernels.check.comparison import worst_error
from tokenspool.worker.kernels.check.layers import LayerCheck
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.cuda import backend, trial_steps
from tokenspool.worker.kernels.cuda.linear import tiles
from tokenspool.worker.kernels.cuda.tuning import Tuner
from tokenspool.worker.kernels.layers import SILU, Attention, Matmul, Weight
from tokenspool.worker.kernels.quantised import Format, dequantised, expert_of


@pytest.mark.parametrize("size", [8, 576, 4096])
def test_add_and_norm_match_the_reference(kernels_for, dtype, size):
    LayerCheck(kernels_for(dtype)).norm(torch.ones(size, dtype=dtype))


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
@pytest.mark.parametrize("format", [*DECODED, Format.INT8])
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
    check = MatmulCheck(kernels, exact=True)
    check_experts(kernels, matrix)
    check.linear(Matmul(40, kernels.pack(expert_of(matrix, 0), None)))


@pytest.mark.parametrize(("group", "inputs"), [(32, 96), (128, 512), (800, 800)])
@pytest.mark.parametrize("format", DECODED)
def test_every_way_of_multiplying_a_few_rows_by_quantised_weights_matches_float64(
    kernels_for, device, half, format, group, inputs, monkeypatch
):
    monkeypatch.setattr(backend, "DECODED_AT_ONCE", 1)
    kernels = kernels_for(half, processors=4)
    matrix = quantised(format, group, True, 130, inputs, device=device)
    weight = replace(kernels.pack(matrix, torch.randn(130)), scale=0.7)
    ways = kernels.tiling.candidates(matrix, 16) + kernels.tiling.candidates(matrix, 64)[-2:]
    ways = [way for way in dict.fromkeys(ways) if way is tiles.CUBLAS or way.lean]
    assert any(way and way.splits > 1 for way in ways) == (inputs >= 512)

    x = torch.randn(5, inputs, device=device).to(half)
    expected = (x.double() @ dequantised(matrix).double().T + weight.bias) * 0.7
    for way in ways:
        kernels.tuner = Chooses(lambda _, way=way: way)
        kernels.tune(Matmul(inputs, weight))
        kernels.linear(x, weight, out := x.new_full((5, 130), math.nan))
        assert worst_error(out, expected.float()) < torch.finfo(half).eps


@pytest.mark.parametrize("size", [1e-6, 1, 1e9])
@pytest.mark.parametrize("format", DECODED)
def test_a_lean_tile_decodes_every_code_to_bfloat16_for_inputs_of_any_size(device, format, size):
    matrix = quantised(format, 32, False, 20, 256, device=device)
    x, out = (
        (size * torch.randn(3, 256, device=device)).bfloat16(),
        torch.empty(3, 20, device=device),
    )
    backend.matmul(x, Weight(matrix, None, 20), out, tiles.WIDE_LEAN)
    assert worst_error(out, (x.double() @ dequantised(matrix).double().T).float()) < 1e-4


@pytest.mark.parametrize("format", DECODED)
def test_lean_experts_match_the_reference(kernels_for, device, half, format):
    check_experts(kernels_for(half), quantised(format, 32, False, 3, 8, 64, device=device), False)


def test_tuning_takes_the_fastest_tiles_and_changes_no_bit(
    kernels_for, device, half, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiles, "ROW_STEPS", (16, 128))
    monkeypatch.setattr(tiles, "EXPERT_ROW_STEPS", (16,))
    monkeypatch.setattr(trial_steps, "DECODES", 2)
    monkeypatch.setattr(trial_steps, "CONTEXT", 20)
    kernels, taken, times = kernels_for(half, exact=True), [], iter(range(100, 0, -1))
    weight = kernels.pack(torch.randn(70, 200), torch.randn(70))
    x = torch.randn(150, 200, device=device).to(half)

    def multiply(rows):
        out = torch.empty(rows, 70, device=device)
        kernels.linear(x[:rows], weight, out)
        return out

    untuned, matmul = multiply(150), backend.matmul
    # The later an option, the faster.
    kernels.tuner = Tuner("a card", True, measure=lambda launch: (launch(), next(times))[1])
    kernels.tune(Matmul(200, weight))
    monkeypatch.setattr(backend, "matmul", lambda *all: taken.append(all[-1]) or matmul(*all))
    for rows in 1, 17, 150:
        assert torch.equal(multiply(rows), untuned[:rows])
    assert tiles.NARROW != taken[0] != taken[1] == taken[2]
    LayerCheck(kernels, exact=True).attention(Attention(2, 1, 16, 0.25), context=33)
    check_experts(kernels, torch.randn(3, 8, 16))
    assert len(json.loads(kernels.tuner.path.read_text())) == 6
