"""Random quantised matrices, for the tests of each back end's products."""

import torch

from tokenspool.worker.kernels.quantised import Format, Quantised
from tokenspool.worker.kernels.synthetic import quantised_like

KINDS = [*((format, False) for format in Format), (Format.INT4, True)]  # With act-order or not.


def quantised(format, group, act_order, *shape, device="cpu"):
    some = torch.zeros(1)
    zeros, order = some if format is Format.INT4 else None, some if act_order else None
    like = Quantised(format, group, some, some, zeros, order)
    return quantised_like(like, shape, torch.Generator(device).manual_seed(0))
