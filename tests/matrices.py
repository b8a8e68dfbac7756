"""Random quantised matrices, for the tests of each back end's products."""

import torch

from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.layers import SILU, Matmul, Routing
from tokenspool.worker.kernels.quantised import Format, Quantised
from tokenspool.worker.kernels.synthetic import quantised_like

DECODED = Format.FP8, Format.INT4, Format.FP4  # Every back end multiplies by these in floats.
KINDS = [*((format, False) for format in DECODED), (Format.INT4, True)]  # With act-order or not.


def quantised(format, group, act_order, *shape, device="cpu"):
    some = torch.zeros(1)
    zeros, order = some if format is Format.INT4 else None, some if act_order else None
    like = Quantised(format, group, some, some, zeros, order)
    torch.manual_seed(0)
    return quantised_like(like, shape, device)


def check_experts(kernels, matrices, exact=True):
    """Both of a mixture's matmuls, for three experts."""
    for gate in SILU, None:
        matmul = Matmul(matrices.shape[-1], kernels.pack(matrices, None, gate))
        MatmulCheck(kernels, exact).grouped_linear(matmul, Routing(3, 2))
