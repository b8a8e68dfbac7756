"""`--quantize`: a matrix as integers, a slice at a time. integers/blocks.h describes the form."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenspool.worker.kernels.quantised import BLOCK, Format, Quantised

WIDENED_AT_ONCE = 2**18  # Weights. They stay in the cache between PyTorch and C.


def quantised(matrix: Tensor, format: Format, call: Callable[..., None]) -> Quantised:
    """`call` runs a C kernel."""
    *experts, outputs, inputs = matrix.shape
    blocks = -(-inputs // BLOCK)
    codes = torch.empty(*experts, outputs, blocks * BLOCK // format.per_byte, dtype=torch.uint8)
    scales, balance = torch.empty(*experts, outputs, blocks), torch.zeros(*experts, blocks * BLOCK)
    height = max(WIDENED_AT_ONCE // inputs, 1)
    for expert in range(experts[0]) if experts else [...]:
        slices, own = matrix[expert].split(height), balance[expert]
        for rows in slices:
            call("add_column_squares", rows.float().contiguous(), own, *rows.shape)
        # The square root of each column's size. Unlike torch's, numpy's is exactly rounded.
        own.numpy()[:] = np.sqrt(np.sqrt((own.numpy() / outputs).clip(2.0**-12)))
        results = codes[expert].split(height), scales[expert].split(height)
        for rows, *out in zip(slices, *results, strict=True):
            call(
                "quantise", rows.float().contiguous(), own, *out, *rows.shape, format.per_byte == 2
            )
    return Quantised(format, BLOCK, codes, scales, balance=balance)
